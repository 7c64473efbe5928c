"""The kernel for Winograd's output transform: a work-item computes one tile, and the epilogue of each element."""

from typing import NamedTuple

from symcl.codegen.emit.block import PrefetchBlock
from symcl.codegen.emit.generators import generates
from symcl.codegen.emit.grids import largest_group
from symcl.codegen.emit.indices import Indices
from symcl.codegen.emit.kernel import Kernel, LocalArray
from symcl.codegen.emit.space import IterationSpace
from symcl.codegen.emit.statements import Body, Let, Template
from symcl.codegen.emit.writer import KernelWriter
from symcl.codegen.pointwise.maps import pointwise_kernel
from symcl.codegen.reduction.epilogues import ColumnReduction, Epilogue, ReducingEpilogue
from symcl.graph.shapes.integers import ceiling_divide, index, product, substitute, unflatten
from symcl.opt.ir.expansion import Binding, bind
from symcl.opt.ir.tensors import Setting, axes_of
from symcl.opt.ir.values import NEVER, conditions
from symcl.opt.ir.winograd import OutputTransform
from symcl.opt.scheduling.groups import Group

_BLOCK_N = 32  # the channels of a work-group with a reduction epilogue: enough for whole cache lines


class _TransformGrid(NamedTuple):
    """The division of M Winograd tiles by N channels among work-groups. The strings are C expressions."""

    m: str
    n: str
    n_tiles: str
    block_m: int
    block_n: int


def _tile(writer: KernelWriter, transform: OutputTransform, epilogue: Epilogue, binding: Binding, width: int) -> Body:
    """The code of one tile.

    A load behind a test is not issued early, so the position of an element past the edge is clamped to the last one.
    The elements go in reverse, so that the last one's own stores come later.
    """
    block, clamped = PrefetchBlock(writer, binding, width), {}
    for position, result in reversed([(position, block.evaluate(body)) for position, body in transform.parts]):
        indices = [substitute(i, binding) for i in position]
        margins = [extent - 1 - i for extent, i in zip(transform.shape, indices, strict=True)]
        if (is_inside := conditions(margins)) == NEVER:
            continue
        for axis in transform.m_axes:
            if conditions([margins[axis]]):
                if (key := (axis, indices[axis])) not in clamped:
                    name, text, extent = writer.fresh("p"), block.indices.text, transform.shape[axis]
                    block.body.append(Let(name, f"min((index_t){text(key[1])}, (index_t){text(extent - 1)})"))
                    clamped[key] = index(name, extent)
                indices[axis] = clamped[key]
        epilogue.write(block.elsewhere(bind(transform.axes, indices), epilogue.members), result, list(is_inside))
    return block.take()


def _with_pointwise_epilogue(transform: OutputTransform, group: Group, setting: Setting) -> list[Kernel]:
    writer, axes, epilogue = KernelWriter(setting), axes_of(transform.space), Epilogue(group.members, group.stored)
    order = [axes[axis] for axis in (*transform.m_axes, *transform.n_axes) if axes[axis] != 0]
    # Lanes along M could not be clamped.
    has_lanes = writer.heuristics.explicit_vectors and axes[transform.n_axes[0]] != 0
    space = IterationSpace(writer, "step", order, set(order), writer.lanes if has_lanes else 1)
    start, binding, _ = space.enter()
    body = [*start, *_tile(writer, transform, epilogue, binding, space.width)]
    kernel = pointwise_kernel("map", writer, [group], [(space, body)], largest_group(setting, 128))
    return [kernel, *epilogue.later_kernels(kernel, group, setting)]


def _with_reduction_epilogue(
    transform: OutputTransform, group: Group, setting: Setting, group_size: int, scratch: LocalArray
) -> list[Kernel]:
    writer, axes, (n_axis,) = KernelWriter(setting), axes_of(transform.space), transform.n_axes
    m_extents, block_m = [transform.space[axis] for axis in transform.m_axes], group_size // _BLOCK_N
    m, n = product(m_extents), transform.space[n_axis]
    m_tiles, n_tiles, column = ceiling_divide(m, block_m), ceiling_divide(n, _BLOCK_N), index("column", n)
    epilogue = ReducingEpilogue(group, m_tiles, setting)
    position = [*unflatten(index("row", m), m_extents), column]
    tile = _tile(writer, transform, epilogue, bind([axes[axis] for axis in (*transform.m_axes, n_axis)], position), 1)
    words, store = epilogue.state_code(writer, bind([transform.axes[n_axis]], [column]), block_m)
    text = Indices(writer).text
    grid = _TransformGrid(text(m), text(n), text(n_tiles), block_m, _BLOCK_N)
    reduction = ColumnReduction(words, store, grid.n, _BLOCK_N, 1, group_size)
    body = Template.of("winograd/output_transform", grid=grid, body=tile, reduction=reduction)
    kernel = writer.finish("output_transform", [group], [body], m_tiles * n_tiles, group_size, [scratch])
    return [kernel, *epilogue.later_kernels(kernel, group, setting)]


@generates(OutputTransform)
def _output_transform(transform: OutputTransform, group: Group, setting: Setting) -> list[Kernel]:
    """The transform's kernel, and those of its reduction epilogue."""
    group_size = largest_group(setting)
    state_words = len(group.reduction_epilogue.group.state) if group.reduction_epilogue else 0
    scratch = LocalArray("float32", 1, "scratch", group_size * state_words)
    if 0 < scratch.nbytes < setting.target.local_memory and group_size >= _BLOCK_N:
        return _with_reduction_epilogue(transform, group, setting, group_size, scratch)
    return _with_pointwise_epilogue(transform, group, setting)
