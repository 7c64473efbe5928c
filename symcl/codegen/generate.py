"""Code generation's entry point: the kernels of a stage's launches."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby

from symcl.codegen import library, winograd  # noqa: F401  (they register their generators)
from symcl.codegen.emit.generators import GENERATORS
from symcl.codegen.emit.kernel import Kernel
from symcl.codegen.horizontal_fusion import fuse_horizontally
from symcl.codegen.matmul.kernels import ScheduleChooser, matmul_kernels
from symcl.codegen.pointwise.maps import map_kernel
from symcl.codegen.reduction.kernels import reduction_kernels
from symcl.codegen.repetition import memoised
from symcl.opt import passes
from symcl.opt.ir.matmul import Matmul
from symcl.opt.ir.tensors import Setting
from symcl.opt.scheduling.groups import Group


def _verify_stores(group: Group, kernels: Sequence[Kernel]) -> None:
    """Assert that an anchor's generator left out none of the work that was fused with it."""
    needed, epilogue = group.stored, group.reduction_epilogue
    if epilogue:
        needed = (needed - epilogue.spared) | epilogue.group.stored
    written = {tensor for kernel in kernels for tensor in kernel.written}
    missing = [tensor for tensor in needed if tensor.storage not in written]
    assert not missing, f"the kernels of {type(group.anchor).__name__} do not write {missing}"


def generate(
    launches: Sequence[Sequence[Group]], setting: Setting, choose: ScheduleChooser | None = None
) -> list[Kernel]:
    """The kernels for the launches, in order. `choose` may overrule the ranking of a matmul's schedules."""
    generators = GENERATORS.copy()
    if choose:
        generators[Matmul] = partial(matmul_kernels, choose=choose)

    @memoised
    def kernels_of(groups: Sequence[Group]) -> list[Kernel]:
        group = groups[0]
        if group.anchor:
            kernels = generators[type(group.anchor)](group.anchor, group, setting)
            if passes.verifying:
                _verify_stores(group, kernels)
            return kernels
        return reduction_kernels(group, setting) if group.reduces else [map_kernel(groups, setting)]

    kernels = []
    for _, part in groupby(launches, lambda groups: groups[0].runs_once):
        kernels += fuse_horizontally(list(map(kernels_of, part)), setting)
    return kernels
