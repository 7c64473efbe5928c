"""Lists the ways to run a product on a GPU, ranked by a model of their times."""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from symcl.codegen.matmul.async_copy import FORMATS, CopiedTiling, Copying, TurnedTiling
from symcl.codegen.matmul.atoms.table import ATOMS, TEAM_ROWS, Atom
from symcl.codegen.matmul.portable import TILINGS, Tiling
from symcl.codegen.matmul.register_staged import FragmentTiling
from symcl.codegen.matmul.writer import MatmulWriter
from symcl.opt.ir.values import reads
from symcl.opt.target import Target

AnyTiling: TypeAlias = Tiling | FragmentTiling | CopiedTiling | TurnedTiling

_PARTS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 22, 26, 32, 44, 52, 64, 88, 104, 128, 176, 256)
_LEAST_DEPTH_TO_CUT = 2048  # below it a second launch rarely pays, and a small layer stays one kernel
_LEAST_DEPTH_TO_SPLIT = 64  # below it a float32 loop is so accurate that three TF32 products would not match it
_LAUNCH_CLOCKS = 6000
_LONE_CLOCKS = 2000  # held against tilings that cannot share a launch with maps; twice for the long code of atoms
_FMA_SPEED = 95  # multiply-adds for each clock of a compute unit, with the best portable tiling
_GATHER_CLOCKS = 0.05  # for each element of a padded operand


class Schedule(NamedTuple):
    """A tiling, and the number of parts that the depth is cut into."""

    tiling: AnyTiling
    parts: int


class _Pace(NamedTuple):
    """A tiling's costs in clocks of a compute unit."""

    step: float  # what one step of one work-group takes from the unit
    latency: float  # the least time for a step, however idle the unit is
    overhead: float  # filling the pipeline and storing the results
    resident: int  # work-groups that a unit runs at once


def _pace(tiling: AnyTiling, hooks: MatmulWriter) -> _Pace:
    work = tiling.rows * tiling.columns * tiling.depth
    if isinstance(tiling, Tiling):
        sides = zip((tiling.rows, tiling.columns), hooks.product.bodies, strict=True)
        gathered = sum(lines for lines, operand in sides if any(read.mask for read in reads([operand])))
        step = work / (_FMA_SPEED * (tiling.gather_efficiency if gathered else tiling.efficiency))
        step += _GATHER_CLOCKS * gathered * tiling.depth
        return _Pace(step, max(900, 250 + step), 2000, max(512 // tiling.items, 1))
    if isinstance(tiling, Copying):
        step = max(tiling.rows * tiling.columns * 32 / tiling.atom.speed * 1.15, (tiling.rows + tiling.columns) * 3.4)
        if (
            hooks.setting.estimate(hooks.product.reduction_shape[-1]) <= tiling.depth // 8
        ):  # no two pieces are neighbours
            step *= 2
        alone = 1.18 * step if tiling.resident > 1 else 0  # it needs company to fill the unit
        return _Pace(
            step, max(1000 if tiling.gathers(hooks) else 400, alone), 2500 + 12 * tiling.width, tiling.resident
        )
    products = (3 if tiling.splits else 1) * TEAM_ROWS * tiling.columns * tiling.depth / tiling.atom.speed
    step = products * tiling.teams + (210 * tiling.teams + 3.6 * tiling.columns) * (1 if tiling.splits else 0.6)
    return _Pace(step, 1000 + 5 * tiling.columns, 5000, tiling.resident)


def _clocks(schedule: Schedule, pace: _Pace, sizes: tuple[int, ...], target: Target) -> float:
    (tiling, parts), (batches, rows, columns, depth) = schedule, sizes
    groups = batches * -(-rows // tiling.rows) * -(-columns // tiling.columns) * parts
    steps = -(-depth // (tiling.depth * parts))
    full, rest = divmod(-(-groups // target.compute_units), pace.resident)

    def wave(together: int) -> float:
        return steps * max(together * pace.step, pace.latency) + pace.overhead if together else 0

    adding = _LAUNCH_CLOCKS + 0.6 * parts * batches * rows * columns / target.compute_units
    starting = _LONE_CLOCKS * ((tiling.items != 256) if isinstance(tiling, Tiling) else 2)
    return starting + full * wave(pace.resident) + wave(rest) + (parts > 1) * adding


def _atom_tilings(hooks: MatmulWriter, atom: Atom) -> Iterator[FragmentTiling | CopiedTiling | TurnedTiling]:
    target, stored = hooks.setting.target, {read.dtype for read in reads(hooks.product.bodies)}
    splits = target.matmul_precision == "float32" and stored != {"float16"}
    if splits and not (atom.splits_float32(target) and hooks.estimates()[3] >= _LEAST_DEPTH_TO_SPLIT):
        return
    for teams, columns in ((2, 128), (3, 64), (2, 64), (1, 128), (1, 64), (2, 32), (1, 32)):
        yield FragmentTiling(atom, teams, columns, splits)
    if not splits and len(stored) == 1 and stored <= set(FORMATS):
        shapes = ((2, 256, 4), (2, 128, 3), (2, 64, 4), (1, 64, 4), (1, 64, 2))
        (dtype,) = stored
        is_turned = dtype == "float32" and not hooks.runs_along_depth(is_left=False)
        tilings = [(TurnedTiling if is_turned else CopiedTiling)(atom, *shape, dtype) for shape in shapes]
        if tilings[-1].suits(hooks):
            yield from tilings


def ranked_schedules(hooks: MatmulWriter) -> list[Schedule]:
    """Each tiling that the device can run, with its best number of parts; the fastest first."""
    target, sizes, itemsize = hooks.setting.target, hooks.estimates(), np.dtype(hooks.product.dtype).itemsize
    tilings: list[AnyTiling] = [t for t in TILINGS if t.fits(target, itemsize)]
    if target.matrix_atom and hooks.product.dtype == "float32":
        atom = ATOMS[target.matrix_atom]
        room = atom.room(target)
        tilings += [
            t for t in _atom_tilings(hooks, atom) if t.local_memory <= room and t.items <= target.max_group_size
        ]
    cuts = [parts for parts in _PARTS if parts == 1 or sizes[3] >= max(128 * parts, _LEAST_DEPTH_TO_CUT)]
    paces = {tiling: _pace(tiling, hooks) for tiling in tilings}

    def clocks(schedule: Schedule) -> float:
        return _clocks(schedule, paces[schedule.tiling], sizes, target)

    return sorted((min((Schedule(tiling, parts) for parts in cuts), key=clocks) for tiling in tilings), key=clocks)
