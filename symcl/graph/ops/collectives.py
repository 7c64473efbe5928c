"""What the compiler knows of operations that several processes run together."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from symcl.graph.core import Apply, Array, Op, Variable

# Combines a flat bucket with those of the other processes, in place. It is also told whether this process's values
# are spoilt by a failed index check, and then must make the other processes raise, and return.
Combine: TypeAlias = Callable[[Array, bool], None]
Layout: TypeAlias = Sequence[tuple[tuple[int, ...], str]]  # the shape and dtype of each input


class Collective(Op):
    """Its outputs are its inputs, each combined element by element over all processes, and their number as an int32.

    The inputs come in the order in which they are likely to be ready.
    """

    has_effects = True

    def without_peers(self, node: Apply) -> list[Variable] | None:
        """What stands for the outputs if this is the only process, or else None."""
        raise NotImplementedError

    def start(self, node: Apply, layout: Layout) -> tuple[Combine, int]:
        """The function to call on each bucket of one run, in order, and the number of processes."""
        raise NotImplementedError

    def perform(self, node: Apply, inputs: list[Array], output_storage: list[list[Any]]) -> None:
        """Send the buckets that a device would, so that processes need not run on the same kind."""
        layout = [(value.shape, value.dtype.name) for value in inputs]
        combine, output_storage[-1][0] = self.start(node, layout)
        for positions in buckets_of(layout):
            bucket = np.concatenate([inputs[position].ravel() for position in positions])
            combine(bucket, False)
            for position, part in zip(positions, parts_of(bucket, layout, positions), strict=True):
                output_storage[position][0] = part


def parts_of(bucket: Array, layout: Layout, positions: Sequence[int]) -> list[Array]:
    """A view of the bucket for each of its members."""
    shapes = [layout[position][0] for position in positions]
    parts = np.split(bucket, np.cumsum([math.prod(shape) for shape in shapes[:-1]], dtype=int))
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def buckets_of(layout: Layout) -> list[list[int]]:
    """The inputs' positions in a few runs of one dtype each, in the order in which the runs are complete.

    Every process must come to the same answer, so nothing else may decide it.
    """
    sizes = [math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in layout]
    total = to_come = sum(sizes)
    buckets: list[list[int]] = []
    filling: dict[str, tuple[list[int], int]] = {}
    for position, ((_, dtype), size) in enumerate(zip(layout, sizes, strict=True)):
        members, filled = filling.pop(dtype, ([], 0))
        if not members:
            buckets.append(members)
        members.append(position)
        to_come -= size
        # Buckets shrink toward the end, since no work is left to hide the last one behind.
        if filled + size < max(min(total // 4, 3 * to_come, 2**25), 2**20):
            filling[dtype] = members, filled + size
    return sorted(buckets, key=max)
