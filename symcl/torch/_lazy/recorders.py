"""The three recorders: for an operator with a lowering, for such an operator on lists, and for a captured function."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain, repeat
from typing import TypeAlias, cast

import numpy as np
import torch

from symcl.graph.core import Array
from symcl.graph.dtypes import widened_dtype
from symcl.tensor import TensorVariable
from symcl.torch._aten import private, validation
from symcl.torch._aten.arguments import NumberRef, TensorRef, flattened, in_schema_order, mapped, tensors_in
from symcl.torch._aten.dtypes import SYMCL_DTYPES, symcl_dtype
from symcl.torch._aten.layouts import Layout
from symcl.torch._aten.memory_formats import elementwise, format_function, laid_out
from symcl.torch._aten.meta import on_meta, shapes_only, structured_kernel
from symcl.torch._aten.operators import overloads
from symcl.torch._aten.precision import COMPUTED_WIDE, call_widened
from symcl.torch._aten.private import Operator
from symcl.torch._lazy import memory
from symcl.torch._lazy.device_state import DataDependent
from symcl.torch._lazy.lazy_trace import replay
from symcl.torch._lazy.lowered_calls import LoweredCall
from symcl.torch._lazy.recording import CallOperands, KeyOffset, Recorder, SpecialisedOp
from symcl.torch._lazy.templates import OpLowering, Parameters, SlotValues
from symcl.torch._lowerings.registry import OperatorLowering, ValueCheck, typed

_MOST_KINDS = 1024  # of calls, for each operator

_LeafMaker: TypeAlias = Callable[[SlotValues], TensorVariable]  # takes the operation's inputs


class LoweringRecorder(Recorder):
    """The recorder of an operator with a lowering, or of its in-place form. The meta kernel shapes the results."""

    def __init__(self, operator: Operator, lowering: OperatorLowering) -> None:
        super().__init__(str(operator), private.schema(operator).is_mutable)
        self.operator, self.lowering = operator, lowering
        self.passes_numbers, self.takes_host_indices = lowering.passes_numbers, lowering.takes_host_indices
        self._validate_numbers = validation.NUMBER_VALIDATORS.get(lowering.operator)
        self._passed: set[str] = set()  # the calls that the meta kernel has taken, without their extents

    def _look_up(self, args: Sequence[object], kwargs: dict[str, object]) -> object:
        if self._validate_numbers:
            self._validate_numbers(*args, **kwargs)
        return super()._look_up(args, kwargs)

    def _on_meta(
        self, call: CallOperands, args: Sequence[object], kwargs: dict[str, object]
    ) -> tuple[list[object], object]:
        """The arguments in the schema's order and the results, with meta tensors."""

        def stand_in(value: object) -> object:
            if isinstance(value, TensorRef):
                return torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device="meta")
            if isinstance(value, torch.Generator):
                raise NotImplementedError(f"{self.name} takes no generator on ocl. Use torch.manual_seed.")
            if isinstance(value, torch.device):
                return torch.device("meta")
            return call.numbers[value.position] if isinstance(value, NumberRef) else value

        kind = repr(mapped(partial(_without_extents, call), (*args, *kwargs.items())))
        args, kwargs = mapped(stand_in, args), {name: mapped(stand_in, value) for name, value in kwargs.items()}
        operator, examples = self.lowering.operator, in_schema_order(self.operator, args, kwargs)
        for validate in filter(None, [self.lowering.validate, *validation.VALIDATORS.get(operator, ())]):
            validate(*examples)
        with shapes_only(operator) if kind in self._passed else nullcontext():
            result = (structured_kernel(operator) or operator)(*args, **kwargs)
        if len(self._passed) < _MOST_KINDS:
            self._passed.add(kind)
        if operator is self.operator:
            return examples, result
        target = args[0]
        assert isinstance(target, torch.Tensor) and isinstance(result, torch.Tensor)
        if result.shape != target.shape or not torch.can_cast(result.dtype, target.dtype):
            raise RuntimeError(
                f"{self.name} cannot write a {result.dtype} result of shape {list(result.shape)} to a {target.dtype} "
                f"tensor of shape {list(target.shape)}. Use the form that is not in place."
            )
        return examples, result

    def _validate_target(self, target: TensorRef, others: Sequence[object]) -> None:
        if not self.lowering.fills:
            validation.check_writable(self.name, target.layout)
        if torch.Tag.pointwise in self.operator.tags or self.operator is torch.ops.aten.copy_.default:
            aliases = [x for x in others if isinstance(x, TensorRef) and x.buffer == target.buffer]
            if any(validation.overlap(x.layout, target.layout) == "partial" for x in aliases):
                raise validation.overlap_error(self.name)

    def _specialise(self, call: CallOperands, args: Sequence[object], kwargs: dict[str, object]) -> SpecialisedOp:
        (examples, meta), lowering = self._on_meta(call, args, kwargs), self.lowering
        layouts = [None if x is None else _dense(Layout.of(x)) for x in flattened(meta)]
        if not self.writes and (formats := format_function(self.operator)):
            layouts = [x and laid_out(x, model) for x, model in zip(layouts, chain(formats(*examples), repeat(None)))]
        created = [layout for layout in layouts if layout is not None]
        wholes, arguments = [buffer.layout for buffer in call.buffers], in_schema_order(self.operator, args, kwargs)
        target = arguments[0] if self.writes else None
        if target:
            self._validate_target(target, arguments[1:])

        build = LoweredCall(lowering, wholes, arguments, layouts, self.writes).build
        number_dtype = widened_dtype(SYMCL_DTYPES[created[0].dtype]) if created else ""
        if target:
            return SpecialisedOp(build, [target.buffer], draws=lowering.draws, number_dtype=number_dtype)
        views = iter(TensorRef(number, *layout) for number, layout in enumerate(created, len(wholes)))
        results = mapped(lambda x: None if x is None else next(views), meta)
        return SpecialisedOp(
            build, [], created=created, results=results, draws=lowering.draws, number_dtype=number_dtype
        )


