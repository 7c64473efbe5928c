"""The matrix product for CPUs: a few rows times a panel of columns, in vector registers, with no barriers."""

from dataclasses import dataclass

import numpy as np

from symcl.codegen.emit.block import Block, Lanes
from symcl.codegen.emit.c_types import register_type
from symcl.codegen.emit.kernel import Kernel
from symcl.codegen.emit.statements import Body, Template
from symcl.codegen.matmul.writer import BLOCK_TERMS, MatmulWriter
from symcl.graph.shapes.integers import (
    Integer,
    Symbol,
    bounds,
    ceiling_divide,
    coefficient_of,
    exact_quotient,
    index,
    product,
    substitute,
    symbol_of,
    symbols_of,
)
from symcl.opt.ir.expansion import bind
from symcl.opt.ir.matmul import panel_axes
from symcl.opt.ir.tensors import address_of, reduction_axes
from symcl.opt.ir.values import Read, convert

_CACHE_BYTES = 2**18  # about half of a core's second-level cache
_CHUNK_BYTES = 2**15  # of a panel: it stays close while every row of a block meets it
_MOST_CHUNK_TERMS = 512  # longer chunks would round more
_WIDE_TILES = 24  # with AVX-512, whose cores stream panels from a cache of 1 MiB or more
_LEAST_PART_BYTES = 2**16  # of a panel, for a part of the sum to be worth a work-group
_MOST_TILES = 16  # in a block of rows
_GROUPS_FOR_EACH_CORE = 8  # so that no core waits long for the last one
_SUM_BYTES = 2**17  # that a work-group may keep
# For an operand that is read in place:
_LINES_AT_ONCE = 32  # about as many as a prefetcher follows
_LEAST_LINE_BYTES = 512


@dataclass(frozen=True)
class _Pointer:
    """An operand's address, as a part that stays the same through the sum and a part that all rows share."""

    buffer: str
    start: Integer
    step: Integer


def _pointer(hooks: MatmulWriter, is_left: bool) -> _Pointer | None:
    """With whole indices instead of pointers, LLVM spends vector registers on addresses and spills the sums."""
    anchor = hooks.product
    read = anchor.left if is_left else anchor.right
    if not isinstance(read, Read) or read.mask or read.lookups or read.tensor.dtype != anchor.dtype:
        return None
    depth, address = {symbol_of(axis) for axis in reduction_axes(anchor.reduction_shape) if axis != 0}, address_of(read)
    start = substitute(address, dict.fromkeys(depth, 0))
    if any(symbol.extent is not None and symbol not in depth for symbol in symbols_of(address - start)):
        return None
    return _Pointer(hooks.writer.buffer(read.tensor), start, address - start)


def _depth_loops(hooks: MatmulWriter, steps: list[Integer] | None) -> tuple[list[Symbol], dict[Symbol, Integer]]:
    """The loops of the sum from outermost, and the depth indices in them. Neighbours that `steps` allow are merged."""
    symbols = [symbol_of(axis) for axis in reduction_axes(hooks.product.reduction_shape) if axis != 0]
    extents: dict[Symbol, Integer] = {}
    for outer, symbol in zip([None, *symbols], symbols, strict=False):
        extent = symbol.extent or 1
        pairs = [(coefficient_of(step, outer), coefficient_of(step, symbol)) for step in steps or () if outer]
        merges = pairs and all(small is not None and large == small * extent for large, small in pairs)
        extents[symbol] = extents.pop(outer) * extent if outer and merges else extent
    loops = {symbol: index(symbol.name, extent) for symbol, extent in extents.items()}
    return [symbol_of(loop) for loop in loops.values()], {symbol: loops.get(symbol, 0) for symbol in symbols}


