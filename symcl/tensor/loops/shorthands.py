"""Common uses of `scan`."""

from numbers import Integral
from typing import Any, overload

from symcl.graph.constants import as_size
from symcl.graph.core import Variable
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.ops.views import Iota
from symcl.tensor.conversion import checked
from symcl.tensor.loops.arguments import (
    OneOutputStep,
    OrderedUpdates,
    ScanInputs,
    SeveralOutputsStep,
    StepFunction,
    as_list,
    read_outputs_info,
    read_sequences,
    read_steps,
)
from symcl.tensor.loops.scanning import TracedLoop, scan, trace_loop, unwrapped
from symcl.tensor.typing import IntLike, TensorLike


@overload
def map(
    fn: OneOutputStep,
    sequences: ScanInputs,
    non_sequences: TensorLike | None = None,
    truncate_gradient: int = -1,
    go_backwards: bool = False,
    mode: object = None,
    name: str | None = None,
) -> tuple[Variable, OrderedUpdates]: ...
@overload
def map(
    fn: SeveralOutputsStep,
    sequences: ScanInputs,
    non_sequences: TensorLike | None = None,
    truncate_gradient: int = -1,
    go_backwards: bool = False,
    mode: object = None,
    name: str | None = None,
) -> tuple[list[Variable], OrderedUpdates]: ...
@overload
def map(
    fn: StepFunction,
    sequences: ScanInputs,
    non_sequences: TensorLike | None = None,
    truncate_gradient: int = -1,
    go_backwards: bool = False,
    mode: object = None,
    name: str | None = None,
) -> tuple[Any, OrderedUpdates]: ...
def map(
    fn: StepFunction,
    sequences: ScanInputs,
    non_sequences: TensorLike | None = None,
    truncate_gradient: int = -1,
    go_backwards: bool = False,
    mode: object = None,
    name: str | None = None,
) -> tuple[Any, OrderedUpdates]:
    """`fn` applied to each row of the sequences, and the updates. See `scan`."""
    return scan(fn, sequences, None, non_sequences, None, truncate_gradient, go_backwards, mode, name)


def _last_values(loop: TracedLoop) -> list[Variable]:
    return [rows[-1] if final is None else final for rows, final in zip(loop.histories, loop.finals, strict=True)]


@overload
def reduce(
    fn: OneOutputStep,
    sequences: ScanInputs,
    outputs_info: ScanInputs,
    non_sequences: TensorLike | None = None,
    go_backwards: bool = False,
    mode: object = None,
    name: str | None = None,
) -> tuple[Variable, OrderedUpdates]: ...
@overload
def reduce(
    fn: SeveralOutputsStep,
    sequences: ScanInputs,
    outputs_info: ScanInputs,
    non_sequences: TensorLike | None = None,
    go_backwards: bool = False,
    mode: object = None,
    name: str | None = None,
) -> tuple[list[Variable], OrderedUpdates]: ...
@overload
def reduce(
    fn: StepFunction,
    sequences: ScanInputs,
    outputs_info: ScanInputs,
    non_sequences: TensorLike | None = None,
    go_backwards: bool = False,
    mode: object = None,
    name: str | None = None,
) -> tuple[Any, OrderedUpdates]: ...
def reduce(
    fn: StepFunction,
    sequences: ScanInputs,
    outputs_info: ScanInputs,
    non_sequences: TensorLike | None = None,
    go_backwards: bool = False,
    mode: object = None,
    name: str | None = None,
) -> tuple[Any, OrderedUpdates]:
    """The outputs of the last step of `scan`, and the updates. Empty sequences give the initial values."""
    loop = trace_loop(fn, sequences, outputs_info, non_sequences, go_backwards=go_backwards)
    return unwrapped(_last_values(loop)), loop.updates


@overload
def foldl(
    fn: OneOutputStep,
    sequences: ScanInputs,
    outputs_info: ScanInputs,
    non_sequences: TensorLike | None = None,
    mode: object = None,
    name: str | None = None,
) -> tuple[Variable, OrderedUpdates]: ...
@overload
def foldl(
    fn: SeveralOutputsStep,
    sequences: ScanInputs,
    outputs_info: ScanInputs,
    non_sequences: TensorLike | None = None,
    mode: object = None,
    name: str | None = None,
) -> tuple[list[Variable], OrderedUpdates]: ...
@overload
def foldl(
    fn: StepFunction,
    sequences: ScanInputs,
    outputs_info: ScanInputs,
    non_sequences: TensorLike | None = None,
    mode: object = None,
    name: str | None = None,
) -> tuple[Any, OrderedUpdates]: ...
def foldl(
    fn: StepFunction,
    sequences: ScanInputs,
    outputs_info: ScanInputs,
    non_sequences: TensorLike | None = None,
    mode: object = None,
    name: str | None = None,
) -> tuple[Any, OrderedUpdates]:
    """`reduce` from the first row to the last."""
    return reduce(fn, sequences, outputs_info, non_sequences, False, mode, name)


