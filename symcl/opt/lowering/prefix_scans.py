"""Rules for prefix sums, prefix products and linear recurrences."""

from symcl.graph.core import Apply
from symcl.graph.dtypes import is_float, widened_dtype
from symcl.graph.ops.prefix_scans import Cumulative, Recurrence
from symcl.graph.shapes.integers import Integer, Shape, ceiling_divide, product
from symcl.opt.ir.library import PrefixScan, ScanFunction
from symcl.opt.ir.tensors import Tensor
from symcl.opt.lowering.context import Lowering, converted, lowers, reshaped, stored

_RUN = 64  # elements that one work-item of a long scan takes


def _as_lines(x: Tensor, axis: int) -> Tensor:
    """The tensor in memory as (lines before, length, lines after, words). Only totals have more than one word."""
    shape = (product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :]), 1)
    return stored(converted(reshaped(x, shape), widened_dtype(x.dtype)))


def _walk(
    inputs: dict[str, Tensor], function: ScanFunction, run: Integer, result_words: int, only_totals: bool = False
) -> Tensor:
    """One work-item for each run of each line. It stores the total after each element, or only the last."""
    x = inputs["x"]
    outer, length, inner, input_words = x.shape
    runs = 1 if run == length else ceiling_divide(length, run)
    shape = (outer, runs if only_totals else length, inner, result_words)
    assert isinstance(input_words, int)
    sizes = {"length": length, "inner": inner, "run": run, "runs": runs}
    return PrefixScan(
        shape, x.dtype, inputs, sizes, outer * runs * inner, function, only_totals, input_words, result_words
    )


def _scan(lowering: Lowering, x: Tensor, function: ScanFunction, result_words: int = 1) -> Tensor:
    """Reduce, then scan: where a GPU has few long lines, each run starts from the scanned totals of those before it."""
    outer, length, inner, _ = x.shape
    is_idle = lowering.estimate(outer * inner) < lowering.heuristics.scan_lines_per_unit * lowering.target.compute_units
    if not is_idle or lowering.estimate(length) <= 4 * _RUN:
        return _walk({"x": x}, function, length, result_words)
    words = 2 if is_float(x.dtype) else 1
    carries = _scan(lowering, _walk({"x": x}, function, _RUN, words, only_totals=True), function, words)
    return _walk({"x": x, "carries": carries}, function, _RUN, result_words)


@lowers(Cumulative)
def _cumulative(lowering: Lowering, op: Cumulative, node: Apply, shape: Shape) -> Tensor:
    x = _as_lines(lowering.operands(node)[0], op.axis)
    return reshaped(_scan(lowering, x, "add" if op.kind == "sum" else "mul"), shape)


@lowers(Recurrence)
def _recurrence(lowering: Lowering, op: Recurrence, node: Apply, shape: Shape) -> Tensor:
    scale, x = (_as_lines(tensor, op.axis) for tensor in lowering.operands(node))
    return reshaped(_walk({"x": x, "scale": scale}, "recurrence", shape[op.axis], 1), shape)
