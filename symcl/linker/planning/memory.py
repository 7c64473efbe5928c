"""Buffer assignment: temporaries whose live ranges do not overlap share memory."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from symcl.codegen.emit.kernel import Argument, Kernel
from symcl.graph.shapes.integers import ceiling_divide
from symcl.opt.ir.tensors import Setting, Tensor
from symcl.opt.scheduling.inlining import most_arguments

_ALIGNMENT = 4096  # bytes, of a temporary in its buffer
_LEAST_REST = 2**23  # bytes that a temporary must leave unused in its buffer, for others to be put beside it
_MOST_LEFT = 0.95  # of the memory, for offsets to be worth their arithmetic


class _LiveRange(NamedTuple):
    """A temporary's live range: the numbers of the first and last kernels that need it."""

    tensor: Tensor
    size: int
    first: int
    last: int


def _greedy_by_size(
    live_ranges: Sequence[_LiveRange], movable: Collection[Tensor], steps: int
) -> list[dict[Tensor, int]]:
    """Greedy by size: each temporary takes the shortest free interval that covers its live range.

    So no buffer has to grow. The room that one leaves beside it is a free interval too, for the `movable` ones.
    """
    buffers: list[dict[Tensor, int]] = []
    owners: list[dict[Tensor, int]] = []  # the buffer of each interval
    offsets, rooms, starts, ends = intervals = np.zeros((4, 3 * len(live_ranges)), "int64")  # each includes its end

    def add_interval(buffer: dict[Tensor, int], offset: int, room: int, start: int, end: int) -> None:
        intervals[:, len(owners)] = offset, room, start, end
        owners.append(buffer)

    for tensor, size, first, last in sorted(live_ranges, key=lambda live: -live.size):
        count = len(owners)
        fitting = np.flatnonzero((starts[:count] <= first) & (last <= ends[:count]))
        fitting = fitting[(rooms[fitting] >= size) & ((offsets[fitting] == 0) | (tensor in movable))]
        if fitting.size:
            interval = int(fitting[np.argmin(ends[fitting] - starts[fitting])])
        else:
            interval = count
            buffers.append({})
            add_interval(buffers[-1], 0, size, 0, steps)
        buffer, (offset, room, start, end) = owners[interval], intervals[:, interval].tolist()
        taken = ceiling_divide(size, _ALIGNMENT) * _ALIGNMENT
        if movable and room - taken >= _LEAST_REST:
            add_interval(buffer, offset + taken, room - taken, start, end)
            rooms[interval] = room = taken
        buffer[tensor] = offset
        add_interval(buffer, offset, room, last + 1, end)
        ends[interval] = first - 1
    return buffers


def _unshifted(kernel: Kernel, setting: Setting) -> Iterable[Argument]:
    """An offset takes an argument, and slows down some anchors' inner loops."""
    if 2 * len(kernel.arguments) > most_arguments(setting):
        return kernel.arguments
    return [x for group in kernel.groups if group.anchor for x in group.anchor.unshifted_sources]


def assign_buffers(kernels: Sequence[Kernel], results: Collection[Tensor], setting: Setting) -> list[dict[Tensor, int]]:
    """For each buffer, where each of its temporaries starts. A kernel's arguments never share memory.

    They take turns at its start. On a GPU they also lie side by side, if no size can change and that saves much.
    """
    last_use = {x: number for number, kernel in enumerate(kernels) for x in kernel.arguments if isinstance(x, Tensor)}
    repeated = {x for kernel in kernels if not kernel.runs_once for x in kernel.arguments}
    last_use |= {x: len(kernels) - 1 for kernel in kernels if kernel.runs_once for x in kernel.written if x in repeated}
    definitions: dict[Tensor, int] = {}  # the first writer of each; updates in place may follow
    for number, kernel in enumerate(kernels):
        definitions.update({x: number for x in kernel.written if x not in results and x not in definitions})
    live_ranges = [_LiveRange(x, setting.estimate(x.nbytes), first, last_use[x]) for x, first in definitions.items()]
    in_turn = _greedy_by_size(live_ranges, (), len(kernels))
    is_fixed = all(isinstance(tensor.nbytes, int) for tensor in definitions)
    if (
        not setting.target.heuristics.packs_temporaries
        or not is_fixed
        or all(live.size <= _LEAST_REST for live in live_ranges)
    ):
        return in_turn
    movable = definitions.keys() - {x for kernel in kernels for x in _unshifted(kernel, setting)}
    side_by_side = _greedy_by_size(live_ranges, movable, len(kernels))
    before, after = (sum(setting.estimate(next(iter(b)).nbytes) for b in way) for way in (in_turn, side_by_side))
    return side_by_side if after < _MOST_LEFT * before else in_turn


def at_offsets(kernels: Sequence[Kernel], offsets: Mapping[Tensor, int]) -> list[Kernel]:
    """The kernels, told where their temporaries start. Sub-buffers would spare that, but drivers mishandle them."""

    def offset(argument: Argument) -> int:
        return offsets.get(argument, 0) if isinstance(argument, Tensor) else 0

    moved: dict[str, set[int]] = {}  # by name, so that launches which share a text still do
    for kernel in kernels:
        moved.setdefault(kernel.name, set()).update(n for n, x in enumerate(kernel.arguments) if offset(x))
    return [
        kernel.shifted({n: offset(kernel.arguments[n]) // _ALIGNMENT for n in positions}, _ALIGNMENT)
        if (positions := sorted(moved[kernel.name]))
        else kernel
        for kernel in kernels
    ]