def _without_extents(call: CallOperands, value: object) -> object:
    if isinstance(value, TensorRef):
        return value.dtype, *(min(n, 2) for n in value.shape)
    return call.numbers[value.position] if isinstance(value, NumberRef) else value


def _dense(layout: Layout) -> Layout:
    symcl_dtype(layout.dtype)
    return layout if layout.is_dense else Layout.contiguous(layout.shape, layout.dtype)


class ForeachRecorder(Recorder):
    """The recorder of a `_foreach_` operator, as one operation. `element` is the recorder for one item of each list."""

    def __init__(self, operator: Operator, element: LoweringRecorder) -> None:
        super().__init__(str(operator), element.writes)
        self._operator, self._element, self.passes_numbers = operator, element, element.passes_numbers

    def _calls(
        self, args: Sequence[object], kwargs: dict[str, object]
    ) -> Iterator[tuple[list[object], dict[str, object]]]:
        values, wanted = (
            in_schema_order(self._operator, args, kwargs),
            private.schema(self._element.operator).arguments,
        )
        lengths = {len(value) for value in values if type(value) in (list, tuple)}
        if len(lengths) > 1:
            raise RuntimeError(f"{self.name} needs lists of one length, but got {sorted(lengths)}.")
        for n in range(lengths.pop()):
            items = list(zip(wanted, [value[n] if type(value) in (list, tuple) else value for value in values]))
            yield (
                [x for name, x in items if not name.kwarg_only],
                {name.name: x for name, x in items if name.kwarg_only},
            )

    def _run_directly(self, args: Sequence[object], kwargs: dict[str, object]) -> object:
        results = [self._element(*call) for call in self._calls(args, kwargs)]
        return None if self.writes else results

    def _specialise(
        self, call: CallOperands, args: Sequence[object], kwargs: dict[str, object]
    ) -> SpecialisedOp | None:
        parts = [self._element._specialise(call, *each) for each in self._calls(args, kwargs)]
        if len({part.number_dtype for part in parts}) != 1:
            return None
        written = list(dict.fromkeys(n for part in parts for n in part.written))
        created = [layout for part in parts for layout in part.created]

        def build(parameters: Parameters) -> OpLowering:
            parameters.fixed(self)
            return partial(lower, [parameters.form(part.form) for part in parts])

        def lower(lowerings: list[OpLowering], inputs: SlotValues, checks: list[ValueCheck]) -> SlotValues:
            inputs, results = list(inputs), []
            for part, lower_part in zip(parts, lowerings):
                (value,) = lower_part(inputs, checks)
                if part.written:
                    inputs[part.written[0]] = value
                results.append(value)
            return [inputs[n] for n in written] or results

        views = [TensorRef(number, *layout) for number, layout in enumerate(created, len(call.buffers))]
        return SpecialisedOp(build, written, created=created, results=views or None, number_dtype=parts[0].number_dtype)


def _as_on_the_cpu(operator: Operator, function: Callable[..., object], *args: object, **kwargs: object) -> object:
    """A decomposition's results, with the validation, the precision and the layouts of the operator's CPU kernel."""
    examples = in_schema_order(operator, args, kwargs)
    for validate in validation.VALIDATORS.get(operator, ()):
        validate(*examples)
    formats, kernel, models = format_function(operator), structured_kernel(operator), []
    kinds = (argument.type for argument in private.schema(operator).arguments)
    if kernel and any(kind == torch.TensorType.get() and not torch.is_tensor(x) for kind, x in zip(kinds, examples)):
        formats = elementwise  # a number stands for a tensor, which Python cannot pass on
    elif kernel:
        models = flattened(kernel(*mapped(on_meta, args), **{name: on_meta(x) for name, x in kwargs.items()}))
    models = list(formats(*examples)) if formats else models
    results = call_widened(function, args, kwargs) if operator in COMPUTED_WIDE else function(*args, **kwargs)
    remaining = chain(models, repeat(None))

    def like_its_model(x: object) -> object:
        if (model := next(remaining)) is None or not isinstance(x, torch.Tensor):
            return x
        layout = laid_out(Layout.of(x), model) if formats else Layout.of(model)
        return x if layout == Layout.of(x) else memory.allocate(memory.buffer_of(x).state, layout).copy_(x)

    return mapped(like_its_model, results) if models else results


