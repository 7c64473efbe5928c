"""Collectives: the operations that several processes run together, as far as the compiler knows them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from symcl.graph.core import Apply, Array, Op, Variable
from symcl.graph.dtypes import DTYPES

# All-reduces a flat bucket in place. The flag says that this process's values are invalid after a failed index check:
# the function must then make the other processes raise, and return.
BucketReducer: TypeAlias = Callable[[Array, bool], None]
ArraySpecs: TypeAlias = Sequence[tuple[tuple[int, ...], str]]  # the shape and dtype of each input


class Collective(Op):
    """An all-reduce of several arrays, which travel in buckets.

    Inputs: the arrays, in the order in which they are likely to be ready.
    Outputs: each array reduced over all processes, then the number of processes as an int32.
    """

    has_effects = True

    def without_peers(self, node: Apply) -> list[Variable] | None:
        """Replacements for the outputs if this is the only process, or else None."""
        raise NotImplementedError

    def start(self, node: Apply, specs: ArraySpecs) -> tuple[BucketReducer, int]:
        """The function to call on each bucket of one run, in order, and the number of processes."""
        raise NotImplementedError

    def perform(self, node: Apply, inputs: list[Array], output_storage: list[list[Any]]) -> None:
        """Send the buckets that a device would, so that processes need not run on the same kind."""
        specs = [(value.shape, value.dtype.name) for value in inputs]
        combine, output_storage[-1][0] = self.start(node, specs)
        for positions in buckets_of(specs):
            bucket = np.concatenate([inputs[position].ravel() for position in positions])
            combine(bucket, False)
            for position, part in zip(positions, parts_of(bucket, specs, positions), strict=True):
                output_storage[position][0] = part


def parts_of(bucket: Array, specs: ArraySpecs, positions: Sequence[int]) -> list[Array]:
    """A view of the bucket for each of its members."""
    shapes = [specs[position][0] for position in positions]
    parts = np.split(bucket, np.cumsum([math.prod(shape) for shape in shapes[:-1]], dtype=int))
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def buckets_of(specs: ArraySpecs) -> list[list[int]]:
    """The inputs' positions, grouped into a few buckets of one dtype each, in the order in which those fill.

    Every process must come to the same answer, so nothing else may decide it.
    """
    sizes = [math.prod(shape) * DTYPES[dtype].itemsize for shape, dtype in specs]
    total = remaining = sum(sizes)
    buckets: list[list[int]] = []
    filling: dict[str, tuple[list[int], int]] = {}
    for position, ((_, dtype), size) in enumerate(zip(specs, sizes, strict=True)):
        members, filled = filling.pop(dtype, ([], 0))
        if not members:
            buckets.append(members)
        members.append(position)
        remaining -= size
        # Buckets shrink toward the end, since no work is left to hide the last one behind.
        if filled + size < max(min(total // 4, 3 * remaining, 2**25), 2**20):
            filling[dtype] = members, filled + size
    return sorted(buckets, key=max)
