"""The kernel for Winograd's transforms of images and filters."""

from symcl.codegen.emit.block import PrefetchBlock
from symcl.codegen.emit.generators import generates
from symcl.codegen.emit.grids import largest_group
from symcl.codegen.emit.kernel import Kernel
from symcl.codegen.emit.space import IterationSpace
from symcl.codegen.emit.writer import KernelWriter
from symcl.codegen.pointwise.maps import pointwise_kernel
from symcl.opt.ir.tensors import Setting, axes_of, integers_in
from symcl.opt.ir.values import walk
from symcl.opt.ir.winograd import Transform
from symcl.opt.scheduling.groups import Group


@generates(Transform)
def _transform(tensor: Transform, group: Group, setting: Setting) -> list[Kernel]:
    """The kernel that stores one tile at each position. On a GPU a tile fills the registers, so it takes one lane."""
    writer = KernelWriter(setting)
    stores = [(tensor.address(position), body) for position, body in tensor.parts]
    integers = {*integers_in(walk(tensor.bodies)), *(address for address, _ in stores)}
    axes = [axis for axis in axes_of(tensor.space) if axis != 0]
    space = IterationSpace(writer, "step", axes, integers, writer.lanes if writer.heuristics.explicit_vectors else 1)
    start, binding, _ = space.enter()
    block = PrefetchBlock(writer, binding, space.width)
    for address, body in stores:
        block.store(tensor, address, block.evaluate(body))
    return [pointwise_kernel("map", writer, [group], [(space, [*start, *block.take()])], largest_group(setting, 128))]
