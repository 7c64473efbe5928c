"""`function`, and the callable that it returns."""

import copy
import os
import threading
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from itertools import repeat
from operator import itemgetter, setitem
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias, TypedDict, TypeVar, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike

from symcl.compile.aliases import original
from symcl.compile.definition import FunctionDefinition, Outputs, define
from symcl.compile.io import In, Out, Result
from symcl.compile.maker import FunctionMaker
from symcl.compile.mode import Mode
from symcl.compile.mode_names import get_mode
from symcl.compile.substitution import Pairs, substitute
from symcl.configuration import CompileFlags, compile_flags, config, suggestion
from symcl.graph.core import Array, SharedVariable, Variable
from symcl.graph.dtypes import DTYPES
from symcl.graph.interpreter.test_values import without_test_values
from symcl.linker.array import DeviceArray
from symcl.linker.base_device import Device
from symcl.linker.devices import get_device
from symcl.opt.passes import excluded_passes
from symcl.tensor.values import filter_value

if TYPE_CHECKING:
    from symcl.inspection.explanation import Explanation
    from symcl.inspection.profile import Profile
    from symcl.linker.execution.program import CompiledProgram
    from symcl.linker.launch.transaction import Publisher

Inputs: TypeAlias = Sequence[Variable | In]
Key = TypeVar("Key")
Shared = TypeVar("Shared", bound=SharedVariable)

_MISSING = object()
_NO_LOCK = nullcontext()
_storage = itemgetter("storage")

# Calls that update take turns on a device, so that none overwrites another's update with one from stale values.
_update_locks: defaultdict[Device, threading.RLock] = defaultdict(threading.RLock)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_update_locks.clear)


class _FunctionOptions(TypedDict, total=False):
    """The keywords of `function`, for the overloads that tell the type of its results from that of `outputs`."""

    mode: Mode | str | None
    updates: Pairs | None
    givens: Pairs | None
    no_default_updates: bool | Collection[Variable]
    accept_inplace: bool
    name: str | None
    rebuild_strict: bool
    allow_input_downcast: bool | None
    profile: bool | None
    on_unused_input: Literal["raise", "warn", "ignore"] | None
    device: Device | str | None


@overload
def function(inputs: Inputs, outputs: Variable, **options: Unpack[_FunctionOptions]) -> "Function[Array]": ...
@overload
def function(inputs: Inputs, outputs: Out[Result], **options: Unpack[_FunctionOptions]) -> "Function[Result]": ...
@overload
def function(
    inputs: Inputs, outputs: Sequence[Variable] | None = ..., **options: Unpack[_FunctionOptions]
) -> "Function[list[Array]]": ...
@overload
def function(
    inputs: Inputs, outputs: Sequence[Out[Result]], **options: Unpack[_FunctionOptions]
) -> "Function[list[Result]]": ...
@overload
def function(
    inputs: Inputs, outputs: Mapping[Key, Variable], **options: Unpack[_FunctionOptions]
) -> "Function[dict[Key, Array]]": ...
@overload
def function(
    inputs: Inputs,
    outputs: Outputs = ...,
    mode: Mode | str | None = ...,
    updates: Pairs | None = ...,
    givens: Pairs | None = ...,
    no_default_updates: bool | Collection[Variable] = ...,
    accept_inplace: bool = ...,
    name: str | None = ...,
    rebuild_strict: bool = ...,
    allow_input_downcast: bool | None = ...,
    profile: bool | None = ...,
    on_unused_input: Literal["raise", "warn", "ignore"] | None = ...,
    *,
    device: Device | str | None = ...,
) -> "Function[Any]": ...
def function(
    inputs: Inputs,
    outputs: Outputs = None,
    mode: Mode | str | None = None,
    updates: Pairs | None = None,
    givens: Pairs | None = None,
    no_default_updates: bool | Collection[Variable] = False,
    accept_inplace: bool = False,
    name: str | None = None,
    rebuild_strict: bool = True,
    allow_input_downcast: bool | None = None,
    profile: bool | None = None,
    on_unused_input: Literal["raise", "warn", "ignore"] | None = None,
    *,
    device: Device | str | None = None,
) -> "Function[Any]":
    """Compile a graph into a callable that takes arrays and returns NumPy arrays.

    inputs: a list of variables or `In`s. Any variable but a constant or a shared one will do, even an intermediate.
    outputs: a variable or an `Out`, or a list or dict of them; the results come in the same form.
    mode: a `Mode`, "FAST_RUN", "FAST_COMPILE", "DebugMode" or "NanGuardMode".
    updates: pairs of a shared variable and its next value. All are computed from the values before the call.
    givens: pairs of a variable and what replaces it. With `rebuild_strict=False`, that may have another type.
    no_default_updates: True, or a list of shared variables whose `default_update` is not applied.
    allow_input_downcast: whether arguments may lose precision to fit their inputs.
    profile: whether the function's `profile` records the time of each kernel. None stands for `config.profile`.
    on_unused_input: "raise", "warn" or "ignore".
    device: where it runs. By default that is the device that its shared variables name, or else `config.device`.

    `accept_inplace` has no effect.
    """
    with without_test_values():
        definition = define(
            inputs, outputs, updates, givens, no_default_updates, rebuild_strict, allow_input_downcast, on_unused_input
        )
    flags = compile_flags()
    mode = get_mode(mode).excluding(*excluded_passes(flags.optimizer_excluding))
    return Function(definition, mode, flags, name, device, profile)


