"""The private PyTorch interfaces that symcl uses. Importing this module checks that they all exist."""

import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from operator import getitem
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.fx import GraphModule
from torch.utils.checkpoint import CheckpointPolicy

VERSIONS = "2.11 to 2.16"
BoxedFunction = Callable[[list[object]], list[object]]  # a compiled graph, which may empty its list of inputs
_Function = TypeVar("_Function", bound=Callable[..., object])


def _find(module: str, path: str) -> Any:
    try:
        return reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"symcl.torch needs {module}.{path}, which PyTorch {torch.__version__} lacks. "
            f"It is written for PyTorch {VERSIONS}; install one of those."
        ) from error


_set_up = _find("torch.utils.backend_registration", "_setup_privateuseone_for_python_backend")
_backend_name = _find("torch", "_C._get_privateuse1_backend_name")
_make_wrapper = _find("torch", "Tensor._make_wrapper_subclass")
_without_subclasses = _find("torch", "_C._DisableTorchDispatch")
_has_kernel = _find("torch", "_C._dispatch_has_kernel_for_dispatch_key")
_operator_names = _find("torch", "_C._dispatch_get_all_op_names")
_graph_task = _find("torch", "_C._current_graph_task_id")
_frames = _find("torch", "_C._dynamo.eval_frame")
_set_strategy = _find("torch", "_C._dynamo.eval_frame.set_code_exec_strategy")
_TensorGuards = _find("torch", "_C._dynamo.guards.TensorGuards")
_decompositions = _find("torch._decomp", "decomposition_table")
_CPU = _find("torch", "_C.DispatchKey.CPU")
_as_strided = _find("torch", "ops.aten.as_strided.default._op_dk")
# The kernel for meta tensors, which gives a storage a larger size without memory.
set_growing_storage = partial(
    _find("torch", "ops.aten.set_.source_Storage_storage_offset._op_dk"), _find("torch", "_C.DispatchKey.Meta")
)
tensor_storage_address: Callable[[torch.Tensor], int] = _find("torch", "_C._storage_address")
storage_address: Callable[[torch.UntypedStorage], int] = _find("torch", "UntypedStorage._cdata").__get__
storage_use_count: Callable[[int], int] = _find("torch", "_C._storage_Use_Count")  # of the storage at an address
write_storage = _find("torch", "UntypedStorage._write_file")
read_storage = _find("torch", "UntypedStorage._set_from_file")
flip_negative_bit = _find("torch", "_neg_view")  # a view whose values are read with the other sign
DEVICE_TYPE = _find("torch", "_C._autograd.DeviceType.PrivateUse1")
_STRUCTURED = _find("torch", "_C.DispatchKey.CompositeExplicitAutogradNonFunctional")
suggested_format = _find("torch._prims_common", "suggest_memory_format")
_find("torch.autograd", "_engine_run_backward")
_find("torch.autograd.graph", "Node._input_metadata")

if TYPE_CHECKING:
    from torch._ops import OpOverload as Operator
else:
    Operator = _find("torch._ops", "OpOverload")  # one overload, such as torch.ops.aten.add.Tensor


class _Shell(torch.Tensor):
    """The one kind of tensor that Python can make on any device with any strides, and with no memory behind it."""

    __torch_function__ = _find("torch", "_C._disabled_torch_function_impl")

    @classmethod
    def __torch_dispatch__(cls, *args: object, **kwargs: object) -> None:  # type: ignore[override]
        raise AssertionError("A shell only lends its storage to a plain tensor.")


class WithoutOutKernels(_find("torch.utils._python_dispatch", "TorchDispatchMode")):  # type: ignore[misc]
    """A mode in which an operator's `out=` form does nothing."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # our kernels are hidden from it already, and this would import it

    def __torch_dispatch__(
        self, operator: Operator, types: object, args: Sequence[object] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        return kwargs["out"] if kwargs and "out" in kwargs else operator(*args, **(kwargs or {}))


class _Guard(_find("torch", "_C._acc.DeviceGuard")):  # type: ignore[misc]
    """The device guard. PyTorch asks for its type several times per operation, so the answer runs no Python code."""

    type_ = staticmethod(itertools.repeat(DEVICE_TYPE).__next__)


guard = _Guard()


def add_device(name: str, module: ModuleType) -> None:
    """Claim PyTorch's one spare device type, PrivateUse1."""
    if (taken := _backend_name()) != "privateuseone":
        raise ImportError(f"PyTorch has room for one added device type, and {taken!r} has it. Import only one of them.")
    _set_up(name, module, device_guard=guard)


def implement_accelerator(module: ModuleType, is_in_use: Callable[[], bool]) -> None:
    """Supply the parts of `torch.accelerator` that need an allocator or streams, which only C++ can register.

    They address only the current accelerator, which is now our device. PyTorch's own would fail or crash for it.
    """
    replacements = {
        "isAllocatorInitialized": is_in_use,
        "getDeviceIndex": lambda: module.current_device() if is_in_use() else 0,  # work on the CPU asks too
        "synchronizeDevice": lambda index: module.synchronize(),
        "emptyCache": module.empty_cache,
        "getDeviceStats": module.memory_stats,
        "getMemoryInfo": module.mem_get_info,
        "resetPeakStats": lambda index: module.reset_peak_memory_stats(index) if is_in_use() else None,
    }
    idle = dict.fromkeys(("emptyHostCache", "resetAccumulatedStats"), lambda *_: None)
    for function, replacement in (replacements | idle).items():
        setattr(torch._C, f"_accelerator_{function}", replacement)


