"""Kernels in which a work-item computes one tile of a mosaic, and the epilogue of each element."""

from symcl.codegen.emit.block import PrefetchBlock
from symcl.codegen.emit.generators import generates
from symcl.codegen.emit.grids import largest_group
from symcl.codegen.emit.indices import Indices
from symcl.codegen.emit.kernel import Kernel, LocalArray
from symcl.codegen.emit.space import IterationSpace
from symcl.codegen.emit.statements import Body, Let, Template
from symcl.codegen.emit.writer import KernelWriter
from symcl.codegen.pointwise.maps import pointwise_kernel
from symcl.codegen.reduction.epilogues import Epilogue, FoldingEpilogue
from symcl.graph.shapes.integers import Integer, ceiling_divide, index, product, substitute, unflatten
from symcl.opt.ir.expansion import Binding, bind
from symcl.opt.ir.tensors import Setting, axes_of
from symcl.opt.ir.values import NEVER, conditions
from symcl.opt.ir.winograd import OutputTransform
from symcl.opt.scheduling.groups import Group

_COLUMNS = 32  # of a work-group that folds them: enough for whole cache lines


def _tile(writer: KernelWriter, mosaic: OutputTransform, epilogue: Epilogue, binding: Binding, width: int) -> Body:
    """A load behind a test is not issued early, so an element past the edge is finished in the place of the last one.

    The elements go in reverse, so that the last one's own stores come later.
    """
    block, clamped = PrefetchBlock(writer, binding, width), {}
    for position, result in reversed([(position, block.evaluate(body)) for position, body in mosaic.parts]):
        places = [substitute(place, binding) for place in position]
        margins = [extent - 1 - place for extent, place in zip(mosaic.shape, places, strict=True)]
        if (is_inside := conditions(margins)) == NEVER:
            continue
        for axis in mosaic.m_axes:
            if conditions([margins[axis]]):
                if (key := (axis, places[axis])) not in clamped:
                    name, text, extent = writer.fresh("p"), block.indices.text, mosaic.shape[axis]
                    block.body.append(Let(name, f"min((index_t){text(key[1])}, (index_t){text(extent - 1)})"))
                    clamped[key] = index(name, extent)
                places[axis] = clamped[key]
        epilogue.write(block.elsewhere(bind(mosaic.axes, places), epilogue.members), result, list(is_inside))
    return block.take()


def _plain(group: Group, mosaic: OutputTransform, setting: Setting) -> list[Kernel]:
    writer, axes, epilogue = KernelWriter(setting), axes_of(mosaic.space), Epilogue(group.members, group.stored)
    order = [axes[axis] for axis in (*mosaic.m_axes, *mosaic.n_axes) if axes[axis] != 0]
    has_lanes = (
        writer.heuristics.explicit_vectors and axes[mosaic.n_axes[0]] != 0
    )  # along the rows, they could not be clamped
    space = IterationSpace(writer, "step", order, set(order), writer.lanes if has_lanes else 1)
    start, binding, _ = space.enter()
    body = [*start, *_tile(writer, mosaic, epilogue, binding, space.width)]
    kernel = pointwise_kernel(writer, [group], [(space, body)], largest_group(setting, 128))
    return [kernel, *epilogue.follow(kernel, group, setting)]


@generates(OutputTransform)
def _output_transform(mosaic: OutputTransform, group: Group, setting: Setting) -> list[Kernel]:
    """The mosaic's kernel, and those of its follower."""
    size = largest_group(setting)
    room = LocalArray(
        "float32", 1, "space", size * len(group.reduction_epilogue.group.state) if group.reduction_epilogue else 0
    )
    if not 0 < room.nbytes < setting.target.local_memory or size < _COLUMNS:
        return _plain(group, mosaic, setting)
    writer, axes, (inner,) = KernelWriter(setting), axes_of(mosaic.space), mosaic.n_axes
    extents, tile = [mosaic.space[axis] for axis in mosaic.m_axes], {"rows": size // _COLUMNS, "columns": _COLUMNS}
    sizes: dict[str, Integer] = {"rows": product(extents), "columns": mosaic.space[inner]}
    sizes["column_tiles"] = ceiling_divide(sizes["columns"], _COLUMNS)
    parts, column = ceiling_divide(sizes["rows"], tile["rows"]), index("column", sizes["columns"])
    epilogue = FoldingEpilogue(group, parts, setting)
    binding = bind(
        [axes[axis] for axis in (*mosaic.m_axes, inner)], [*unflatten(index("row", sizes["rows"]), extents), column]
    )
    body = Template.of(
        "winograd/output_transform",
        group_size=size,
        tiling=tile,
        width=1,
        body=_tile(writer, mosaic, epilogue, binding, 1),
        folding=epilogue.folding(writer, bind([mosaic.axes[inner]], [column]), tile["rows"]),
        **{name: Indices(writer).text(value) for name, value in sizes.items()},
    )
    kernel = writer.finish("output_transform", [group], [body], parts * sizes["column_tiles"], size, [room])
    return [kernel, *epilogue.follow(kernel, group, setting)]
