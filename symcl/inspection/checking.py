"""The plan behind `DebugMode`, which compares what each kernel stores with the NumPy interpreter."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from symcl.codegen.emit.kernel import Kernel
from symcl.graph.core import Apply, Array, Variable
from symcl.graph.dtypes import DTYPES, is_float
from symcl.graph.interpreter.evaluation import evaluate, evaluate_node
from symcl.graph.shapes.integers import Integer, symbol_of
from symcl.graph.source_info import CALL_ERRORS, located
from symcl.linker.array import DeviceArray
from symcl.linker.launch.instrumentation import InstrumentedPlan
from symcl.linker.opencl.bindings.handles import DeviceBuffer, DeviceEvent
from symcl.linker.opencl.device import OpenCLDevice
from symcl.linker.planning.plan_spec import GeneratedCode
from symcl.linker.planning.sizes import calculator
from symcl.opt.ir.tensors import Map, Source, Tensor, address_of
from symcl.opt.ir.values import Read
from symcl.opt.partition import Stage
from symcl.opt.request import ROW

# The relative error that one operation may add, by dtype. It covers the few ulps of a device's functions and the order
# of its sums. Any other float is computed in a wider one, so only its final rounding counts.
_ROUNDING = {"float64": 1e-13, "float32": 1e-5}
_MATMUL_ROUNDING = {"float32": 1e-5, "tf32": 2e-3, "bfloat16": 1e-2}  # of matrix instructions, by `matmul_precision`
_SLACK = 8


def _same(left: Array, right: Array) -> Array:
    return (left == right) | ((left != left) & (right != right))


def _distance(left: Array, right: Array) -> Array:
    """Infinite where only one of them is NaN."""
    gap = np.abs(left.astype("float64") - right.astype("float64"))
    gap = np.where(np.isnan(gap), np.inf, gap) if is_float(left.dtype.name) else np.maximum(gap, 1)
    return np.where(_same(left, right), 0, gap)


def _stored_by(kernel: Kernel) -> dict[Tensor, Tensor]:
    """For each array that the kernel writes, the tensor that it then holds."""
    in_place = {x.storage: x for group in kernel.groups for x in group.tensors if x.overwrites}
    return {storage: in_place.get(storage, storage) for storage in kernel.written}


class CheckedPlan(InstrumentedPlan):
    """A plan that runs its kernels one by one, and checks each against the interpreter.

    The interpreter continues from the device's values, so that errors do not build up from kernel to kernel.
    """

    def __init__(self, stage: Stage, generated: GeneratedCode, device: OpenCLDevice):
        super().__init__(generated.spec, device, lambda: generated)
        self._stage, self._row, self._target, specialisation = (
            stage,
            0,
            generated.setting.target,
            generated.specialisation,
        )
        self._slot_buffers: dict[int, DeviceBuffer] = {}  # each slot's buffer
        self._replaced: set[int] = set()  # the states of a loop, which move on from the values given
        self._given: dict[Variable, Array] = {}
        for tensor, slot in generated.slots.items():
            if isinstance(tensor, Tensor) and (slot in self.spec.overwritten or not isinstance(tensor, Source)):
                self._setters[slot].append(partial(self._slot_buffers.__setitem__, slot))
        # For each tensor, a variable whose values it holds, with the shape and the address of its elements.
        self._views: dict[Tensor, tuple[Variable, Tensor, Integer]] = {}
        for variable in (x for node in stage.nodes for x in node.outputs):
            tensor = specialisation.variables[variable]
            self._views.setdefault(tensor, (variable, tensor, tensor.address(tensor.axes)))
            if isinstance(tensor, Map) and isinstance(read := tensor.body, Read) and not (read.mask or read.lookups):
                self._views.setdefault(read.tensor, (variable, tensor, address_of(read)))
        last_in = {x: last for kernel in generated.kernels for x, last in _stored_by(kernel).items()}
        for variable, (holder, shape) in zip(stage.outputs, specialisation.outputs, strict=True):
            if isinstance(holder, Tensor):
                rows = Tensor(shape, holder.dtype)
                self._views.setdefault(last_in.get(holder, holder), (variable, rows, rows.address(rows.axes)))

    def set_inputs(self, values: list[Array | DeviceArray]) -> None:
        """Pass the inputs to the kernels, and keep copies for the interpreter."""
        arrays = [value.get() if isinstance(value, DeviceArray) else value for value in values]
        self._given = dict(zip(self._stage.inputs, arrays, strict=True))
        self._replaced.clear()
        super().set_inputs(values)

    def set_buffer(self, slot: int, buffer: DeviceBuffer) -> None:
        """Pass a buffer to each kernel that takes the slot."""
        super().set_buffer(slot, buffer)
        if slot < len(self.spec.inputs):
            self._slot_buffers[slot] = buffer
            self._replaced.add(slot)

    def set_row(self, row: int) -> None:
        """Move a loop's body to another row."""
        super().set_row(row)
        self._row = row

    def launch(self, again: bool = False) -> None:
        """Run the kernels one by one. Raises AssertionError after the first that disagrees."""
        self._known: dict[Variable, Array] = {}
        for (variable, value), source in zip(self._given.items(), self.generated.sources, strict=True):
            if (slot := self.generated.slots[source]) in self._replaced or slot in self.spec.overwritten:
                value = self._fetch(source, source, source.address(source.axes))
            elif source.offset != 0:
                value = value[self._row, ...]
            self._known[variable] = value.astype(variable.dtype, copy=False)
        super().launch(again)

    def launch_one(self, kernel: Kernel, launch: "partial[DeviceEvent]") -> DeviceEvent:
        """Run one kernel, and check each value of the graph that it stores."""
        event = launch()
        for tensor in _stored_by(kernel).values():
            if tensor in self._views:
                variable, view, address = self._views[tensor]
                got = self._fetch(tensor, view, address)
                self._compare(kernel, variable, got)
                self._known[variable] = got.astype(variable.dtype)
        return event

    def _fetch(self, tensor: Tensor, view: Tensor, address: Integer) -> Array:
        values: dict[str, Any] = {**self.symbols, symbol_of(ROW).name: self._row}
        size, offset, *shape = calculator([tensor.size, tensor.offset, *view.shape])(values)
        data = np.empty(size, DTYPES[tensor.dtype].numpy)
        if size:
            storage = tensor.storage
            buffer, start = self._slot_buffers[self.generated.slots[storage]], self.generated.offsets.get(storage, 0)
            self.device.wait(
                self.device.enqueue_read(self.device.queue, buffer, data, offset=start + offset * data.itemsize)
            )
        grids = np.indices(shape, sparse=True)
        values |= {symbol_of(axis).name: grid for axis, grid in zip(view.axes, grids, strict=True) if axis != 0}
        return np.asarray(data[np.broadcast_to(calculator([address])(values)[0], shape)])

    def _rounding(self, dtype: str) -> float:
        if not is_float(dtype):
            return 0
        dtype = "float32" if dtype == "float64" and not self._target.float64 else dtype
        return _ROUNDING.get(dtype, 2 * DTYPES[dtype].eps)

    def _perturbed(self, variable: Variable) -> Iterator[Array]:
        """The variable's value with every operand perturbed by a rounding error, in random and opposite directions."""
        target = self._target

        def evaluate_perturbed(random: np.random.Generator, sign: int, node: Apply, values: list[Array]) -> list[Array]:
            is_matmul = bool(target.matrix_atom) and node.op.uses_matrix_instructions
            for position, value in enumerate(values):
                if size := self._rounding(value.dtype.name):
                    size = max(size, _MATMUL_ROUNDING[target.matmul_precision]) if is_matmul else size
                    factor = 1 + sign * size * random.uniform(-1, 1, value.shape)
                    values[position] = np.asarray(value * factor).astype(value.dtype)
            return evaluate_node(node, values)

        for seed, sign in np.ndindex(4, 2):
            with suppress(*CALL_ERRORS):  # a size or an index came from a float
                evaluator = partial(evaluate_perturbed, np.random.default_rng(seed), 2 * sign - 1)
                yield evaluate([variable], self._known, evaluator)[0]

    def _compare(self, kernel: Kernel, variable: Variable, got: Array) -> None:
        (wanted,) = evaluate([variable], self._known)
        with np.errstate(all="ignore"):
            error, size = _distance(got, wanted), np.abs(np.where(np.isfinite(wanted), wanted, 0).astype("float64"))
            allowed = _SLACK * self._rounding(variable.dtype) * (size + size.mean())
            allowed += DTYPES[got.dtype.name].smallest_normal if is_float(got.dtype.name) else 0  # devices may flush
            # Where terms cancel or a comparison is close, rounding alone moves a result far. Find out how far.
            others = self._perturbed(variable)
            while (wrong := error > allowed).any() and (other := next(others, None)) is not None:
                if other.shape == wanted.shape:
                    allowed = np.maximum(allowed, _SLACK * _distance(other, wanted))
        if wrong.any():
            place = tuple(map(int, np.unravel_index(np.argmax(np.where(wrong, error, -1)), error.shape)))
            assert variable.owner is not None
            message = (
                f"The kernel {kernel.name} on {self.device} disagrees with NumPy on {wrong.sum()} of {wrong.size} "
                f"elements of {variable.name or variable.owner.op}. At {place} it gave {got[place]!s}, but NumPy gives "
                f"{wanted[place]!s}. The function's `explain` shows the kernel's source."
            )
            raise AssertionError(located(message, variable.origin))
