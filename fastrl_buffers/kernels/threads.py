"""Splits a large job among as many threads as torch may use. No thread outlives its job, so forking stays safe."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

SHARE = 12 << 20  # The fewest bytes that a thread is given. At half of that, starting it costs more than it saves.


def share(work: Callable[[int, int], None], count: int, nbytes: int) -> None:
    """Calls `work(start, stop)` on parts of `range(count)`, in parallel if the `nbytes` that it moves are enough.

    `work` must release the GIL, as kernels do.
    """
    parts = 1 if nbytes < 2 * SHARE else min(nbytes // SHARE, count, torch.get_num_threads())
    if parts < 2:
        return work(0, count)
    futures = []
    with ThreadPoolExecutor(parts - 1, "fastrl-share") as pool:
        for i in range(1, parts):
            start, stop = count * i // parts, count * (i + 1) // parts
            try:
                futures.append(pool.submit(work, start, stop))
            except RuntimeError:  # Python starts no thread once the main thread has ended.
                work(start, stop)
        work(0, count // parts)
    for future in futures:
        future.result()