def _tile_height(vectors: int, registers: int, rows: int) -> int:
    """The sums, the panel's vectors and one row element must fit the registers. Few rows are shared out evenly."""
    most = min((registers - 1) // vectors - 1, 8)
    return -(-rows // -(-rows // most))


def _cut_for_cores(hooks: MatmulWriter, wanted: int, groups: int, columns: int, loops: list[Symbol]) -> None:
    """A long sum with few results can only be shared out by cutting it. Each group takes this many columns."""
    operand_bytes = hooks.setting.estimate(hooks.depth) * columns * np.dtype(hooks.product.dtype).itemsize
    most = min(operand_bytes // _LEAST_PART_BYTES, hooks.setting.estimate(loops[0].extent or 1))
    hooks.cut_depth(min(wanted // groups, most))


def _share_packed(hooks: MatmulWriter, panels: Integer, block_rows: int, loops: list[Symbol]) -> tuple[Integer, int]:
    """The panels for each work-group, and about how many terms of the sum make a chunk."""
    estimate, width, (batches, rows, *_) = hooks.setting.estimate, hooks.product.panel_width, hooks.estimates()
    wanted, blocks = _GROUPS_FOR_EACH_CORE * hooks.setting.target.compute_units, batches * -(-rows // block_rows)
    _cut_for_cores(hooks, wanted, blocks * estimate(panels), width, loops)
    sets = min(-(-wanted // (blocks * hooks.parts)), estimate(panels))
    line = width * np.dtype(hooks.product.dtype).itemsize
    terms = _MOST_CHUNK_TERMS if hooks.setting.target.has_wide_vectors else min(_CHUNK_BYTES // line, _MOST_CHUNK_TERMS)
    return ceiling_divide(panels, sets), terms


def _share_in_place(hooks: MatmulWriter, panels: Integer, block_rows: int, loops: list[Symbol]) -> tuple[Integer, int]:
    """The same for an operand that is not packed. A work-group keeps the sums of all its panels, to read long lines."""
    estimate, width, (batches, rows, *_) = hooks.setting.estimate, hooks.product.panel_width, hooks.estimates()
    cores, count = hooks.setting.target.compute_units, estimate(panels)
    line = width * np.dtype(hooks.product.dtype).itemsize
    blocks, shortest = batches * -(-rows // block_rows), -(-_LEAST_LINE_BYTES // line)
    sets = max(-(-count // max(_SUM_BYTES // (block_rows * line), 1)), min(-(-cores // blocks), count // shortest), 1)
    if sets > cores:
        sets += -sets % cores
    set_panels = -(-count // sets)
    _cut_for_cores(hooks, cores, blocks * sets, set_panels * width, loops)
    return set_panels, _LINES_AT_ONCE


def _chunks(hooks: MatmulWriter, loops: list[Symbol], terms: int) -> tuple[int, int, bool]:
    """Which loop is cut into chunks of about so many terms, its steps in each, and whether the chunks are so many
    that adding them up needs compensation."""
    extents = [ceiling_divide(loops[0].extent or 1, hooks.parts), *(loop.extent or 1 for loop in loops[1:])]
    inner = [bounds(product(extents[n + 1 :]))[1] for n in range(len(loops))]
    cut = next(n for n, size in enumerate(inner) if 2 * size <= 3 * terms)
    extent, steps = extents[cut], max(terms // inner[cut], 1)
    if isinstance(extent, int):  # equal chunks, rather than a short last one
        steps = -(-extent // max(round(extent / steps), 1))
    count = bounds(product(extents[:cut]) * ceiling_divide(extent, steps))[1]
    return cut, steps, hooks.product.dtype == "float32" and 4 * (count + steps * inner[cut]) > 5 * BLOCK_TERMS


def cpu_product_kernels(hooks: MatmulWriter) -> list[Kernel]:
    """The kernels of a product with its epilogue."""
    anchor, writer, text, setting = hooks.product, hooks.writer, hooks.indices.text, hooks.setting
    panel_width, itemsize = anchor.panel_width, np.dtype(anchor.dtype).itemsize
    panels = ceiling_divide(hooks.columns, panel_width)
    lanes = min(panel_width, max(setting.target.vector_bytes // itemsize, 2))
    vectors = panel_width // lanes
    _, rows, _, depth = hooks.estimates()
    is_wide = setting.target.has_wide_vectors
    height = _tile_height(vectors, 32 if is_wide else 16, rows)

    left, right = _pointer(hooks, is_left=True), _pointer(hooks, is_left=False)
    assert right is not None
    loops, depth_place = _depth_loops(hooks, [left.step, right.step] if left else None)
    outermost = loops[0].extent or 1
    tiles = -(-rows // height)
    # A block's rows should stay in the cache from panel to panel. Windows overlap, and so take less room.
    fitting = _MOST_TILES if len(loops) > 1 else _CACHE_BYTES // (height * depth * itemsize)
    most_tiles = _WIDE_TILES if is_wide else min(max(fitting, _MOST_TILES // 2), _MOST_TILES)
    block_rows = height * -(-tiles // -(-tiles // most_tiles))
    share = _share_packed if anchor.is_packed else _share_in_place
    set_panels, terms = share(hooks, panels, block_rows, loops)
    cut, chunk_steps, is_compensated = _chunks(hooks, loops, terms)
    # An epilogue that loads much waits for a set of panels, so that it too reads long lines.
    keeps = not anchor.is_packed or (hooks.parts == 1 and hooks.epilogue_loads())
    if keeps:  # the sums are an array, so their number must be a constant
        count, most = setting.estimate(set_panels), max(_SUM_BYTES // (block_rows * panel_width * itemsize), 1)
        set_panels = -(-count // -(-count // most))
    panel_sets = ceiling_divide(panels, set_panels)

    batch = hooks.place(anchor.batch_axes, index("batch", hooks.batches))
    elements, statements = [], Body()
    for i in range(height):
        if left:
            elements.append(f"left{i}[along]")
        else:
            place = batch | hooks.place(anchor.m_axes, index(f"row{i}", hooks.rows)) | depth_place
            block = Block(writer, place)
            elements.append(block.evaluate(convert(anchor.left, anchor.dtype)).vector(1))
            statements += block.take()

    def epilogue(width: int) -> Body:
        sums = Lanes(anchor.dtype, ("finished",), packed=width > 1)
        column = index("column", ceiling_divide(hooks.columns, width)) * width
        return hooks.epilogue(index("batch", hooks.batches), index("row", hooks.rows), column, sums, width)

    def offset(integer: Integer, binding: dict[Symbol, Integer]) -> str:
        return text(substitute(integer, binding))

    row_blocks = ceiling_divide(hooks.rows, block_rows)
    if anchor.is_packed:
        first_column = bind(panel_axes((panels, panel_width))[1:], [0])
    else:
        first_column = hooks.place(anchor.n_axes, index("first_column", hooks.columns))
    body = Template.of(
        "matmul/cpu",
        type=register_type(anchor.dtype),
        is_packed=anchor.is_packed,
        height=height,
        keeps=keeps,
        lanes=lanes,
        vectors=vectors,
        block_rows=block_rows,
        row_blocks=text(row_blocks),
        panel_sets=text(panel_sets),
        set_panels=text(set_panels),
        panels=text(panels),
        batches=text(hooks.batches),
        rows=text(hooks.rows),
        columns=text(hooks.columns),
        loops=[(loop.name, text(loop.extent or 1)) for loop in loops],
        part_steps=text(ceiling_divide(outermost, hooks.parts)),
        cut=cut,
        chunk_steps=chunk_steps,
        is_compensated=is_compensated,
        left=left
        and {
            "buffer": left.buffer,
            "start": offset(left.start, batch | hooks.place(anchor.m_axes, index("row", hooks.rows))),
            "step": offset(left.step, depth_place),
        },
        right={
            "buffer": right.buffer,
            "start": offset(right.start, batch | first_column),
            "step": offset(right.step, depth_place),
        },
        load_elements=statements,
        elements=elements,
        epilogue=epilogue(lanes),
        ragged_epilogue=epilogue(1) if exact_quotient(hooks.columns, lanes) is None else None,
    )
    work_groups = row_blocks * panel_sets * hooks.batches * hooks.parts
    return hooks.kernels(writer.finish("matmul_cpu", [hooks.group], [body], work_groups, 1))
