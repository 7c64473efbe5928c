"""The matmul for CPUs: a microkernel multiplies a few rows of A by a panel of B in vector registers, with no barriers.

A work-group takes a block of rows and a set of panels, and goes through K in chunks that stay in the cache.
"""

from typing import NamedTuple

from symcl.codegen.emit.block import Block, Lanes
from symcl.codegen.emit.c_types import register_type
from symcl.codegen.emit.kernel import Kernel
from symcl.codegen.emit.statements import Body, Template
from symcl.codegen.matmul.writer import BLOCK_TERMS, MatmulWriter
from symcl.graph.dtypes import DTYPES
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
_LEAST_SPLIT_BYTES = 2**16  # of a panel, for a split of K to be worth a work-group
_MOST_TILES = 16  # the microkernel's tiles in a block of rows
_GROUPS_FOR_EACH_CORE = 8  # so that no core waits long for the last one
_SUM_BYTES = 2**17  # of partial results that a work-group may keep
# Where B is read in place:
_STREAMS = 32  # the rows of B in a chunk: about as many as a prefetcher follows
_LEAST_STREAM_BYTES = 512


class _Pointer(NamedTuple):
    """An operand's address, as a term that does not vary along K and a term that varies only along K."""

    buffer: str
    start: Integer
    step: Integer


class _PointerText(NamedTuple):
    """A `_Pointer` in C."""

    buffer: str
    start: str
    step: str


class _PanelGrid(NamedTuple):
    """The division of the matmul among work-groups. The strings are C expressions."""

    m_blocks: str
    panel_sets: str
    set_panels: str
    panels: str
    batches: str
    m: str
    n: str
    split_steps: str  # of the outermost loop over K, in one split
    block_m: int
    is_packed: bool
    defers_epilogue: bool  # until all the panels of a set are done


class _Microkernel(NamedTuple):
    """The register tile: `rows` x `vectors` accumulators of `lanes` each."""

    type: str
    rows: int
    vectors: int
    lanes: int
    load_a: Body  # where A has no pointer
    a_elements: list[str]  # one for each row


class _KLoop(NamedTuple):
    """One loop over K, in C."""

    name: str
    extent: str


class _KLoops(NamedTuple):
    """The loops over K, from outermost."""

    loops: list[_KLoop]
    chunked: int  # the loop that is cut into chunks
    chunk_steps: int
    is_compensated: bool  # the chunks are added by Kahan's method


class _EpilogueCode(NamedTuple):
    """The epilogue of a vector of results, and of one of those that are left over, if any can be."""

    vector: Body
    scalar: Body | None


def _pointer(writer: MatmulWriter, is_left: bool) -> _Pointer | None:
    """The operand's pointer, if it is a plain read.

    With whole indices instead of pointers, LLVM spends vector registers on addresses and spills the accumulators.
    """
    matmul = writer.matmul
    read = matmul.left if is_left else matmul.right
    if not isinstance(read, Read) or read.mask or read.lookups or read.tensor.dtype != matmul.dtype:
        return None
    k_axes, address = (
        {symbol_of(axis) for axis in reduction_axes(matmul.reduction_shape) if axis != 0},
        address_of(read),
    )
    start = substitute(address, dict.fromkeys(k_axes, 0))
    if any(symbol.extent is not None and symbol not in k_axes for symbol in symbols_of(address - start)):
        return None
    return _Pointer(writer.kernel.buffer(read.tensor), start, address - start)


def _k_loops(writer: MatmulWriter, steps: list[Integer] | None) -> tuple[list[Symbol], dict[Symbol, Integer]]:
    """The loops over K from outermost, and K's indices in them. Neighbours that `steps` allow are merged."""
    symbols = [symbol_of(axis) for axis in reduction_axes(writer.matmul.reduction_shape) if axis != 0]
    extents: dict[Symbol, Integer] = {}
    for outer, symbol in zip([None, *symbols], symbols, strict=False):
        extent = symbol.extent or 1
        pairs = [(coefficient_of(step, outer), coefficient_of(step, symbol)) for step in steps or () if outer]
        merges = pairs and all(small is not None and large == small * extent for large, small in pairs)
        extents[symbol] = extents.pop(outer) * extent if outer and merges else extent
    loops = {symbol: index(symbol.name, extent) for symbol, extent in extents.items()}
    return [symbol_of(loop) for loop in loops.values()], {symbol: loops.get(symbol, 0) for symbol in symbols}


