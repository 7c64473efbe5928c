"""The three ways to work out a call's step: from a rule, from a rule for each item of lists, and by tracing."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch

import symcl.tensor as T
from symcl.torch import _layouts, _memory, _private, _validation
from symcl.torch._arguments import Number, View, flattened, mapped, tensors_in
from symcl.torch._formats import elementwise, format_row, laid_out
from symcl.torch._layouts import DTYPES, Layout, Symbolic, shaped
from symcl.torch._meta import on_meta, structured_kernel
from symcl.torch._padded import PaddedBatch
from symcl.torch._precision import IN_FLOAT32, in_float32
from symcl.torch._queues import NeedsValues
from symcl.torch._recording import Key, Operands, Recipe, Recorder, in_schema_order
from symcl.torch._table import Call, Rule
from symcl.torch._table.rules import overloads
from symcl.torch._tape import Check, replay


class RuleRecorder(Recorder):
    """An operator in the table, or its in-place form. PyTorch's meta kernel checks the call and shapes the results."""

    def __init__(self, operator: _private.Operator, rule: Rule) -> None:
        super().__init__(str(operator), _private.schema(operator).is_mutable)
        self.operator, self.rule = operator, rule
        self.passes_numbers, self.takes_host_indices = rule.passes_numbers, rule.takes_host_indices
        self._check_numbers = _validation.NUMBER_CHECKS.get(rule.operator)

    def _look_up(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._check_numbers:
            self._check_numbers(*args, **kwargs)
        return super()._look_up(args, kwargs)

    def _on_meta(self, call: Operands, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], Any]:
        """The arguments in the schema's order and the results, with meta tensors."""

        def stand_in(value: Any) -> Any:
            if isinstance(value, View):
                return torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device="meta")
            if isinstance(value, torch.Generator):
                raise NotImplementedError(f"{self.name} takes no generator on ocl. Use torch.manual_seed.")
            if isinstance(value, torch.device):
                return torch.device("meta")
            return call.numbers[value.position] if isinstance(value, Number) else value

        args, kwargs = mapped(stand_in, args), {name: mapped(stand_in, value) for name, value in kwargs.items()}
        operator, examples = self.rule.operator, in_schema_order(self.operator, args, kwargs)
        for check in filter(None, [self.rule.check, *_validation.CHECKS.get(operator, ())]):
            check(*examples)
        result = (structured_kernel(operator) or operator)(*args, **kwargs)
        if operator is self.operator:
            return examples, result
        target = args[0]
        if result.shape != target.shape or not torch.can_cast(result.dtype, target.dtype):
            raise RuntimeError(
                f"{self.name} cannot write a {result.dtype} result of shape {list(result.shape)} to a {target.dtype} "
                f"tensor of shape {list(target.shape)}. Use the form that is not in place."
            )
        return examples, result

    def _check_target(self, target: View, others: Sequence[Any]) -> None:
        if not self.rule.fills:
            _validation.check_writable(self.name, target.layout)
        if torch.Tag.pointwise in self.operator.tags or self.operator is torch.ops.aten.copy_.default:
            for x in others:
                is_alias = isinstance(x, View) and x.buffer == target.buffer
                if is_alias and _validation.overlap(x.layout, target.layout) == "partial":
                    raise _validation.overlap_error(self.name)

    def _plan(self, call: Operands, args: Sequence[Any], kwargs: dict[str, Any]) -> Recipe:
        (examples, meta), rule = self._on_meta(call, args, kwargs), self.rule
        layouts = [None if x is None else _dense(Layout.of(x)) for x in flattened(meta)]
        if not self.writes and (row := format_row(self.operator)):
            layouts = [x and laid_out(x, model) for x, model in zip(layouts, chain(row(*examples), repeat(None)))]
        created = [layout for layout in layouts if layout is not None]
        wholes, arguments = [buffer.layout for buffer in call.buffers], in_schema_order(self.operator, args, kwargs)
        target = args[0] if self.writes else None
        if target:
            self._check_target(target, arguments[1:])

        def lower(inputs: list[Symbolic], checks: list[Check]) -> list[Symbolic]:
            def symbolic(value: Any) -> Any:
                if isinstance(value, View):
                    return _layouts.read(inputs[value.buffer], wholes[value.buffer], value.layout)
                return inputs[len(wholes) + value.position] if isinstance(value, Number) else value

            if any(layout.size for layout in created):
                context = Call(layouts, inputs[-1] if rule.draws else None, checks, examples)
                values = flattened(rule.lower(context, *mapped(symbolic, arguments)))
            else:
                values = [None] * len(layouts)
            results = [_conformed(x, layout) for x, layout in zip(values, layouts, strict=True) if layout is not None]
            if target is None:
                return results
            value = _conformed(results[0], target.layout)
            return [_layouts.write(inputs[target.buffer], wholes[target.buffer], target.layout, value)]

        number_dtype = {"float16": "float32"}.get(name := DTYPES[created[0].dtype], name) if created else ""
        if target:
            return Recipe(lower, [target.buffer], [], draws=rule.draws, number_dtype=number_dtype)
        views = iter(View(number, *layout) for number, layout in enumerate(created, len(wholes)))
        results = mapped(lambda x: None if x is None else next(views), meta)
        return Recipe(lower, [], created, results=results, draws=rule.draws, number_dtype=number_dtype)


