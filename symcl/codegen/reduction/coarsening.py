"""Thread coarsening: one step of a reduction takes a square of neighbouring positions that have loads in common.

Overlapping windows do. So do the phases of a stride, each of which also rules out most of the loads of the others.
"""

import itertools
from collections.abc import Sequence

from symcl.graph.shapes.integers import Integer, exact_quotient, product, substitute, symbol_of
from symcl.opt.ir.expansion import Binding
from symcl.opt.ir.tensors import Setting, address_of, reduction_axes
from symcl.opt.ir.values import NEVER, conditions
from symcl.opt.scheduling.groups import CACHED, Group

_LEAST_ELEMENTS = 2**20  # to be worth four times the code
_MOST_VALUES = 200  # of one position
_MOST_LOADS_LEFT = 0.7  # of those that the positions would make on their own


def _loads(group: Group, bindings: Sequence[Binding], setting: Setting) -> int:
    """How many distinct loads from large arrays the positions make."""
    reads = {read for member in group.members for read in member.reads if read.tensor not in group.tensors}
    found = {
        (read.tensor, substitute(address_of(read), binding), conditions(substitute(c, binding) for c in read.mask))
        for read in reads
        if setting.estimate(read.tensor.size) > CACHED and not read.lookups
        for binding in bindings
    }
    return sum(mask != NEVER for *_, mask in found)


def coarsened(group: Group, axes: Sequence[Integer], setting: Setting) -> tuple[list[Integer], list[Binding]] | None:
    """For the group's reduced `axes`, from outermost: the indices of the squares, and each position in those."""
    is_large = setting.estimate(product(group.shape + group.reduction_shape)) >= _LEAST_ELEMENTS
    if not is_large or len({value for member in group.members for value in member.values}) > _MOST_VALUES:
        return None
    extents = [symbol_of(axis).extent or 1 for axis in axes]
    sides = [
        2 if n >= len(axes) - 2 and exact_quotient(extent, 2) is not None else 1 for n, extent in enumerate(extents)
    ]
    corners = reduction_axes(tuple(extent // side for extent, side in zip(extents, sides, strict=True)))
    positions: list[Binding] = [
        {symbol_of(a): corner * side + step for a, corner, side, step in zip(axes, corners, sides, steps, strict=True)}
        for steps in itertools.product(*map(range, sides))
    ]
    if _loads(group, positions, setting) >= _MOST_LOADS_LEFT * len(positions) * _loads(group, [{}], setting):
        return None
    return [corner for corner in corners if corner != 0], positions
