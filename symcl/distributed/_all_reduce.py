"""`all_reduce`: the symbolic sum or mean over all ranks."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, overload

import numpy as np

from symcl.configuration import config
from symcl.distributed import _job
from symcl.graph.core import Apply, Array, Variable
from symcl.graph.dtypes import is_float, sum_dtype, widened_dtype
from symcl.graph.ops.collectives import ArraySpecs, BucketReducer, Collective
from symcl.graph.source_info import current_origin
from symcl.graph.traversal import toposort
from symcl.graph.typing import TensorLike
from symcl.tensor import as_tensor_variable, cast, constant, iscalar

SumOrMean: TypeAlias = Literal["mean", "sum"]

_calls_by_line: Counter[str] = Counter()  # the calls of all_reduce from each line of the user's program


class AllReduce(Collective):
    """The collective that sums its inputs over the ranks. `label` tells it from others with the same shapes.

    It is in the graph even with one rank, so that a pickle made there works with several.
    """

    def __init__(self, label: str) -> None:
        self.label = label

    def __str__(self) -> str:
        return "AllReduce"

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [*(x.type() for x in inputs), iscalar()])

    def without_peers(self, node: Apply) -> list[Variable] | None:
        return [*node.inputs, constant(np.int32(1))] if _job.JOB.size == 1 else None

    def start(self, node: Apply, layout: ArraySpecs) -> tuple[BucketReducer, int]:
        job, description = _job.JOB, [self.label, *(f"{dtype} of shape {shape}" for shape, dtype in layout)]

        def combine(bucket: Array, has_failed: bool) -> None:
            if job.size > 1:
                job.check_collective(description, has_failed)
                if not has_failed:
                    job.all_reduce(bucket)

        return combine, job.size

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        """Each output comes from its own input."""
        return [[i == j for j in range(len(node.outputs))] for i in range(len(node.inputs))]

    def needed_gradients(
        self, node: Apply, grad_outputs: list[Variable | None], wanted: list[bool]
    ) -> list[Variable | None]:
        """Each rank's input reaches the cost of every rank, so the gradients are summed too."""
        needed = {n: gradient for n, gradient in enumerate(grad_outputs[:-1]) if gradient is not None and wanted[n]}
        sums = _summed(list(needed.values()), f"the gradient of {self.label}")[0] if needed else []
        found = dict(zip(needed, sums, strict=True))
        return [found.get(position) for position in range(len(node.inputs))]


def _summed(variables: list[Variable], label: str) -> tuple[list[Variable], Variable]:
    """The sums, and the number of ranks. The shallowest are sent first: the last layer's gradients, say."""
    depths: dict[Variable, int] = {}
    for node in toposort(variables):
        depths.update(dict.fromkeys(node.outputs, 1 + max((depths.get(x, 0) for x in node.inputs), default=0)))
    order = sorted(range(len(variables)), key=lambda position: depths.get(variables[position], 0))
    *sums, ranks = AllReduce(label)(*(variables[position] for position in order), return_list=True)
    return [total for _, total in sorted(zip(order, sums, strict=True), key=lambda pair: pair[0])], ranks


def _result_dtype(dtype: str, op: str) -> str:
    return config.floatX if op == "mean" and not is_float(dtype) else sum_dtype(dtype)


@overload
def all_reduce(variable_or_list: Variable | Array | float, op: SumOrMean = ...) -> Variable: ...
@overload
def all_reduce(variable_or_list: Sequence[TensorLike], op: SumOrMean = ...) -> list[Variable]: ...
def all_reduce(
    variable_or_list: TensorLike | Sequence[TensorLike], op: SumOrMean = "mean"
) -> Variable | list[Variable]:
    """The mean or the sum over all ranks of a variable, element by element, or a list of those of several.

    Give it all gradients in one list, so that they travel together. Floats keep their dtype. The sum of integers has
    64 bits, and their mean is floatX. Its gradient is that of the sum of all ranks' costs.
    """
    if not isinstance(op, str) or op not in ("mean", "sum"):
        raise ValueError(f"all_reduce's op must be 'mean' or 'sum', not {op!r:.80}.")
    given: Sequence[Any] = variable_or_list if isinstance(variable_or_list, list | tuple) else [variable_or_list]
    variables = list(map(as_tensor_variable, given))
    if not variables:
        return []
    origin = current_origin()
    place = f"{os.path.basename(origin.filename)}, line {origin.line}" if origin else "an unknown line"
    _calls_by_line[place] += 1
    dtypes = [_result_dtype(x.dtype, op) for x in variables]
    widened = [cast(x, widened_dtype(dtype)) for x, dtype in zip(variables, dtypes, strict=True)]
    sums, ranks = _summed(widened, f"all_reduce(op={op!r}) number {_calls_by_line[place]} of {place}")
    totals = [total / cast(ranks, total.dtype) if op == "mean" else total for total in sums]
    results = list(map(cast, totals, dtypes))
    return results if isinstance(variable_or_list, list | tuple) else results[0]
