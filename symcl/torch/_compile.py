"""The `torch.compile` back end. Each ATen graph becomes one operation on the `ocl` device's lazy trace."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.metadata import entry_points
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import Argument, Target

from symcl.torch._aten import private
from symcl.torch._aten.arguments import flattened, mapped, tensors_in
from symcl.torch._aten.layouts import Layout
from symcl.torch._lazy import memory
from symcl.torch._lazy.device_state import NAME, DeviceState, lock, state_for
from symcl.torch._lazy.lazy_trace import LazyBuffer
from symcl.torch._lazy.recorders import FunctionRecorder
from symcl.torch._lazy.signatures import state_of

aten = torch.ops.aten
# The graph was captured with another device's strides, under which a view may be possible that is not here.
_REPLACEMENTS: dict[Target, Callable[..., object]] = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
}
_NEED_CAPTURED_STRIDES = aten.as_strided.default, aten.as_strided_scatter.default


def _moved(state: DeviceState, x: object) -> object:
    return memory.upload(state, x) if isinstance(x, torch.Tensor) and x.device != state.torch_device else x


def _state_holding(x: object) -> DeviceState | None:
    return memory.buffer_of(x).state if isinstance(x, torch.Tensor) and memory.is_ours(x) else None


def _ordered_like(x: torch.Tensor, example: torch.Tensor) -> torch.Tensor:
    """A dense tensor with its axes in memory as the example has them."""
    order = example.dim_order()
    if x.permute(order).is_contiguous() or not Layout.of(x).is_dense:
        return x
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def _examples(nodes: Sequence[object]) -> list[Any]:
    """The values that the nodes had when the graph was captured. A result may be a plain value, which has none."""
    return [getattr(node, "meta", {}).get("val") for node in nodes]


def _is_negated(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.is_neg()


def _negated_positions(nodes: Sequence[object]) -> list[int]:
    return [n for n, x in enumerate(_examples(nodes)) if _is_negated(x)]


def _flipped(values: Sequence[object], positions: Sequence[int]) -> list[Any]:
    values = list(values)
    for position in positions:
        values[position] = private.flip_negative_bit(values[position])
    return values


def _as_stored(inputs: Sequence[object], negated: Sequence[int]) -> list[Any]:
    """Plain tensors, of the other sign where the graph expects a negated view. A gradient may come as either."""
    return [x.resolve_neg() if _is_negated(x) else x for x in _flipped(inputs, negated)]


def _views_of_inputs(results: Sequence[Node], sources: Sequence[Node]) -> dict[int, Node]:
    """By their positions, the results that share the storage of an input that is not on `ocl`."""
    storages = {x.untyped_storage() for x in _examples(sources) if torch.is_tensor(x) and not memory.is_ours(x)}
    pairs = enumerate(zip(results, _examples(results)))
    return {n: node for n, (node, x) in pairs if torch.is_tensor(x) and x.untyped_storage() in storages}


def _evaluated(node: Node, values: dict[Node, Any]) -> Any:
    if node not in values:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), partial(_evaluated, values=values))
        assert callable(node.target)
        values[node] = node.target(*args, **kwargs)
    return values[node]


@contextmanager
def _keys_from_host(state: DeviceState) -> Iterator[None]:
    """Draws for CPU tensors follow the CPU's generator, which is the one that checkpointing and `fork_rng` restore."""
    own, state.next_key = state.next_key, int(torch.randint(2**56, (), device="cpu"))
    try:
        yield
    finally:
        state.next_key = own


class _OnDevice(torch.fx.Interpreter):
    """An interpreter that runs a graph with all its tensors on one `ocl` device."""

    def __init__(self, module: torch.fx.GraphModule, state: DeviceState) -> None:
        super().__init__(module)
        self.extra_traceback, self._state = False, state

    def fetch_args_kwargs_from_env(self, node: Node) -> tuple[tuple[object, ...], dict[str, object]]:
        args, kwargs = super().fetch_args_kwargs_from_env(node)
        if node.target in _NEED_CAPTURED_STRIDES:
            args = (_ordered_like(args[0], _examples(node.args)[0]), *args[1:])
        return args, kwargs

    def get_attr(self, target: Target, args: tuple[Argument, ...], kwargs: dict[str, object]) -> object:
        return _moved(self._state, super().get_attr(target, args, kwargs))

    def call_function(self, target: Target, args: tuple[Argument, ...], kwargs: dict[str, object]) -> object:
        assert callable(target)
        if kwargs.get("device") is not None:
            kwargs = {**kwargs, "device": self._state.torch_device}
        return _REPLACEMENTS.get(target, target)(*args, **kwargs)