def _microkernel_rows(vectors: int, registers: int, rows: int) -> int:
    """As many as fit the registers beside the panel's vectors and an element of A, with M shared out evenly."""
    most = min((registers - 1) // vectors - 1, 8)
    return ceiling_divide(rows, ceiling_divide(rows, most))


def _split_k_for_cores(writer: MatmulWriter, wanted: int, groups: int, columns: int, loops: list[Symbol]) -> None:
    """Share out a long K with few results, by split-K. Each of the `groups` takes this many columns."""
    operand_bytes = writer.setting.estimate(writer.k) * columns * DTYPES[writer.matmul.dtype].itemsize
    most = min(operand_bytes // _LEAST_SPLIT_BYTES, writer.setting.estimate(loops[0].extent or 1))
    writer.set_split_k(min(wanted // groups, most))


def _packed_blocking(writer: MatmulWriter, panels: Integer, block_m: int, loops: list[Symbol]) -> tuple[Integer, int]:
    """The panels for each work-group, and about how many terms of K make a chunk."""
    estimate, width, (batches, rows, *_) = writer.setting.estimate, writer.matmul.panel_width, writer.estimated_size()
    wanted, blocks = (
        _GROUPS_FOR_EACH_CORE * writer.setting.target.compute_units,
        batches * ceiling_divide(rows, block_m),
    )
    _split_k_for_cores(writer, wanted, blocks * estimate(panels), width, loops)
    sets = min(ceiling_divide(wanted, blocks * writer.split_k), estimate(panels))
    row_bytes = width * DTYPES[writer.matmul.dtype].itemsize
    terms = (
        _MOST_CHUNK_TERMS
        if writer.setting.target.has_wide_vectors
        else min(_CHUNK_BYTES // row_bytes, _MOST_CHUNK_TERMS)
    )
    return ceiling_divide(panels, sets), terms


def _in_place_blocking(writer: MatmulWriter, panels: Integer, block_m: int, loops: list[Symbol]) -> tuple[Integer, int]:
    """The same where B is not packed. A work-group keeps the sums of all its panels, so that it reads long rows."""
    estimate, width, (batches, rows, *_) = writer.setting.estimate, writer.matmul.panel_width, writer.estimated_size()
    cores, count = writer.setting.target.compute_units, estimate(panels)
    row_bytes = width * DTYPES[writer.matmul.dtype].itemsize
    blocks, shortest = batches * ceiling_divide(rows, block_m), ceiling_divide(_LEAST_STREAM_BYTES, row_bytes)
    most_panels = max(_SUM_BYTES // (block_m * row_bytes), 1)
    sets = max(ceiling_divide(count, most_panels), min(ceiling_divide(cores, blocks), count // shortest), 1)
    if sets > cores:
        sets += -sets % cores
    set_panels = ceiling_divide(count, sets)
    _split_k_for_cores(writer, cores, blocks * sets, set_panels * width, loops)
    return set_panels, _STREAMS


def _chunks(writer: MatmulWriter, loops: list[Symbol], terms: int) -> tuple[int, int, bool]:
    """The `chunked`, `chunk_steps` and `is_compensated` of `_KLoops`, for chunks of about so many terms."""
    extents = [ceiling_divide(loops[0].extent or 1, writer.split_k), *(loop.extent or 1 for loop in loops[1:])]
    inner = [bounds(product(extents[n + 1 :]))[1] for n in range(len(loops))]
    chunked = next(n for n, size in enumerate(inner) if 2 * size <= 3 * terms)
    extent, steps = extents[chunked], max(terms // inner[chunked], 1)
    if isinstance(extent, int):  # equal chunks, rather than a short last one
        steps = ceiling_divide(extent, max(round(extent / steps), 1))
    count = bounds(product(extents[:chunked]) * ceiling_divide(extent, steps))[1]
    return chunked, steps, writer.matmul.dtype == "float32" and 4 * (count + steps * inner[chunked]) > 5 * BLOCK_TERMS


def cpu_kernels(writer: MatmulWriter) -> list[Kernel]:
    """The kernels of a matmul with its epilogue."""
    matmul, text, setting, size = writer.matmul, writer.indices.text, writer.setting, writer.estimated_size()
    panel_width, itemsize = matmul.panel_width, DTYPES[matmul.dtype].itemsize
    panels = ceiling_divide(writer.n, panel_width)
    lanes = min(panel_width, max(setting.target.vector_bytes // itemsize, 2))
    vectors = panel_width // lanes
    is_wide = setting.target.has_wide_vectors
    rows = _microkernel_rows(vectors, 32 if is_wide else 16, size.m)

    a, b = _pointer(writer, is_left=True), _pointer(writer, is_left=False)
    assert b is not None
    loops, k_binding = _k_loops(writer, [a.step, b.step] if a else None)
    tiles = ceiling_divide(size.m, rows)
    # A block's rows should stay in the cache from panel to panel. Windows overlap, and so take less room.
    fitting = _MOST_TILES if len(loops) > 1 else _CACHE_BYTES // (rows * size.k * itemsize)
    most_tiles = _WIDE_TILES if is_wide else min(max(fitting, _MOST_TILES // 2), _MOST_TILES)
    block_m = rows * ceiling_divide(tiles, ceiling_divide(tiles, most_tiles))
    blocking = _packed_blocking if matmul.is_packed else _in_place_blocking
    set_panels, terms = blocking(writer, panels, block_m, loops)
    # An epilogue that loads much waits for a set of panels, so that it too reads long rows.
    defers_epilogue = not matmul.is_packed or (writer.split_k == 1 and writer.epilogue_has_large_loads())
    if defers_epilogue:  # the sums are an array, so their number must be a constant
        count, most = setting.estimate(set_panels), max(_SUM_BYTES // (block_m * panel_width * itemsize), 1)
        set_panels = ceiling_divide(count, ceiling_divide(count, most))
    m_blocks, panel_sets = ceiling_divide(writer.m, block_m), ceiling_divide(panels, set_panels)

    batch = writer.binding(matmul.batch_axes, writer.batch)
    a_elements, load_a = [], Body()
    for i in range(rows):
        if a:
            a_elements.append(f"a_row{i}[a_offset]")
        else:
            block = Block(writer.kernel, batch | writer.binding(matmul.m_axes, index(f"row{i}", writer.m)) | k_binding)
            a_elements.append(block.evaluate(convert(matmul.left, matmul.dtype)).vector(1))
            load_a += block.take()

    def epilogue(width: int) -> Body:
        column = index("column", ceiling_divide(writer.n, width)) * width
        results = Lanes(matmul.dtype, ("result",), packed=width > 1)
        return writer.epilogue_code(index("row", writer.m), column, results, width)

    def pointer_text(pointer: _Pointer, mn_binding: dict[Symbol, Integer]) -> _PointerText:
        start, step = substitute(pointer.start, batch | mn_binding), substitute(pointer.step, k_binding)
        return _PointerText(pointer.buffer, text(start), text(step))

    if matmul.is_packed:
        first_column = bind(panel_axes((panels, panel_width))[1:], [0])
    else:
        first_column = writer.binding(matmul.n_axes, index("first_column", writer.n))
    grid = _PanelGrid(
        m_blocks=text(m_blocks),
        panel_sets=text(panel_sets),
        set_panels=text(set_panels),
        panels=text(panels),
        batches=text(writer.batches),
        m=text(writer.m),
        n=text(writer.n),
        split_steps=text(ceiling_divide(loops[0].extent or 1, writer.split_k)),
        block_m=block_m,
        is_packed=matmul.is_packed,
        defers_epilogue=defers_epilogue,
    )
    body = Template.of(
        "matmul/cpu",
        grid=grid,
        micro=_Microkernel(register_type(matmul.dtype), rows, vectors, lanes, load_a, a_elements),
        k_loops=_KLoops([_KLoop(loop.name, text(loop.extent or 1)) for loop in loops], *_chunks(writer, loops, terms)),
        a=pointer_text(a, writer.binding(matmul.m_axes, index("row", writer.m))) if a else None,
        b=pointer_text(b, first_column),
        epilogue=_EpilogueCode(epilogue(lanes), epilogue(1) if exact_quotient(writer.n, lanes) is None else None),
    )
    work_groups = m_blocks * panel_sets * writer.batches * writer.split_k
    return writer.finish(writer.kernel.finish("matmul_cpu", [writer.group], [body], work_groups, 1))
