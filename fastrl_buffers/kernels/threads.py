"""Large jobs, shared among as many threads as torch may use. None outlives its job, so a fork finds none."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

SHARE = 12 << 20  # The bytes that a thread must be given to move. At half of that, its start costs more than it gains.


def share(work: Callable[[int, int], None], count: int, nbytes: int) -> None:
    """Calls `work(start, stop)` on parts of `range(count)`. It must release the GIL, as kernels do."""
    if nbytes < 2 * SHARE or (parts := min(nbytes // SHARE, count, torch.get_num_threads())) < 2:
        return work(0, count)
    others = []
    with ThreadPoolExecutor(parts - 1, "fastrl-share") as pool:
        for i in range(1, parts):
            part = count * i // parts, count * (i + 1) // parts
            try:
                others.append(pool.submit(work, *part))
            except RuntimeError:  # Python starts none once the main thread has ended.
                work(*part)
        work(0, count // parts)
    for other in others:
        other.result()
