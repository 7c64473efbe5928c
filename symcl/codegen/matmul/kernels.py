"""The generator for matmuls."""

from collections.abc import Callable
from typing import TypeAlias

from symcl.codegen.emit.generators import generates
from symcl.codegen.emit.kernel import Kernel
from symcl.codegen.matmul.cpu import cpu_product_kernels
from symcl.codegen.matmul.schedules import Schedule, ranked_schedules
from symcl.codegen.matmul.writer import MatmulWriter
from symcl.opt.ir.matmul import Matmul
from symcl.opt.ir.tensors import Setting
from symcl.opt.scheduling.groups import Group

Chooser: TypeAlias = Callable[[MatmulWriter, list[Schedule]], Schedule]


def scheduled_kernels(group: Group, setting: Setting, schedule: Schedule) -> list[Kernel]:
    """The kernels of a tiled matmul under one schedule."""
    hooks = MatmulWriter(group, setting)
    hooks.cut_depth(schedule.parts)
    hooks.fold_columns(schedule.tiling)
    return schedule.tiling.kernels(hooks)


def matmul_kernels(matmul: Matmul, group: Group, setting: Setting, choose: Chooser | None = None) -> list[Kernel]:
    """The kernels of a matmul with its epilogue, under the best ranked schedule or the one that `choose` gives."""
    hooks = MatmulWriter(group, setting)
    if setting.target.heuristics.packs_matmuls:
        return cpu_product_kernels(hooks)
    ranked = ranked_schedules(hooks)
    return scheduled_kernels(group, setting, choose(hooks, ranked) if choose else ranked[0])


generates(Matmul)(matmul_kernels)