@overload
def foldr(
    fn: OneOutputStep,
    sequences: ScanInputs,
    outputs_info: ScanInputs,
    non_sequences: TensorLike | None = None,
    mode: object = None,
    name: str | None = None,
) -> tuple[Variable, OrderedUpdates]: ...
@overload
def foldr(
    fn: SeveralOutputsStep,
    sequences: ScanInputs,
    outputs_info: ScanInputs,
    non_sequences: TensorLike | None = None,
    mode: object = None,
    name: str | None = None,
) -> tuple[list[Variable], OrderedUpdates]: ...
@overload
def foldr(
    fn: StepFunction,
    sequences: ScanInputs,
    outputs_info: ScanInputs,
    non_sequences: TensorLike | None = None,
    mode: object = None,
    name: str | None = None,
) -> tuple[Any, OrderedUpdates]: ...
def foldr(
    fn: StepFunction,
    sequences: ScanInputs,
    outputs_info: ScanInputs,
    non_sequences: TensorLike | None = None,
    mode: object = None,
    name: str | None = None,
) -> tuple[Any, OrderedUpdates]:
    """`reduce` from the last row to the first."""
    return reduce(fn, sequences, outputs_info, non_sequences, True, mode, name)


@overload
def scan_checkpoints(
    fn: OneOutputStep,
    sequences: ScanInputs = None,
    outputs_info: ScanInputs = None,
    non_sequences: TensorLike | None = None,
    name: str = "checkpointscan_fn",
    n_steps: IntLike | None = None,
    save_every_N: int = 10,
    padding: bool = True,
) -> tuple[Variable, OrderedUpdates]: ...
@overload
def scan_checkpoints(
    fn: SeveralOutputsStep,
    sequences: ScanInputs = None,
    outputs_info: ScanInputs = None,
    non_sequences: TensorLike | None = None,
    name: str = "checkpointscan_fn",
    n_steps: IntLike | None = None,
    save_every_N: int = 10,
    padding: bool = True,
) -> tuple[list[Variable], OrderedUpdates]: ...
@overload
def scan_checkpoints(
    fn: StepFunction,
    sequences: ScanInputs = None,
    outputs_info: ScanInputs = None,
    non_sequences: TensorLike | None = None,
    name: str = "checkpointscan_fn",
    n_steps: IntLike | None = None,
    save_every_N: int = 10,
    padding: bool = True,
) -> tuple[Any, OrderedUpdates]: ...
def scan_checkpoints(
    fn: StepFunction,
    sequences: ScanInputs = None,
    outputs_info: ScanInputs = None,
    non_sequences: TensorLike | None = None,
    name: str = "checkpointscan_fn",
    n_steps: IntLike | None = None,
    save_every_N: int = 10,
    padding: bool = True,
) -> tuple[Any, OrderedUpdates]:
    """A `scan` that keeps only the outputs of every `save_every_N`-th step and of the last.

    Its gradient runs the steps in between again, which saves memory. Taps and `until` are not supported, and
    `padding` has no effect: the number of steps need not be a multiple of `save_every_N`.
    """
    if not isinstance(save_every_N, Integral) or save_every_N < 1:
        raise ValueError(f"save_every_N must be a positive integer, but got {save_every_N!r}.")
    fed_back, arrays = read_outputs_info(outputs_info), read_sequences(sequences, go_backwards=False)
    if len(arrays) > len(as_list(sequences)) or any(entry and entry.taps != [-1] for entry in fed_back):
        raise ValueError("scan_checkpoints does not support taps. Use scan, or carry earlier values as outputs.")
    steps, size = read_steps(n_steps, arrays), as_size(int(save_every_N))
    steps = checked(steps, "n_steps cannot be negative.", steps >= 0)

    def segment(start: Variable, *arguments: Variable) -> tuple[list[Variable], OrderedUpdates]:
        given = iter(arguments)
        count = elementwise("minimum", steps - start, size)
        initial = [entry and next(given) for entry in fed_back]
        loop = trace_loop(fn, [x[start : start + count] for x in arrays], initial, list(given), count)
        if loop.may_stop_early:
            raise ValueError("scan_checkpoints does not support until. Use scan.")
        return _last_values(loop), loop.updates

    starts = Iota()((steps + size - 1) // size) * size
    return scan(segment, starts, outputs_info, non_sequences)