class _GraphRecorder(FunctionRecorder):
    """The recorder of a compiled graph, which takes tensors from any device."""

    is_operator = False

    def __init__(self, function: Callable[..., object], targets: Sequence[int]) -> None:
        super().__init__("a compiled graph", function, writes=False, fresh=False)
        self._targets = targets  # the positions of the inputs that the graph writes

    def targets(self, args: Sequence[object], tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        return list(tensors_in(args[position] for position in self._targets))

    def adopt(self, state: DeviceState, tensor: torch.Tensor, is_first: bool) -> torch.Tensor:
        return memory.upload(state, tensor)

    def _run_directly(self, args: Sequence[object], kwargs: dict[str, object]) -> object:
        return super()._run_directly(mapped(partial(_moved, state_of((), kwargs)), args), kwargs)


class _CompiledGraph:
    """An ATen graph as a boxed function.

    Results return to the devices where PyTorch expects them. Those saved for the backward pass stay on ours.
    """

    def __init__(self, module: torch.fx.GraphModule, visible: int | None, is_backward: bool) -> None:
        results = flattened(module.graph.output_node().args[0])
        self._devices = [x.device if isinstance(x, torch.Tensor) else None for x in _examples(results[:visible])]
        written = {node.args[0] for node in module.graph.nodes if node.target is aten.copy_.default}
        sources = module.graph.find_nodes(op="placeholder")
        self._recorder = _GraphRecorder(self._run, [n for n, node in enumerate(sources) if node in written])
        # The recorder knows only storages and layouts, so lazily negated views pass through it as plain ones.
        self._negated_inputs, self._negated_results = _negated_positions(sources), _negated_positions(results)
        drawn = flattened(_examples([node for node in module.graph.nodes if private.is_draw(node)]))
        self._draws_on_host = any(isinstance(x, torch.Tensor) and x.is_cpu for x in drawn)
        # The graph sees only a copy of such an input. A backward graph's saved inputs stay on our device.
        self._views = {} if is_backward else _views_of_inputs(results[:visible], sources)
        self._sources = sources
        self._module, self._is_for_training = module, visible is not None

    def _run(self, *inputs: object, device: torch.device) -> list[object]:
        results = _OnDevice(self._module, state_for(device.index)).run(*_flipped(inputs, self._negated_inputs))
        return _flipped(results, self._negated_results)

    def __call__(self, inputs: list[object]) -> list[object]:
        with lock:
            state = next(filter(None, map(_state_holding, inputs)), None) or state_for(None)
            if self._is_for_training and state.trace.has_backward and not private.in_backward():
                state.flush()  # a training step begins, which the recorder cannot see, as gradients are off here
            with _keys_from_host(state) if self._draws_on_host else nullcontext():
                results = flattened(
                    self._recorder(_as_stored(inputs, self._negated_inputs), {"device": state.torch_device})
                )
            given = dict(zip(self._sources, inputs)) if self._views else {}
            inputs.clear()
            copies: dict[LazyBuffer, torch.Tensor] = {}  # so that results which share memory still do
            for position, (x, place) in enumerate(zip(results, self._devices)):
                if place is not None and place != x.device and position not in self._views:
                    buffer = memory.buffer_of(x)
                    if buffer not in copies:
                        copies[buffer] = state.fetch(buffer)
                    results[position] = memory.showing(copies[buffer], Layout.of(x)).to(place)
            results = _flipped(results, self._negated_results)
            for position, node in self._views.items():
                results[position] = _evaluated(node, given)
            return results


def backend(graph: torch.fx.GraphModule, example_inputs: Sequence[object], **settings: object) -> Callable[..., object]:
    """What `torch.compile(model, backend="symcl")` calls."""
    if given := {name: value for name, value in settings.items() if value}:
        raise ValueError(f"The symcl back end takes no mode or options, but got {given}. Use symcl's flags.")
    places = {x.device for x in example_inputs if isinstance(x, torch.Tensor)}
    in_place = [place.type for place in places] == [NAME]  # an input from elsewhere is only a copy
    return private.through_autograd(_CompiledGraph, graph, example_inputs, in_place)


def register() -> None:
    """Give the back end its name in a checkout that is not installed. PyTorch refuses a name twice."""
    if not entry_points(group="torch_dynamo_backends", name="symcl"):
        private.add_backend("symcl", backend)