def is_data_loader(frame: FrameType | None) -> bool:
    """Whether a frame is that of a `DataLoader` asking, through `torch.accelerator`, if it can pin its batches."""
    for module in ("torch.accelerator", "torch.utils.data.dataloader"):
        if frame is None or frame.f_globals.get("__name__") != module:
            return False
        frame = frame.f_back
    return True


def hollow_tensor(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """A plain tensor on a new storage, which has a size but no memory."""
    with _without_subclasses():
        return _make_wrapper(_Shell, shape, strides, dtype=dtype, device=device).data


def tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A guard on as many tensors: whether each has the class, device, dtype, shape and strides of its model."""
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def strided_alias(tensor: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
    """Another tensor on the same storage, unknown to autograd."""
    return _as_strided(_CPU, tensor, shape, strides, offset)


def cpu_kernel(operator: Operator) -> Callable[..., Any]:
    """The operator's CPU kernel, which suits any device if it only changes sizes and strides."""
    call = operator._op_dk
    return lambda *args, **kwargs: call(_CPU, *args, **kwargs)


def composite_kernel(operator: Operator) -> Callable[..., Any]:
    """PyTorch's definition in C++ of an operator in terms of others, such as its own `out=` form."""
    return partial(operator._op_dk, _STRUCTURED)


def is_structured(operator: Operator) -> bool:
    """Whether the CPU's kernel shares its checks and its results' layouts with a composite one."""
    return all(_has_kernel(operator.name(), key) for key in (_STRUCTURED.name, "CPU"))


def schema(operator: Operator) -> torch.FunctionSchema:
    """The operator's arguments and results."""
    return operator._schema


def is_composite(name: str, kind: str) -> bool:
    """Whether PyTorch writes the operator in terms of others: "Implicit" above autograd, or "Explicit" below it."""
    return bool(_has_kernel(name, f"Composite{kind}Autograd"))


def decompositions() -> Iterator[tuple[Operator, Callable[..., object]]]:
    """PyTorch's Python decompositions of the ATen operators that the dispatcher knows."""
    known = set(_operator_names())
    for operator, function in _decompositions.items():
        if isinstance(operator, Operator) and operator.namespace == "aten" and operator.name() in known:
            yield operator, function


def in_backward() -> bool:
    """Whether autograd is running a backward pass on this thread."""
    return bool(_graph_task() != -1)


def wrap_backward(wrap: Callable[[Callable[..., object]], Callable[..., object]]) -> None:
    """Replace the function through which `backward` and `grad` start autograd's engine."""
    vars(torch.autograd)["_engine_run_backward"] = wrap(_find("torch.autograd", "_engine_run_backward"))


def gradient_devices(node: torch.autograd.graph.Node) -> list[torch.device]:
    """The devices of the gradients that a node of autograd's graph takes."""
    return [metadata.device for metadata in node._input_metadata]


def hidden_from_dynamo(function: _Function, with_callees: bool = True) -> _Function:
    """Keep torch.compile from tracing a function, and by default all that it calls, when uncompiled code reaches it."""
    actions = _frames._FrameAction
    strategy = _frames._FrameExecStrategy(actions.SKIP, actions.SKIP if with_callees else actions.DEFAULT)
    _set_strategy(function.__code__, strategy)
    return function


def add_backend(name: str, backend: Callable[..., object]) -> None:
    """Let `torch.compile` find a back end by name."""
    _find("torch._dynamo", "register_backend")(backend, name=name)


def is_draw(node: torch.fx.Node) -> bool:
    """Whether a node of an ATen graph may take random numbers."""
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def through_autograd(
    compiler: Callable[[GraphModule, int | None, bool], BoxedFunction],
    graph: GraphModule,
    inputs: Sequence[object],
    in_place: bool,
) -> Callable[..., object]:
    """Split a captured graph into ATen graphs, and give each to `compiler`.

    That also gets the number of results that are not saved, and whether the graph is a backward one.
    With `in_place` the graphs write to their inputs. Otherwise PyTorch copies each new value afterwards.
    """
    aot_autograd = _find("torch._dynamo.backends.common", "aot_autograd")
    default_partition = _find("torch._functorch.partitioners", "default_partition")
    context = _find("torch._guards", "TracingContext")

    def boxed(module: GraphModule, visible: int | None, is_backward: bool = False) -> BoxedFunction:
        run = compiler(module, visible, is_backward)

        def call(arguments: list[object]) -> list[object]:
            return run(arguments)

        call._boxed_call = True  # type: ignore[attr-defined]
        return hidden_from_dynamo(call)

    def forward(module: GraphModule, _: object) -> BoxedFunction:
        return boxed(module, context.get().fw_metadata.num_forward)

    def backward(module: GraphModule, _: object) -> BoxedFunction:
        return boxed(module, None, is_backward=True)

    def whole(module: GraphModule, _: object) -> BoxedFunction:
        return boxed(module, None)

    def partition(joint: GraphModule, *args: object, **kwargs: object) -> tuple[GraphModule, GraphModule]:
        # To draw again under checkpointing, PyTorch would restore a generator of its own, and not the device's.
        for node in filter(is_draw, joint.graph.nodes):
            for result in (node, *(user for user in node.users if user.target is getitem)):
                if "recompute" in result.meta:
                    result.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        return default_partition(joint, *args, **kwargs)

    compilers = {"fw_compiler": forward, "bw_compiler": backward, "inference_compiler": whole}
    return aot_autograd(**compilers, partition_fn=partition, keep_inference_input_mutations=in_place)(graph, inputs)
