"""The `torch.compile` back end. Each ATen graph becomes one step on the `ocl` device's tape."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.metadata import entry_points
from typing import Any

import torch

from symcl.torch import _memory, _private
from symcl.torch._arguments import flattened, mapped
from symcl.torch._layouts import Layout
from symcl.torch._queues import NAME, Queue, lock, queue_for
from symcl.torch._recorders import TraceRecorder
from symcl.torch._tape import Buffer

aten = torch.ops.aten
# The graph was captured with another device's strides, under which a view may be possible that is not here.
_REPLACEMENTS = {aten.view.default: aten.reshape.default, aten._unsafe_view.default: aten.reshape.default}
_NEED_CAPTURED_STRIDES = aten.as_strided.default, aten.as_strided_scatter.default


def _moved(queue: Queue, x: Any) -> Any:
    return _memory.upload(queue, x) if isinstance(x, torch.Tensor) and x.device != queue.place else x


def _queue_holding(x: Any) -> Queue | None:
    return _memory.buffer_of(x).queue if isinstance(x, torch.Tensor) and _memory.is_ours(x) else None


def _ordered_like(x: Any, example: torch.Tensor) -> torch.Tensor:
    """A dense tensor with its axes in memory as the example has them."""
    order = example.dim_order()
    if x.permute(order).is_contiguous() or not Layout.of(x).is_dense:
        return x
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def _examples(nodes: Sequence[Any]) -> list[Any]:
    """The values that the nodes had when the graph was captured. A result may be a plain value, which has none."""
    return [getattr(node, "meta", {}).get("val") for node in nodes]


def _is_negated(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_neg()


def _negated_positions(nodes: Sequence[Any]) -> list[int]:
    return [n for n, x in enumerate(_examples(nodes)) if _is_negated(x)]


def _flipped(values: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    values = list(values)
    for position in positions:
        values[position] = _private.flip_negative_bit(values[position])
    return values


def _as_stored(inputs: Sequence[Any], negated: Sequence[int]) -> list[Any]:
    """Plain tensors, of the other sign where the graph expects a negated view. A gradient may come as either."""
    return [x.resolve_neg() if _is_negated(x) else x for x in _flipped(inputs, negated)]


def _views_of_inputs(results: Sequence[Any], sources: Sequence[Any]) -> dict[int, Any]:
    """By their positions, the results that share the storage of an input that is not on `ocl`."""
    storages = {x.untyped_storage() for x in _examples(sources) if torch.is_tensor(x) and not _memory.is_ours(x)}
    pairs = enumerate(zip(results, _examples(results)))
    return {n: node for n, (node, x) in pairs if torch.is_tensor(x) and x.untyped_storage() in storages}


def _evaluated(node: torch.fx.Node, values: dict[torch.fx.Node, Any]) -> Any:
    if node not in values:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), partial(_evaluated, values=values))
        values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    return values[node]


@contextmanager
def _keys_from_host(queue: Queue) -> Iterator[None]:
    """Draws for CPU tensors follow the CPU's generator, which is the one that checkpointing and `fork_rng` restore."""
    own, queue.next_key = queue.next_key, int(torch.randint(2**56, (), device="cpu"))
    try:
        yield
    finally:
        queue.next_key = own


class _OnDevice(torch.fx.Interpreter):
    """Runs a graph with all its tensors on one `ocl` device."""

    def __init__(self, module: torch.fx.GraphModule, queue: Queue) -> None:
        super().__init__(module)
        self.extra_traceback, self._queue = False, queue

    def fetch_args_kwargs_from_env(self, node: Any) -> Any:
        args, kwargs = super().fetch_args_kwargs_from_env(node)
        if node.target in _NEED_CAPTURED_STRIDES:
            args = (_ordered_like(args[0], node.args[0].meta["val"]), *args[1:])
        return args, kwargs

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        return _moved(self._queue, super().get_attr(target, args, kwargs))

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if kwargs.get("device") is not None:
            kwargs = {**kwargs, "device": self._queue.place}
        return _REPLACEMENTS.get(target, target)(*args, **kwargs)


