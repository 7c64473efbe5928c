"""Lets temporaries that are never alive together share memory."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from symcl.codegen.emit.kernel import Kernel
from symcl.opt.ir.tensors import Setting, Tensor
from symcl.opt.scheduling.inlining import most_arguments

_ALIGNMENT = 4096  # bytes, of a temporary in its buffer
_LEAST_REST = 2**23  # bytes that a temporary must leave unused in its buffer, for others to be put beside it
_MOST_LEFT = 0.95  # of the memory, for offsets to be worth their arithmetic


class _Life(NamedTuple):
    """A temporary, with the numbers of the first and last kernels that need it."""

    tensor: Tensor
    size: int
    born: int
    dies: int


def _placed(lives: Sequence[_Life], movable: Collection[Tensor], steps: int) -> list[dict[Tensor, int]]:
    """The largest are placed first, so that no buffer has to grow. Each takes the shortest idle spell that it fits.

    The room that it leaves is a spell too, for the `movable` ones.
    """
    buffers: list[dict[Tensor, int]] = []
    owners: list[dict[Tensor, int]] = []  # the buffer of each spell
    offsets, rooms, starts, ends = spells = np.zeros((4, 3 * len(lives)), "int64")  # a spell includes its end

    def add_spell(buffer: dict[Tensor, int], offset: int, room: int, start: int, end: int) -> None:
        spells[:, len(owners)] = offset, room, start, end
        owners.append(buffer)

    for tensor, size, born, dies in sorted(lives, key=lambda life: -life.size):
        count = len(owners)
        fitting = np.flatnonzero((starts[:count] <= born) & (dies <= ends[:count]))
        fitting = fitting[(rooms[fitting] >= size) & ((offsets[fitting] == 0) | (tensor in movable))]
        if fitting.size:
            spell = int(fitting[np.argmin(ends[fitting] - starts[fitting])])
        else:
            spell = count
            buffers.append({})
            add_spell(buffers[-1], 0, size, 0, steps)
        buffer, (offset, room, start, end) = owners[spell], spells[:, spell].tolist()
        taken = -(-size // _ALIGNMENT) * _ALIGNMENT
        if movable and room - taken >= _LEAST_REST:
            add_spell(buffer, offset + taken, room - taken, start, end)
            rooms[spell] = room = taken
        buffer[tensor] = offset
        add_spell(buffer, offset, room, dies + 1, end)
        ends[spell] = born - 1
    return buffers


def _needing_starts(kernel: Kernel, setting: Setting) -> Iterable[Any]:
    """An offset takes an argument, and slows down a product's inner loop."""
    if 2 * len(kernel.arguments) > most_arguments(setting):
        return kernel.arguments
    return [x for group in kernel.groups if group.anchor for x in group.anchor.unshifted_sources]


def assign_buffers(kernels: Sequence[Kernel], results: Collection[Tensor], setting: Setting) -> list[dict[Tensor, int]]:
    """For each buffer, where each of its temporaries starts. No kernel writes memory that it also reads.

    They take turns at its start. On a GPU they also lie side by side, if no size can change and that saves much.
    """
    last_use = {x: number for number, kernel in enumerate(kernels) for x in kernel.arguments if isinstance(x, Tensor)}
    repeated = {x for kernel in kernels if not kernel.runs_once for x in kernel.arguments}
    last_use |= {x: len(kernels) - 1 for kernel in kernels if kernel.runs_once for x in kernel.written if x in repeated}
    births = {x: number for number, kernel in enumerate(kernels) for x in kernel.written if x not in results}
    lives = [_Life(x, setting.estimate(x.nbytes), born, last_use[x]) for x, born in births.items()]
    in_turn = _placed(lives, (), len(kernels))
    is_fixed = all(isinstance(tensor.nbytes, int) for tensor in births)
    if (
        not setting.target.heuristics.packs_temporaries
        or not is_fixed
        or all(life.size <= _LEAST_REST for life in lives)
    ):
        return in_turn
    movable = births.keys() - {x for kernel in kernels for x in _needing_starts(kernel, setting)}
    side_by_side = _placed(lives, movable, len(kernels))
    before, after = (sum(setting.estimate(next(iter(b)).nbytes) for b in way) for way in (in_turn, side_by_side))
    return side_by_side if after < _MOST_LEFT * before else in_turn


def at_offsets(kernels: Sequence[Kernel], offsets: Mapping[Any, int]) -> list[Kernel]:
    """The kernels, told where their temporaries start. Sub-buffers would spare that, but drivers mishandle them."""
    moved: dict[str, set[int]] = {}  # by name, so that launches which share a text still do
    for kernel in kernels:
        moved.setdefault(kernel.name, set()).update(n for n, x in enumerate(kernel.arguments) if offsets.get(x))
    return [
        kernel.shifted({n: offsets.get(kernel.arguments[n], 0) // _ALIGNMENT for n in positions}, _ALIGNMENT)
        if (positions := sorted(moved[kernel.name]))
        else kernel
        for kernel in kernels
    ]
