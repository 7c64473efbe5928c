"""Picks the kind of kernel for each launch."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import TypeAlias

from symcl.codegen.emit.kernel import Kernel
from symcl.codegen.horizontal_fusion import share_launches
from symcl.codegen.matmul.cpu import cpu_product_kernels
from symcl.codegen.matmul.schedules import Schedule, ranked_schedules
from symcl.codegen.matmul.writer import MatmulWriter
from symcl.codegen.pointwise.maps import map_kernel, routine_kernel, transform_kernel
from symcl.codegen.reduction.kernels import reduction_kernels
from symcl.codegen.winograd.output_transform import mosaic_kernels
from symcl.opt.ir.tensors import Matmul, OutputTransform, Setting, Transform
from symcl.opt.scheduling.groups import Group

Chooser: TypeAlias = Callable[[MatmulWriter, list[Schedule]], Schedule]


def scheduled_kernels(group: Group, setting: Setting, schedule: Schedule) -> list[Kernel]:
    """The kernels of a product on a GPU."""
    hooks = MatmulWriter(group, setting)
    hooks.cut_depth(schedule.parts)
    hooks.fold_columns(schedule.tiling)
    return schedule.tiling.kernels(hooks)


def _kernels(groups: Sequence[Group], setting: Setting, choose: Chooser | None) -> list[Kernel]:
    group = groups[0]
    if isinstance(group.anchor, Matmul):
        hooks = MatmulWriter(group, setting)
        if setting.target.is_cpu:
            return cpu_product_kernels(hooks)
        ranked = ranked_schedules(hooks)
        return scheduled_kernels(group, setting, choose(hooks, ranked) if choose else ranked[0])
    if isinstance(group.anchor, OutputTransform):
        return mosaic_kernels(group, setting)
    if isinstance(group.anchor, Transform):
        return [transform_kernel(group, setting)]
    if group.anchor:
        return [routine_kernel(group, setting)]
    return reduction_kernels(group, setting) if group.reduces else [map_kernel(groups, setting)]


def generate(launches: Sequence[Sequence[Group]], setting: Setting, choose: Chooser | None = None) -> list[Kernel]:
    """The kernels for the launches, in order. `choose` may overrule the ranking of a product's schedules."""
    kernels = []
    for _, part in groupby(launches, lambda groups: groups[0].runs_once):
        kernels += share_launches([_kernels(groups, setting, choose) for groups in part], setting)
    return kernels
