import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def _free_videos():
    """A later fork would hang if it collected the threaded decoders that tests have opened with PyAV itself."""
    yield
    gc.collect()
