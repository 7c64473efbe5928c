"""The kernel generator for matmuls."""

from collections.abc import Callable
from typing import TypeAlias

from symcl.codegen.emit.generators import generates
from symcl.codegen.emit.kernel import Kernel
from symcl.codegen.matmul.cpu import cpu_kernels
from symcl.codegen.matmul.schedules import MatmulSchedule, ranked_schedules
from symcl.codegen.matmul.writer import MatmulWriter
from symcl.opt.ir.matmul import Matmul
from symcl.opt.ir.tensors import Setting
from symcl.opt.scheduling.groups import Group

ScheduleChooser: TypeAlias = Callable[[MatmulWriter, list[MatmulSchedule]], MatmulSchedule]


def scheduled_kernels(group: Group, setting: Setting, schedule: MatmulSchedule) -> list[Kernel]:
    """The kernels of a tiled matmul under one schedule."""
    writer, tiling = MatmulWriter(group, setting), schedule.tiling
    writer.set_split_k(schedule.split_k)
    if (words := writer.fusible_state_words(tiling.block_m)) and tiling.fits_reduction(words, setting.target):
        writer.fuse_reduction_epilogue(tiling.block_m)
    return tiling.kernels(writer)


def matmul_kernels(
    matmul: Matmul, group: Group, setting: Setting, choose: ScheduleChooser | None = None
) -> list[Kernel]:
    """The kernels of a matmul with its epilogue, under the best ranked schedule or the one that `choose` gives."""
    writer = MatmulWriter(group, setting)
    if setting.target.heuristics.packs_matmuls:
        return cpu_kernels(writer)
    ranked = ranked_schedules(writer)
    return scheduled_kernels(group, setting, choose(writer, ranked) if choose else ranked[0])


generates(Matmul)(matmul_kernels)
