"""The expression graph: variables, the nodes that make them, and the operations that nodes apply."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from types import NoneType, SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeAlias, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from symcl.configuration import config
from symcl.errors import NullTypeGradError
from symcl.graph.dtypes import INTEGER_DTYPES
from symcl.graph.shapes.environment import ShapeEnv
from symcl.graph.shapes.integers import Shape
from symcl.graph.source_info import current_origin, located, made_by
from symcl.graph.types import TensorType

if TYPE_CHECKING:
    from symcl.graph.methods import SharedMethods, TensorMethods
else:
    # Every variable is an instance of a subclass from `symcl.tensor`, which implements what those two declare.
    SharedMethods = TensorMethods = object

Array: TypeAlias = NDArray[Any]

_serials = itertools.count()


class Hooks:
    """The functions of higher layers that operations and variables call. `symcl/_hooks.py` registers them."""

    compute_test_values: Callable[[Apply], None]
    typed_node: Callable[[Op, Sequence[Any], Sequence[TensorType], Sequence[TensorType]], Apply]
    function: Callable[[list[Variable], Variable], Callable[..., Any]]


hooks = Hooks()


class Variable(TensorMethods):
    """A symbolic array. Two variables are equal only if they are the same object."""

    def __init__(self, type: TensorType, owner: Apply | None = None, index: int = 0, name: str | None = None) -> None:
        self.type, self.owner, self.index, self.name = type, owner, index, name
        self.origin = owner.origin if owner else current_origin()

    @cached_property
    def tag(self) -> SimpleNamespace:
        """A place for notes, such as `test_value`. It is made on first use, since most variables have none."""
        return SimpleNamespace()

    @property
    def dtype(self) -> str:
        """The name of the element type."""
        return self.type.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.type.broadcastable)

    @property
    def broadcastable(self) -> tuple[bool, ...]:
        """For each axis, whether it has extent 1 and broadcasts."""
        return self.type.broadcastable

    def clone(self) -> Self:
        """A new variable with this one's type, name and tags, and any value that it holds, but with no owner."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), owner=None, index=0, tag=SimpleNamespace(**vars(self.tag)))
        return twin

    def __copy__(self) -> Self:
        # A result belongs to its node, so it can have no twin.
        return self if self.owner else self.clone()

    def __repr__(self) -> str:
        return str(self.name or (f"{self.owner.op}.{self.index}" if self.owner else f"<{self.type}>"))


class Constant(Variable):
    """A variable whose value is fixed when it is made."""

    def __init__(self, type: TensorType, data: ArrayLike, name: str | None = None) -> None:
        super().__init__(type, name=name)
        self.data: Array = np.array(data, dtype=type.dtype, order="C")
        self.data.flags.writeable = False

    @property
    def value(self) -> Array:
        """The constant's value."""
        return self.data

    def __repr__(self) -> str:
        text = " ".join(np.array2string(self.data, threshold=8, edgeitems=2).split())
        return str(self.name or f"TensorConstant{{{text}}}")