def _chosen_device(definition: FunctionDefinition, mode: Mode, device: Device | str | None) -> Device:
    if device is not None or mode.linker == "py":
        return get_device("numpy" if device is None else device)
    named = {get_device(x.device): x for x in definition.state if x.device is not None}
    if len(named) > 1:
        places = " and ".join(f"{x} on {place}" for place, x in named.items())
        raise ValueError(f"The shared variables name different devices: {places}. Choose one with device=.")
    return get_device(next(iter(named), None))


class Function(Generic[Result]):
    """A compiled graph, made by `function`. A call applies all its updates or none, and threads may share one."""

    trust_input = False  # Theano's switch for skipping the checks of arguments; here they always run
    profile: "Profile | None" = None

    def __init__(
        self,
        definition: FunctionDefinition,
        mode: Mode,
        flags: CompileFlags,
        name: str | None,
        device: Device | str | None,
        profile: bool | None = None,
    ) -> None:
        self.name = name
        self._definition, self._mode, self._flags = definition, mode, flags
        self._device = _chosen_device(definition, mode, device)
        with without_test_values():
            self._runner = mode._link(definition.graph_inputs, definition.graph_outputs, self._device, flags)

        # The rest is precomputed to keep calls cheap.
        specs = definition.inputs
        self._passed = [position for position, spec in enumerate(specs) if not spec.implicit]
        self._arity = len(specs) if len(self._passed) == len(specs) else -1
        # An array of this dtype and rank, whose extent is 1 along these axes, needs no further check.
        self._fast_checks = [
            (position, DTYPES[x.dtype].numpy, x.ndim, [axis for axis, one in enumerate(x.broadcastable) if one])
            for position, x in enumerate(spec.variable for spec in specs)
        ]
        self._labels = [f"Input {position} ({spec.variable}) of {self._title}" for position, spec in enumerate(specs)]
        self._read = [vars(x) for x in definition.shared]
        self._written = [vars(x) for x in definition.updates]
        self._on_device = [output.on_device for output in definition.outputs]
        self._overwriting: CompiledProgram | None = None  # the runner, if it may overwrite some inputs
        if self._written:
            places = {x: n for n, x in enumerate(definition.graph_inputs)}
            updated = enumerate(definition.updates, len(definition.outputs))
            self._donate({n: places[x] for n, x in updated if x in places})
        if flags.profile if profile is None else profile:
            from symcl.inspection.profiling import profiled  # which brings in the code generator

            self.profile, vars(self)["_run"] = profiled(f"{self._title} on {self._device}", self._runner, self._run)

    def _donate(self, pairs: Mapping[int, int]) -> None:
        """Offer some outputs the buffers of inputs, by their positions in the graph."""
        if self._device.calls is not None and pairs:
            from symcl.linker.execution.program import CompiledProgram  # loaded already, on such a device

            if isinstance(self._runner, CompiledProgram):
                self._runner.graph.donate(pairs)
                self._overwriting = self._runner

    @property
    def device(self) -> Device:
        """Where the function runs."""
        return self._device

    @overload
    def __call__(
        self, *args: ArrayLike | None, output_subset: Sequence[Hashable], **kwargs: ArrayLike | None
    ) -> Any: ...
    @overload
    def __call__(self, *args: ArrayLike | None, **kwargs: ArrayLike | None) -> Result: ...
    def __call__(self, *args: object, **kwargs: object) -> Any:
        """Compute the results and apply the updates. `output_subset` picks results by position or key."""
        if config.compute_test_value != "off":
            with without_test_values():  # a first call builds graphs of its own
                return self._call(args, kwargs)
        return self._call(args, kwargs)

    def _call(self, args: tuple[object, ...], kwargs: dict[str, Any]) -> Any:
        subset = kwargs.pop("output_subset", None) if kwargs else None
        picked = None if subset is None else [self._output_position(key) for key in subset]
        if self._written:
            with _update_locks[self._device]:
                results = self._run(args, kwargs)
        else:
            results = self._run(args, kwargs)
        structure = self._definition.structure
        if picked is not None:
            results = [results[position] for position in picked]
        if structure == "single":
            return results[0] if picked is None else results
        if structure == "list":
            return results
        return dict(zip(structure if subset is None else subset, results, strict=True))

    def _run(
        self, args: Sequence[object], kwargs: dict[str, object], publish: "Publisher | None" = None
    ) -> list[Array | DeviceArray]:
        """One call. With `publish`, the caller owns the arguments that it has donated, and takes the results so."""
        device = self._device
        values: list[Any] = list(args) if len(args) == self._arity and not kwargs else self._bind(args, kwargs)
        for position, dtype, ndim, ones in self._fast_checks:
            value = values[position]
            if type(value) is DeviceArray:  # whose properties are slow
                fits = value._device is device and value._dtype is dtype and len(value._shape) == ndim
            else:
                fits = type(value) is np.ndarray and value.dtype is dtype and value.ndim == ndim
            if not fits or (ones and any(value.shape[axis] != 1 for axis in ones)):
                values[position] = self._filter(position, value)

        if publish:
            return self._run_for_owner(values, publish)
        previous: list[object] = []
        calls, token = device.calls if self._read else None, object()
        try:
            if calls is not None:
                calls.add(token)  # so that no other call overwrites what this one is about to read
            with device.lock if self._read else _NO_LOCK:
                state = list(map(_storage, self._read))  # in one step, so that no other thread's update is half seen
            for value in state:
                if type(value) is not DeviceArray or value._device is not device:
                    state = self._moved(state)
                    break
            values += state
            if self._overwriting:
                computed = self._overwriting(values, partial(self._updates, previous=previous))
            else:
                computed = self._runner(values)
        finally:
            if calls is not None:
                calls.discard(token)
        results: list[Array | DeviceArray] = []
        for value, on_device in zip(computed, self._on_device):
            if type(value) is DeviceArray:
                value._holds += on_device
                results.append(value if on_device else value.get())
            else:
                results.append(device.upload(value) if on_device else np.array(value, order="C"))
        if self._written and not previous:  # unless the runner has published them
            deque(self._updates(computed, previous), maxlen=0)
        return results

    def _run_for_owner(self, values: list[Array | DeviceArray], publish: "Publisher") -> list[Array | DeviceArray]:
        results: list[Array | DeviceArray] = []

        def on_device(computed: list[Array | DeviceArray]) -> Iterable[object]:
            results.extend([x if type(x) is DeviceArray else self._device.upload(x) for x in computed])
            return publish(results)

        computed = self._overwriting(values, on_device) if self._overwriting else self._runner(values)
        if not results:
            deque(on_device(computed), maxlen=0)
        return results

    def _updates(self, computed: list[Array | DeviceArray], previous: list[object]) -> Iterator[None]:
        """The stores of the new values, which iterating makes.

        Python handles Ctrl-C only between bytecodes, and those run none: `previous` takes the old values, so that no
        finaliser starts.
        """
        new = [x if type(x) is DeviceArray else np.array(x) for x in computed[len(self._on_device) :]]
        previous.extend(map(_storage, self._written))
        return map(setitem, self._written, repeat("storage"), new)

    def explain(self, *args: ArrayLike | None, **kwargs: ArrayLike | None) -> "Explanation":
        """The kernels and host steps of a call with these arguments. It runs them, but applies no updates."""
        # Imported on use, since they bring in the code generator.
        from symcl.inspection.explanation import explain_interpreted, explain_program
        from symcl.linker.execution.program import CompiledProgram

        values = [self._filter(position, value) for position, value in enumerate(self._bind(args, kwargs))]
        title = f"T{self._title[1:]} on {self._device}"
        with without_test_values():
            values += self._moved([variable.storage for variable in self._definition.shared])
            if isinstance(self._runner, CompiledProgram):
                return explain_program(title, self._runner, values)
            return explain_interpreted(title, self.maker.fgraph.inputs, self.maker.fgraph.outputs)

    def _moved(self, state: Sequence[Array | DeviceArray]) -> list[DeviceArray]:
        """The shared values on this function's device, where they then stay."""
        moved, device = [], self._device
        for variable, value in zip(self._definition.shared, state, strict=True):
            if isinstance(value, DeviceArray) and value.device is device:
                moved.append(value)
                continue
            with variable.borrowed_storage() as current:  # which another thread may have set or overwritten since
                copy = DeviceArray.from_numpy(np.asarray(current), device)
            moved.append(copy)
            if vars(variable)["storage"] is current:
                copy._holds, variable.storage = 0, copy
        return moved

    def _filter(self, position: int, value: object) -> Array | DeviceArray:
        spec = self._definition.inputs[position]
        array = filter_value(spec.variable.type, value, spec.strict, spec.allow_downcast, self._labels[position])
        return array.to(self._device) if type(array) is DeviceArray else array

    def _bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        """One value for each input, from positions, keywords and defaults."""
        specs = self._definition.inputs
        if len(args) > len(self._passed):
            raise TypeError(f"Too many arguments for {self._title}: it takes {len(self._passed)}, but got {len(args)}.")
        values = [_MISSING] * len(specs)
        for position, value in zip(self._passed, args):
            values[position] = value
        for key, value in kwargs.items():
            position = self._input_position(key)
            if values[position] is not _MISSING or specs[position].implicit:
                raise TypeError(f"The input {key!r} of {self._title} has a value already.")
            values[position] = value
        for position, spec in enumerate(specs):
            if spec.value is not None and (values[position] is _MISSING or values[position] is None):
                values[position] = spec.value.storage
            elif values[position] is _MISSING:
                raise TypeError(f"Missing a value for input {position} ({spec.variable}) of {self._title}.")
        return values

    def _input_position(self, key: str) -> int:
        names = [spec.name for spec in self._definition.inputs]
        if names.count(key) > 1:
            raise TypeError(f"Several inputs of {self._title} are named {key!r}. Pass them by position.")
        if key not in names:
            known = [name for name in names if name]
            raise TypeError(f"No input of {self._title} is named {key!r}.{suggestion(key, known)} Its names: {known}.")
        return names.index(key)

    def _output_position(self, key: Hashable) -> int:
        structure = self._definition.structure
        keys: Sequence[Hashable] = range(len(self._on_device)) if isinstance(structure, str) else structure
        if key not in keys:
            raise ValueError(f"output_subset names {key!r}, but the outputs of {self._title} are {list(keys)}.")
        return keys.index(key)

    @property
    def _title(self) -> str:
        return "the function" if self.name is None else f"the function {self.name!r}"

    def _container(self, key: Variable | int | str) -> SharedVariable:
        """The shared variable that holds the value for an input or a shared variable, given by name or itself."""
        for position, spec in enumerate(self._definition.inputs):
            if spec.value is not None and (key is spec.variable or key in (position, spec.name)):
                return spec.value
        for variable in self._definition.state:
            if key is variable or key == variable.name:
                return variable
        raise KeyError(f"{key!r} is neither a shared variable of {self._title} nor an input with a default value.")

    def __getitem__(self, key: Variable | int | str) -> Array:
        """The default value of an input, or the value of a shared variable."""
        return self._container(key).get_value()

    def __setitem__(self, key: Variable | int | str, value: ArrayLike) -> None:
        self._container(key).set_value(value)

    def get_shared(self) -> list[SharedVariable]:
        """The shared variables that the function reads or updates."""
        defaults = {spec.value for spec in self._definition.inputs}.difference(self._definition.shared)
        return [variable for variable in self._definition.state if variable not in defaults]

    def sync_shared(self) -> None:
        """Wait until the updates of earlier calls have been computed."""
        self._device.synchronize()

    @cached_property
    def maker(self) -> FunctionMaker:
        """The function's inputs, outputs and mode, and in `maker.fgraph` its simplified graph."""
        return FunctionMaker(self._definition, self._mode, self._device)

    def copy(
        self,
        share_memory: bool = False,
        swap: Mapping[Shared, SharedVariable] | None = None,
        delete_updates: bool = False,
        name: str | None = None,
        profile: bool | None = None,
        *,
        device: Device | str | None = None,
        flags: Mapping[str, str | bool] | None = None,
    ) -> "Function[Result]":
        """A function like this one, with the shared variables in `swap` replaced, without updates, or elsewhere.

        It shares the other shared variables with this function. It keeps this function's mode, and those of its flags
        `matmul_precision`, `vendor_kernels` and `winograd` that `flags` does not name. `share_memory` has no effect.
        """
        new_flags = compile_flags().with_kept(self._flags.kept()).with_kept(flags or {})
        old = self._definition
        swapped: dict[SharedVariable, SharedVariable] = dict(swap.items()) if swap else {}
        for before, after in swapped.items():
            if before not in old.state:
                raise ValueError(f"Cannot swap {before}: it is not a shared variable of {self._title}.")
            if not isinstance(after, SharedVariable) or after.type != before.type:
                raise TypeError(f"{before} can be swapped only for a shared {before.type}, but got {after!r}.")
            swapped[before] = original(after)
        visible = set(self.get_shared())
        inputs: list[In] = [copy.copy(spec) for spec in old.inputs]
        for spec in inputs:
            if spec.update is not None and spec.value not in visible and spec.value not in swapped:
                swapped[spec.value] = spec.value.clone()  # each function keeps its own state
            spec.value = swapped.get(spec.value, spec.value)
        targets = [] if delete_updates else [swapped.get(variable, variable) for variable in old.updates]
        if len(set(targets)) < len(targets):
            raise ValueError("After the swap, one shared variable would have two updates.")
        replacements: dict[Variable, Variable] = dict(swapped.items())
        closed = substitute(old.graph_outputs, replacements)
        outputs = [Out(x, on_device=output.on_device) for x, output in zip(closed, old.outputs)]
        definition = FunctionDefinition(inputs, outputs, dict(zip(targets, closed[len(outputs) :])), old.structure)
        if device is None and all(variable.device is None for variable in swapped.values()):
            device = self._device
        return Function(definition, self._mode, new_flags, self.name if name is None else name, device, profile)

    __copy__ = copy

    def __repr__(self) -> str:
        inputs = ", ".join(str(spec.name or spec.variable) for spec in self._definition.inputs)
        return f"<symcl function {self.name or ''}({inputs}) on {self._device}>"