class FunctionRecorder(Recorder):
    """The recorder of a function of other operators, which it captures once for each signature.

    With `fresh`, the results share no memory with each other or with the arguments.
    """

    def __init__(self, name: str, function: Callable[..., object], writes: bool, fresh: bool) -> None:
        super().__init__(name, writes)
        self._function, self._fresh = function, fresh
        if name.startswith("aten."):
            (operator,) = overloads(name.removeprefix("aten."))
            self._function = partial(_as_on_the_cpu, operator, function)
            self._fresh = fresh and operator is not torch.ops.aten.new_empty_strided.default  # it may have gaps

    def _run_directly(self, args: Sequence[object], kwargs: dict[str, object]) -> object:
        seen = {memory.buffer_of(x) for x in tensors_in((*args, *kwargs.values())) if memory.is_ours(x)}

        def separate(x: object) -> object:
            if isinstance(x, torch.Tensor) and memory.is_ours(x):
                buffer = memory.buffer_of(x)
                x = x.clone() if buffer in seen or not Layout.of(x).covers(buffer.layout) else x
                seen.add(memory.buffer_of(x))
            return x

        results = self._function(*args, **kwargs)
        return mapped(separate, results) if self._fresh else results

    def _specialise(
        self, call: CallOperands, args: Sequence[object], kwargs: dict[str, object]
    ) -> SpecialisedOp | None:
        state, given, waiting = call.state, len(call.buffers), call.state.trace.written
        with state.capturing() as trace, torch.no_grad():
            wholes = [memory.allocate(state, buffer.layout) for buffer in call.buffers]
            buffers = list(map(memory.buffer_of, wholes))
            before = trace.numbers(buffers)

            def stand_in(value: object) -> object:
                if isinstance(value, TensorRef):
                    return memory.viewed(wholes[value.buffer], value.layout)
                return list(map(stand_in, value)) if type(value) is tuple else value

            def view(x: object) -> object:
                if not isinstance(x, torch.Tensor):
                    return x
                is_plain = type(x) in (torch.Tensor, torch.nn.Parameter)  # a `TensorRef` would lose a subclass
                if not is_plain or not memory.is_ours(x) or x.dtype != memory.buffer_of(x).layout.dtype:
                    raise DataDependent
                if memory.buffer_of(x) not in buffers:
                    buffers.append(memory.buffer_of(x))
                return TensorRef(buffers.index(memory.buffer_of(x)), *Layout.of(x))

            try:
                named = {name: stand_in(value) for name, value in kwargs.items()}
                results = mapped(view, self._run_directly(list(map(stand_in, args)), named))
            except DataDependent:
                return None
            after, draws = trace.numbers(buffers), state.next_key
        if not waiting.isdisjoint(trace.slots()):
            return None  # the function found a tensor of its own, whose value is not known yet
        written = [n for n in range(given) if buffers[n] in trace.written or after[n] != before[n]]
        wanted, nodes = [after[n] for n in written] + after[given:], trace.nodes()
        own = {number: x if isinstance(x, KeyOffset) else np.asarray(x) for number, x in trace.leaves().items()}
        wiring = trace.wiring(), tuple(before), tuple(wanted), tuple(own)

        def build(parameters: Parameters) -> OpLowering:
            parameters.fixed(wiring)
            lowerings = [parameters.form(node.op.form) for node in nodes]
            return partial(lower, lowerings, [_own_leaf(parameters, x) for x in own.values()])

        def lower(
            lowerings: list[OpLowering], makers: list[_LeafMaker], inputs: SlotValues, checks: list[ValueCheck]
        ) -> SlotValues:
            leaves = dict(zip(before, inputs)) | {number: make(inputs) for number, make in zip(own, makers)}
            return replay(nodes, lowerings, leaves, wanted, checks)

        return SpecialisedOp(
            build, written, created=[buffer.layout for buffer in buffers[given:]], results=results, draws=draws
        )


def _own_leaf(parameters: Parameters, x: Array) -> _LeafMaker:
    """What makes a value that a captured function has brought along: a random key, a number or an array."""
    dtype = parameters.fixed(x.dtype.name)
    if parameters.fixed(isinstance(x, KeyOffset)):
        offset = parameters.fixed(int(x))
        return lambda inputs: cast(TensorVariable, inputs[-1]) + offset
    if not x.ndim and dtype != "bool":
        number = parameters.number(x.item())
        return lambda inputs: typed(number, dtype)
    parameters.fixed((x.shape, x.tobytes()))
    return lambda inputs: typed(x, dtype)