class SharedVariable(Variable, SharedMethods):
    """A variable whose value lives between calls. `symcl.shared` makes one."""

    def __init__(self, type: TensorType, storage: Any, name: str | None = None, device: str | None = None) -> None:
        super().__init__(type, name=name)
        self.storage = storage
        self.device = device

    @property
    def storage(self) -> Any:
        """The value: a NumPy array, or once a function has used it, a `DeviceArray`.

        Reading this takes a hold on the array for good, so it never changes, and an update in place copies it first.
        """
        while not isinstance(value := vars(self)["storage"], np.ndarray | NoneType):
            with value._device.lock:
                if value is vars(self)["storage"]:  # otherwise another thread has just overwritten it
                    value._holds += 1
                    break
        return value

    @storage.setter
    def storage(self, value: Any) -> None:
        vars(self)["storage"] = value

    @contextmanager
    def borrowed_storage(self) -> Iterator[Any]:
        """The value, with a hold that lasts only for the block."""
        value = self.storage
        yield value
        if not isinstance(value, np.ndarray):
            with value._device.lock:
                value._holds -= 1

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape of the value."""
        with self.borrowed_storage() as value:
            return tuple(value.shape)

    def clone(self) -> Self:
        twin = super().clone()
        twin.storage = self.storage
        return twin


TensorType.variable_class = Variable
TensorType.constant_class = Constant


class Apply:
    """One application of an operation to input variables, and the owner of its outputs."""

    def __init__(self, op: Op, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        self.op, self.inputs, self.outputs = op, list(inputs), list(outputs)
        for variable in (*self.inputs, *self.outputs):
            if not isinstance(variable, Variable):
                raise TypeError(
                    f"The inputs and outputs of {op} must be variables, but one is {variable!r:.80}. Convert an input "
                    "with T.as_tensor_variable(x), and make an output by calling a type, as in x.type()."
                )
        for output in self.outputs:
            if output.owner is not None or output in self.inputs:
                raise ValueError(f"The outputs of {op} must be new variables, as from x.type(), but {output} is not.")
        self.origin = current_origin()
        self.serial = next(_serials)  # the order of creation, by which scan tells its step's nodes from outer ones
        for index, output in enumerate(self.outputs):
            output.owner, output.index, output.origin = self, index, self.origin

    @property
    def out(self) -> Variable:
        """The only output."""
        if len(self.outputs) != 1 and self.op.default_output is None:
            raise AttributeError(f"{self.op} has {len(self.outputs)} outputs. Choose one from `outputs`.")
        return self.outputs[self.op.default_output or 0]

    def with_inputs(self, inputs: Sequence[Variable]) -> Apply:
        """A copy that reads other variables of the same types."""
        outputs = [output.type(output.name) for output in self.outputs]
        node = Apply(self.op, inputs, outputs)
        node.origin = self.origin
        for old, new in zip(self.outputs, outputs, strict=True):
            new.origin = self.origin
            if "tag" in vars(old):
                vars(new.tag).update(vars(old.tag))
                vars(new.tag).pop("test_value", None)  # it came from the old inputs
        return node

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(repr, self.inputs))})"


class Op:
    """An operation. Subclass it with `make_node`, `perform` and `grad` to add a step that runs on the host.

    Lists of types in `itypes` and `otypes` can take the place of `make_node`. Operations of one class whose attributes
    named in `__props__` are equal compute the same thing.
    """

    has_effects: ClassVar[bool] = False  # such nodes are never merged, folded, moved or dropped
    is_costly: ClassVar[bool] = False  # as a matmul is: loops store its results, or batch it over their steps
    uses_matrix_instructions: ClassVar[bool] = False  # where the device has them, so `matmul_precision` applies
    default_output: ClassVar[int | None] = None  # the only output that a call returns

    def make_node(self, *inputs: Any) -> Apply:
        """The node that applies this operation to the inputs."""
        itypes, otypes = getattr(self, "itypes", None), getattr(self, "otypes", None)
        if itypes is None or otypes is None:
            raise NotImplementedError(f"{self} must define make_node(*inputs), or the lists itypes and otypes.")
        return hooks.typed_node(self, inputs, itypes, otypes)

    def perform(self, node: Apply, inputs: list[Array], output_storage: list[list[Any]]) -> None:
        """Put the value of output `i` in `output_storage[i][0]`."""
        raise NotImplementedError(f"{self} must define perform(node, inputs, output_storage).")

    @overload
    def __call__(self, *inputs: Any, return_list: Literal[True], **options: Any) -> list[Variable]: ...
    @overload
    def __call__(self, *inputs: Any, return_list: bool = False, **options: Any) -> Any: ...
    def __call__(self, *inputs: Any, return_list: bool = False, **options: Any) -> Any:
        """The output variable, or a list if there are several."""
        node = self.make_node(*inputs, **options)
        if not isinstance(node, Apply):
            raise TypeError(f"{self}.make_node must return an Apply, but returned {node!r:.80}.")
        if config.compute_test_value != "off":
            hooks.compute_test_values(node)
        outputs = node.outputs
        if self.default_output is not None and not return_list:
            return outputs[self.default_output]
        return list(outputs) if return_list or len(outputs) != 1 else outputs[0]

    def _properties(self) -> tuple[object, ...] | None:
        names = getattr(self, "__props__", None)
        return None if names is None else tuple(getattr(self, name) for name in names)

    def __eq__(self, other: object) -> bool:
        if self is other or type(self) is not type(other) or self._properties() is None:
            return self is other
        return isinstance(other, Op) and self._properties() == other._properties()

    def __hash__(self) -> int:
        properties = self._properties()
        return id(self) if properties is None else hash((type(self), properties))

    def __str__(self) -> str:
        properties = self._properties()
        return type(self).__name__ + (f"{{{', '.join(map(str, properties))}}}" if properties else "")


class Primitive(Op):
    """One of the compiler's own operations: a frozen dataclass with its four rules side by side."""

    # The inputs from this position on are integer scalars that the shape rule reads, such as a reshape's extents.
    first_shape_operand: ClassVar[int | None] = None

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        """The type rule, which also checks the inputs."""
        raise NotImplementedError

    def output_shapes(self, node: Apply, shape_env: ShapeEnv) -> list[Shape]:
        """The shape rule, which also checks the input shapes."""
        raise NotImplementedError

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Any]:
        """The NumPy meaning, given the input values and the output shapes."""
        raise NotImplementedError

    def gradients(self, node: Apply, *given: Variable) -> Sequence[Variable | None]:
        """The gradient of each leading input from those of the outputs; None or a missing entry means zero."""
        raise NullTypeGradError(located(f"{self} has no gradient.", node.origin))

    def shape_operands(self, node: Apply) -> list[Variable]:
        """The inputs whose values the host must know before the node can run."""
        return [] if self.first_shape_operand is None else node.inputs[self.first_shape_operand :]

    def make_node(self, *inputs: Variable) -> Apply:
        """The node that applies this operation to the inputs."""
        types = self.output_types(*inputs)
        with made_by(current_origin()):  # so that the stack is searched once
            node = Apply(self, inputs, [output_type() for output_type in types])
        for operand in self.shape_operands(node):
            if operand.ndim or operand.dtype not in INTEGER_DTYPES:
                raise TypeError(f"{self} needs integer scalars for sizes and positions, but got {operand.type}.")
        return node

    def _properties(self) -> tuple[object, ...]:
        return tuple(vars(self).values())
