"""The classes of the variables that users hold, with their operators and methods."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from symcl.configuration import compile_flags, config
from symcl.graph.analysis.provenance import derived_from
from symcl.graph.core import Apply, Array, Constant, Variable, hooks
from symcl.graph.ops.views import element_count, extents
from symcl.graph.types import TensorType
from symcl.tensor import (
    contractions,
    conversion,
    creation,
    diagonals,
    extra_ops,
    indexing,
    maths,
    reductions,
    shapes,
    sorting,
)
from symcl.tensor.typing import Axes, Axis, DTypeLike, IndexLike, ShapeLike, TensorLike

_Result = TypeVar("_Result")

_DATA = (Variable, int, float, complex, np.ndarray, np.generic, list, tuple, str, bytes, type(None))


def _defers_to(other: TensorLike, reflection: str) -> bool:
    """Whether an operand is no tensor, and has a reflected operator of its own for Python to try."""
    if isinstance(other, _DATA) or not any(reflection in vars(base) for base in type(other).__mro__[:-1]):
        return False
    try:
        conversion.as_tensor_variable(other)
    except (TypeError, ValueError):
        return True
    return False


def _operators(
    function: Callable[[TensorLike, TensorLike], _Result], reflection: str
) -> tuple[Callable[[Variable, TensorLike], _Result], Callable[[Variable, TensorLike], _Result]]:
    """A binary operator and its reflection, which has this name."""

    def method(self: Variable, other: TensorLike) -> _Result:
        return NotImplemented if _defers_to(other, reflection) else function(self, other)

    def reflected(self: Variable, other: TensorLike) -> _Result:
        return function(other, self)

    return method, reflected


def _comparison(
    function: Callable[[TensorLike, TensorLike], Variable], reflection: str
) -> Callable[[Variable, TensorLike], Variable]:
    def method(self: Variable, other: TensorLike) -> Variable:
        if _defers_to(other, reflection):
            return NotImplemented
        result = function(self, other)
        vars(result)["_is_comparison"] = True
        return result

    return method


def _unary(function: Callable[[Variable], Variable]) -> Callable[[Variable], Variable]:
    def method(self: Variable) -> Variable:
        return function(self)

    method.__doc__ = function.__doc__
    return method


def _unpacked(arguments: tuple[Any, ...]) -> Iterable[Axis | str]:
    """The items of a method that takes either several arguments or one sequence."""
    return (
        arguments[0]
        if len(arguments) == 1 and isinstance(arguments[0], list | tuple | range | np.ndarray)
        else arguments
    )


class TensorOperators(Variable):
    """The operators and methods of every tensor, whether it is an input, a result, a constant or shared.

    `graph/methods.py` declares each of them for type checkers.
    """

    __array_priority__ = 1000  # makes NumPy leave `array * variable` to us

    __add__, __radd__ = _operators(maths.add, "__radd__")
    __sub__, __rsub__ = _operators(maths.sub, "__rsub__")
    __mul__, __rmul__ = _operators(maths.mul, "__rmul__")
    __truediv__, __rtruediv__ = _operators(maths.true_div, "__rtruediv__")
    __floordiv__, __rfloordiv__ = _operators(maths.int_div, "__rfloordiv__")
    __mod__, __rmod__ = _operators(maths.mod, "__rmod__")
    __divmod__, __rdivmod__ = _operators(maths.divmod, "__rdivmod__")
    __pow__, __rpow__ = _operators(maths.pow, "__rpow__")
    __matmul__, __rmatmul__ = _operators(contractions.matmul, "__rmatmul__")
    __lshift__, __rlshift__ = _operators(maths.left_shift, "__rlshift__")
    __rshift__, __rrshift__ = _operators(maths.right_shift, "__rrshift__")
    __xor__, __rxor__ = _operators(maths.xor, "__rxor__")
    __and__, __rand__ = _operators(maths.and_, "__rand__")
    __or__, __ror__ = _operators(maths.or_, "__ror__")
    __lt__, __le__ = _comparison(maths.lt, "__gt__"), _comparison(maths.le, "__ge__")
    __gt__, __ge__ = _comparison(maths.gt, "__lt__"), _comparison(maths.ge, "__le__")
    __neg__, __abs__, __invert__ = map(_unary, (maths.neg, maths.abs_, maths.invert))
    __floor__, __ceil__, __trunc__ = map(_unary, (maths.floor, maths.ceil, maths.trunc))
    __pos__ = conj = conjugate = _unary(conversion.as_tensor_variable)

    # NumPy's functions call these, so `numpy.exp(x)` is symbolic too.
    exp, exp2, expm1, sqrt = map(_unary, (maths.exp, maths.exp2, maths.expm1, maths.sqrt))
    log, log2, log10, log1p = map(_unary, (maths.log, maths.log2, maths.log10, maths.log1p))
    sin, cos, tan = map(_unary, (maths.sin, maths.cos, maths.tan))
    sinh, cosh, tanh = map(_unary, (maths.sinh, maths.cosh, maths.tanh))
    arcsin, arccos, arctan = map(_unary, (maths.arcsin, maths.arccos, maths.arctan))
    arcsinh, arccosh, arctanh = map(_unary, (maths.arcsinh, maths.arccosh, maths.arctanh))
    floor, ceil, trunc = map(_unary, (maths.floor, maths.ceil, maths.trunc))
    deg2rad, rad2deg = map(_unary, (maths.deg2rad, maths.rad2deg))

    # Functions whose first argument is the array are methods as they stand.
    sum = reductions.sum
    prod = reductions.prod
    var = reductions.var
    std = reductions.std
    max = reductions.max
    min = reductions.min
    any = reductions.any
    all = reductions.all
    argmax = reductions.argmax
    argmin = reductions.argmin
    ptp = reductions.ptp
    norm = reductions.norm
    flatten = shapes.flatten
    squeeze = shapes.squeeze
    swapaxes = shapes.swapaxes
    take = indexing.take
    nonzero = indexing.nonzero
    nonzero_values = indexing.nonzero_values
    sort = sorting.sort
    argsort = sorting.argsort
    cumsum = extra_ops.cumsum
    cumprod = extra_ops.cumprod
    repeat = extra_ops.repeat
    choose = extra_ops.choose
    searchsorted = extra_ops.searchsorted
    diagonal = diagonals.diagonal
    trace = diagonals.trace
    round = maths.round
    zeros_like = creation.zeros_like
    ones_like = creation.ones_like
    get_scalar_constant_value = conversion.get_scalar_constant_value

    @property
    def shape(self) -> Variable:
        """The extents, as a symbolic int64 vector."""
        return shapes.shape(self)

    @property
    def size(self) -> Variable:
        """The number of elements, as a symbolic int64 scalar."""
        return derived_from(element_count(extents(self)), self)

    @property
    def T(self) -> Variable:
        """The array with its axes reversed."""
        return shapes.transpose(self)

    @property
    def real(self) -> Variable:
        """The array itself, since every dtype is real."""
        return self

    @property
    def imag(self) -> Variable:
        """Zeros, since every dtype is real."""
        return creation.zeros_like(self)

    def astype(self, dtype: DTypeLike) -> Variable:
        """The array in another dtype."""
        return maths.cast(self, dtype)

    def clip(self, a_min: TensorLike | None, a_max: TensorLike | None) -> Variable:
        """The array limited to an interval."""
        return maths.clip(self, a_min, a_max)

    def mean(
        self,
        axis: Axes | None = None,
        dtype: DTypeLike | None = None,
        keepdims: bool = False,
        acc_dtype: DTypeLike | None = None,
    ) -> Variable:
        """The mean over the given axes, by default all."""
        return reductions.mean(self, axis, dtype, keepdims=keepdims, acc_dtype=acc_dtype)

    def reshape(self, shape: ShapeLike, ndim: int | None = None) -> Variable:
        """The array with new extents, given as one tuple or vector."""
        one_extent = isinstance(shape, int | np.integer) or (isinstance(shape, Variable) and not shape.ndim)
        if ndim is not None and (not isinstance(ndim, int | np.integer) or (one_extent and ndim != 1)):
            raise ValueError(
                "reshape takes the extents as one tuple, as in x.reshape((2, 3)). Its second argument is ndim."
            )
        return shapes.reshape(self, shape, ndim)

    def ravel(self) -> Variable:
        """The elements as a vector."""
        return shapes.flatten(self)

    def dimshuffle(self, *pattern: Axis | str | Sequence[Axis | str] | Array) -> Variable:
        """The array with its axes in the order given. An "x" adds a broadcastable axis, and one left out is dropped."""
        return shapes.dimshuffle(self, _unpacked(pattern))

    def transpose(self, *axes: Axis | str | Sequence[Axis | str] | Array | None) -> Variable:
        """The array with its axes in the order given, by default reversed."""
        return shapes.transpose(self, _unpacked(axes) if axes and axes[0] is not None else None)

    def compress(self, a: TensorLike, axis: Axis | None = None) -> Variable:
        """The positions of `a` at which this vector is not zero. The roles are Theano's, and the reverse of NumPy's."""
        return extra_ops.compress(self, a, axis)

    def fill(self, value: TensorLike) -> Variable:
        """`value`, broadcast to this array's shape."""
        return maths.second(self, value)

    def copy(self, name: str | None = None) -> Variable:
        """A new variable with the same value."""
        return maths.tensor_copy(self, name=name)

    def transfer(self, target: object) -> Variable:
        """The variable itself: a function runs wholly on its own device."""
        return self

    def clone(self) -> Self:
        """A new variable with this one's type, name and tags, and any value that it holds, but with no owner."""
        twin = super().clone()
        for name in ("_compiled", "_taken_from"):  # these describe the original
            vars(twin).pop(name, None)
        return twin

    def get_parents(self) -> list[Apply]:
        """The node that made this variable, in a list that is empty for an input."""
        return [self.owner] if self.owner else []

    def dot(self, right: TensorLike) -> Variable:
        """`T.dot(self, right)`."""
        return contractions.dot(self, right)

    def eval(self, inputs_to_values: Mapping[Variable, ArrayLike] | None = None) -> Array:
        """The value, given those of the inputs. The function is compiled once for each set of inputs and flags."""
        given = dict(inputs_to_values or {})
        inputs = tuple(sorted(given, key=id))
        compiled = vars(self).setdefault("_compiled", {})
        key = (inputs, compile_flags(), config.on_unused_input, config.warn_float64)
        if key not in compiled:
            compiled[key] = hooks.function(list(inputs), self)
        return compiled[key](*(given[variable] for variable in inputs))

    def __getitem__(self, key: IndexLike) -> Variable:
        return indexing.subtensor(self, key)

    def __setitem__(self, key: IndexLike, value: TensorLike) -> NoReturn:
        raise TypeError("A variable cannot be assigned to. Write x = set_subtensor(x[key], value) instead.")

    def __iter__(self) -> Iterator[Variable]:
        if self.ndim != 1:
            raise TypeError(f"Only a vector of known length can be iterated over, not a {self.type}. Loop with scan.")
        return iter([self[i] for i in range(conversion.get_vector_length(self))])

    def __bool__(self) -> bool:
        if vars(self).get("_is_comparison"):
            raise TypeError(
                "A symbolic comparison has no truth value yet. Choose with switch or ifelse; join with & or |."
            )
        return True


if TYPE_CHECKING:
    # A constant or a shared variable serves wherever a result does, though Theano's `isinstance` tells them apart.
    TensorVariable: TypeAlias = Variable
else:

    class TensorVariable(TensorOperators):
        """A symbolic array: an input, or the result of an operation."""


class TensorConstant(TensorOperators, Constant):
    """A symbolic array whose value is fixed."""


TensorType.variable_class = TensorVariable
TensorType.constant_class = TensorConstant