class _GraphRecorder(TraceRecorder):
    """Takes tensors from any device."""

    is_operator = False

    def __init__(self, function: Callable[..., Any], targets: Sequence[int]) -> None:
        super().__init__("a compiled graph", function, writes=False, fresh=False)
        self._targets = targets  # the positions of the inputs that the graph writes

    def targets(self, args: Sequence[Any], tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        return [args[position] for position in self._targets]

    def adopt(self, queue: Queue, tensor: torch.Tensor, is_first: bool) -> torch.Tensor:
        return _memory.upload(queue, tensor)

    def _run_directly(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return super()._run_directly(mapped(partial(_moved, queue_for(kwargs["device"].index)), args), kwargs)


class _CompiledGraph:
    """Results return to the devices where PyTorch expects them. Those saved for the backward pass stay on ours."""

    def __init__(self, module: torch.fx.GraphModule, visible: int | None, is_backward: bool) -> None:
        results: Any = module.graph.output_node().args[0]
        self._places = [x.device if isinstance(x, torch.Tensor) else None for x in _examples(results[:visible])]
        written = {node.args[0] for node in module.graph.nodes if node.target is aten.copy_.default}
        sources = module.graph.find_nodes(op="placeholder")
        self._recorder = _GraphRecorder(self._run, [n for n, node in enumerate(sources) if node in written])
        # The recorder knows only storages and layouts, so lazily negated views pass through it as plain ones.
        self._negated_inputs, self._negated_results = _negated_positions(sources), _negated_positions(results)
        drawn = flattened(_examples([node for node in module.graph.nodes if _private.is_draw(node)]))
        self._draws_on_host = any(isinstance(x, torch.Tensor) and x.is_cpu for x in drawn)
        # The graph sees only a copy of such an input. A backward graph's saved inputs stay on our device.
        self._views = {} if is_backward else _views_of_inputs(results[:visible], sources)
        self._sources = sources
        self._module, self._is_for_training = module, visible is not None

    def _run(self, *inputs: Any, device: torch.device) -> Any:
        results = _OnDevice(self._module, queue_for(device.index)).run(*_flipped(inputs, self._negated_inputs))
        return _flipped(results, self._negated_results)

    def __call__(self, inputs: list[Any]) -> list[Any]:
        with lock:
            queue = next(filter(None, map(_queue_holding, inputs)), None) or queue_for(None)
            if self._is_for_training and queue.tape.has_backward and not _private.in_backward():
                queue.flush()  # a step begins, which the recorder cannot see: gradients are off inside this call
            with _keys_from_host(queue) if self._draws_on_host else nullcontext():
                results = list(self._recorder(_as_stored(inputs, self._negated_inputs), {"device": queue.place}))
            given = dict(zip(self._sources, inputs)) if self._views else {}
            inputs.clear()
            copies: dict[Buffer, torch.Tensor] = {}  # so that results which share memory still do
            for position, (x, place) in enumerate(zip(results, self._places)):
                if place is not None and place != x.device and position not in self._views:
                    buffer = _memory.buffer_of(x)
                    if buffer not in copies:
                        copies[buffer] = queue.fetch(buffer)
                    results[position] = _memory.showing(copies[buffer], Layout.of(x)).to(place)
            results = _flipped(results, self._negated_results)
            for position, node in self._views.items():
                results[position] = _evaluated(node, given)
            return results


def backend(graph: torch.fx.GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Any:
    """What `torch.compile(model, backend="symcl")` calls."""
    if given := {name: value for name, value in settings.items() if value}:
        raise ValueError(f"The symcl back end takes no mode or options, but got {given}. Use symcl's flags.")
    places = {x.device for x in example_inputs if isinstance(x, torch.Tensor)}
    in_place = [place.type for place in places] == [NAME]  # an input from elsewhere is only a copy
    return _private.through_autograd(_CompiledGraph, graph, example_inputs, in_place)


def register() -> None:
    """Give the back end its name in a checkout that is not installed. PyTorch refuses a name twice."""
    if not entry_points(group="torch_dynamo_backends", name="symcl"):
        _private.add_backend("symcl", backend)