def _dense(layout: Layout) -> Layout:
    _layouts.dtype_name(layout.dtype)
    return layout if layout.is_dense else Layout.contiguous(layout.shape, layout.dtype)


def _conformed(x: Symbolic | None, layout: Layout) -> Symbolic:
    if x is None or not layout.size:
        return _layouts.zeros(layout)
    return _layouts.expanded(T.cast(x, DTYPES[layout.dtype]), layout.shape)


class ForeachRecorder(Recorder):
    """An operator over lists, such as optimisers use, as one step. `element` records it for one item of each."""

    def __init__(self, operator: _private.Operator, element: RuleRecorder) -> None:
        super().__init__(str(operator), element.writes)
        self._operator, self._element, self.passes_numbers = operator, element, element.passes_numbers

    def _calls(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[tuple[list[Any], dict[str, Any]]]:
        values, wanted = (
            in_schema_order(self._operator, args, kwargs),
            _private.schema(self._element.operator).arguments,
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

    def _run_directly(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        results = [self._element(*call) for call in self._calls(args, kwargs)]
        return None if self.writes else results

    def _plan(self, call: Operands, args: Sequence[Any], kwargs: dict[str, Any]) -> Recipe | None:
        parts = [self._element._plan(call, *each) for each in self._calls(args, kwargs)]
        if len({part.number_dtype for part in parts}) != 1:
            return None
        written = list(dict.fromkeys(n for part in parts for n in part.written))
        created = [layout for part in parts for layout in part.created]

        def lower(inputs: list[Symbolic], checks: list[Check]) -> list[Symbolic]:
            inputs, results = list(inputs), []
            for part in parts:
                (value,) = part.lower(inputs, checks)
                if part.written:
                    inputs[part.written[0]] = value
                results.append(value)
            return [inputs[n] for n in written] or results

        views = [View(number, *layout) for number, layout in enumerate(created, len(call.buffers))]
        return Recipe(lower, written, created, results=views or None, number_dtype=parts[0].number_dtype)


def _as_on_the_cpu(operator: _private.Operator, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A definition's results, with the checks, the precision and the layouts of the operator's CPU kernel."""
    examples = in_schema_order(operator, args, kwargs)
    for check in _validation.CHECKS.get(operator, ()):
        check(*examples)
    row, kernel, models = format_row(operator), structured_kernel(operator), []
    kinds = (argument.type for argument in _private.schema(operator).arguments)
    if kernel and any(kind == torch.TensorType.get() and not torch.is_tensor(x) for kind, x in zip(kinds, examples)):
        row = elementwise  # a number stands for a tensor, which Python cannot pass on
    elif kernel:
        models = flattened(kernel(*mapped(on_meta, args), **{name: on_meta(x) for name, x in kwargs.items()}))
    models = list(row(*examples)) if row else models
    results = in_float32(function, args, kwargs) if operator in IN_FLOAT32 else function(*args, **kwargs)
    remaining = chain(models, repeat(None))

    def like_its_model(x: Any) -> Any:
        if (model := next(remaining)) is None or x is None:
            return x
        layout = laid_out(Layout.of(x), model) if row else Layout.of(model)
        return x if layout == Layout.of(x) else _memory.allocate(_memory.buffer_of(x).queue, layout).copy_(x)

    return mapped(like_its_model, results) if models else results


class TraceRecorder(Recorder):
    """A function of other operators. With `fresh`, its results share no memory with each other or its arguments."""

    def __init__(self, name: str, function: Callable[..., Any], writes: bool, fresh: bool) -> None:
        super().__init__(name, writes)
        self._function, self._fresh = function, fresh
        if name.startswith("aten."):
            (operator,) = overloads(name.removeprefix("aten."))
            self._function = partial(_as_on_the_cpu, operator, function)
            self._fresh = fresh and operator is not torch.ops.aten.new_empty_strided.default  # it may have gaps

    def _run_directly(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        seen = {_memory.buffer_of(x) for x in tensors_in((*args, *kwargs.values())) if _memory.is_ours(x)}

        def separate(x: Any) -> Any:
            if isinstance(x, torch.Tensor) and _memory.is_ours(x):
                buffer = _memory.buffer_of(x)
                x = x.clone() if buffer in seen or not Layout.of(x).covers(buffer.layout) else x
                seen.add(_memory.buffer_of(x))
            return x

        results = self._function(*args, **kwargs)
        return mapped(separate, results) if self._fresh else results

    def _plan(self, call: Operands, args: Sequence[Any], kwargs: dict[str, Any]) -> Recipe | None:
        queue, given, waiting = call.queue, len(call.buffers), call.queue.tape.written
        with queue.tracing() as tape, torch.no_grad():
            wholes = [_memory.allocate(queue, buffer.layout) for buffer in call.buffers]
            buffers = list(map(_memory.buffer_of, wholes))
            before = tape.numbers(buffers)

            def stand_in(value: Any) -> Any:
                if isinstance(value, View):
                    return _memory.viewed(wholes[value.buffer], value.layout)
                return list(map(stand_in, value)) if type(value) is tuple else value

            def view(x: Any) -> Any:
                if not isinstance(x, torch.Tensor):
                    return x
                if type(x) is PaddedBatch or not _memory.is_ours(x) or x.dtype != _memory.buffer_of(x).layout.dtype:
                    raise NeedsValues
                if _memory.buffer_of(x) not in buffers:
                    buffers.append(_memory.buffer_of(x))
                return View(buffers.index(_memory.buffer_of(x)), *Layout.of(x))

            try:
                named = {name: stand_in(value) for name, value in kwargs.items()}
                results = mapped(view, self._run_directly(list(map(stand_in, args)), named))
            except NeedsValues:
                return None
            after, draws = tape.numbers(buffers), queue.next_key
        if not waiting.isdisjoint(tape.cells()):
            return None  # the function found a tensor of its own, whose value is not known yet
        written = [n for n in range(given) if buffers[n] in tape.written or after[n] != before[n]]
        wanted, entries = [after[n] for n in written] + after[given:], tape.entries()
        own = {number: x if isinstance(x, Key) else np.asarray(x) for number, x in tape.leaves().items()}

        def lower(inputs: list[Symbolic], checks: list[Check]) -> list[Symbolic]:
            leaves = dict(zip(before, inputs))
            for number, x in own.items():
                leaves[number] = inputs[-1] + int(x) if isinstance(x, Key) else shaped(T.constant(x), x.shape)
            return replay(entries, leaves, wanted, checks)

        return Recipe(lower, written, [buffer.layout for buffer in buffers[given:]], results=results, draws=draws)
