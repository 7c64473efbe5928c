"""Deferral of the cyclic garbage collector's work while the compiler builds a large graph."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Net allocations between young collections. The odd value tells our setting from one that the program made.
_THRESHOLD = 1_000_003


@contextmanager
def deferred_gc() -> Iterator[None]:
    """Collect rarely within the block, where up to 40% of the time would go to scanning live nodes.

    The collector is never turned on or off. Only the block that raised the threshold puts it back, and only if nobody
    has changed it since, so blocks may nest, and may overlap on several threads without a lock.
    """
    previous = gc.get_threshold()[0]
    if not 0 < previous < _THRESHOLD:  # 0 turns automatic collection off
        yield
        return
    try:
        gc.set_threshold(_THRESHOLD)
        yield
    finally:
        if gc.get_threshold()[0] == _THRESHOLD:
            gc.set_threshold(previous)
