"""The matrix product for CPUs: a few rows times a packed panel, in vector registers, with no barriers."""

import numpy as np

from symcl.codegen.block import Block, Code, lane_index
from symcl.codegen.kernel import Kernel, register_type
from symcl.codegen.products import ProductWriter
from symcl.graph.integers import ceiling_divide, exact_quotient, index, symbol_of
from symcl.opt.expansion import bind
from symcl.opt.tensors import depth_axes, panel_axes
from symcl.opt.values import Read, convert

_CACHE_BYTES = 2**18  # about half of a core's second-level cache


def cpu_product_kernels(hooks: ProductWriter) -> list[Kernel]:
    """The kernels of a product with its epilogue."""
    anchor, writer, text, target = hooks.product, hooks.writer, hooks.indices.text, hooks.setting.target
    assert isinstance(anchor.right, Read)
    packed, itemsize = anchor.right.tensor, np.dtype(anchor.dtype).itemsize
    panels, panel_width = packed.shape[0], packed.shape[-1]
    assert isinstance(panel_width, int)
    lanes = min(panel_width, max(target.vector_bytes // itemsize, 2))
    vectors = panel_width // lanes
    batches, rows, _, depth = hooks.estimates()
    # Twelve sums, two vectors of the panel and one row element fill sixteen registers.
    height = min(6 if vectors == 2 and target.vector_bytes < 64 else 8, rows)

    loops = [symbol_of(axis) for axis in depth_axes(anchor.depth) if axis != 0]
    outermost = loops[0].extent or 1
    hooks.cut_depth(min(depth * panel_width * itemsize // (2 * _CACHE_BYTES) * 2, hooks.setting.estimate(outermost)))
    block_rows = height * max(min(_CACHE_BYTES * hooks.parts // (depth * itemsize * height), 16), 4)
    blocks = batches * hooks.parts * -(-rows // block_rows)
    panel_sets = min(-(-8 * target.compute_units // blocks), hooks.setting.estimate(panels))

    batch = hooks.place(anchor.batch, index("batch", hooks.batches))
    vector_type, statements, columns = register_type(anchor.dtype, lanes), [], []
    for number in range(vectors):
        block = Block(writer, batch | bind(panel_axes(packed.shape)[1:], [number * lanes + lane_index(lanes)]), lanes)
        columns.append(block.evaluate(anchor.right).vector(lanes))
        statements.append(block.take())
    for i in range(height):
        block = Block(writer, batch | hooks.place(anchor.rows, index(f"row{i}", hooks.rows)))
        element = block.evaluate(convert(anchor.left, anchor.dtype)).vector(1)
        statements.append(block.take())
        statements += [f"sum{i}_{j} = fma(({vector_type})({element}), {b}, sum{i}_{j});" for j, b in enumerate(columns)]

    def epilogue(width: int) -> str:
        sums = Code(anchor.dtype, ("finished",), packed=width > 1)
        column = index("column", ceiling_divide(hooks.columns, width)) * width
        return hooks.epilogue(index("batch", hooks.batches), index("row", hooks.rows), column, sums, width)

    row_blocks = ceiling_divide(hooks.rows, block_rows)
    kernel = writer.finish(
        "cpu_product",
        [hooks.group],
        row_blocks * panel_sets * hooks.batches * hooks.parts,
        1,
        type=register_type(anchor.dtype),
        height=height,
        lanes=lanes,
        vectors=vectors,
        block_rows=block_rows,
        row_blocks=text(row_blocks),
        panel_sets=panel_sets,
        set_panels=text(ceiling_divide(panels, panel_sets)),
        panels=text(panels),
        batches=text(hooks.batches),
        rows=text(hooks.rows),
        columns=text(hooks.columns),
        loops=[(symbol.name, text(symbol.extent or 1)) for symbol in loops],
        part_steps=text(ceiling_divide(outermost, hooks.parts)),
        multiply="\n".join(statements),
        epilogue=epilogue(lanes),
        ragged_epilogue=epilogue(1) if exact_quotient(hooks.columns, lanes) is None else None,
    )
    return hooks.kernels(kernel)
