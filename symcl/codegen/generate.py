"""Picks the kind of kernel for each launch."""

from collections.abc import Sequence

from symcl.codegen.cpu_products import cpu_product_kernels
from symcl.codegen.gpu_products import choose_tiling, gpu_product_kernels
from symcl.codegen.kernel import Kernel
from symcl.codegen.maps import map_kernel, routine_kernel
from symcl.codegen.products import ProductWriter
from symcl.codegen.reductions import reduction_kernels
from symcl.opt.groups import Group
from symcl.opt.tensors import Product, Setting


def _kernels(groups: Sequence[Group], setting: Setting) -> list[Kernel]:
    group = groups[0]
    if isinstance(group.anchor, Product):
        hooks = ProductWriter(group, setting)
        return (
            cpu_product_kernels(hooks) if setting.target.is_cpu else gpu_product_kernels(hooks, *choose_tiling(hooks))
        )
    if group.anchor:
        return [routine_kernel(group, setting)]
    return reduction_kernels(group, setting) if group.reduces else [map_kernel(groups, setting)]


def generate(launches: Sequence[Sequence[Group]], setting: Setting) -> list[Kernel]:
    """The kernels for the launches, in order."""
    return [kernel for groups in launches for kernel in _kernels(groups, setting)]
