"""The classes of the variables that users hold, with their operators and methods."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, Self

import numpy as np

from symcl.configuration import compile_flags, config
from symcl.graph.core import Constant, Variable
from symcl.graph.ops.views import element_count, extents
from symcl.graph.types import TensorType
from symcl.tensor import (
    conversion,
    creation,
    diagonals,
    extra_ops,
    indexing,
    maths,
    products,
    reductions,
    shapes,
    sorting,
)


def _operator(function: Callable[..., Any], reflected: bool = False) -> Any:
    def method(self: Variable, other: Any) -> Any:
        return function(other, self) if reflected else function(self, other)

    return method


def _comparison(function: Callable[..., Variable]) -> Any:
    def method(self: Variable, other: Any) -> Variable:
        result = function(self, other)
        vars(result)["_is_comparison"] = True
        return result

    return method


def _unary(function: Callable[..., Variable]) -> Any:
    def method(self: Variable) -> Variable:
        return function(self)

    method.__doc__ = function.__doc__
    return method


def _spread(arguments: tuple[Any, ...]) -> Any:
    """The items of a method that takes either several arguments or one sequence."""
    return (
        arguments[0]
        if len(arguments) == 1 and isinstance(arguments[0], list | tuple | range | np.ndarray)
        else arguments
    )


class TensorOperators(Variable):
    """What every tensor can do, whether it is an input, a result, a constant or shared."""

    __array_priority__ = 1000  # makes NumPy leave `array * variable` to us

    __add__, __radd__ = _operator(maths.add), _operator(maths.add, reflected=True)
    __sub__, __rsub__ = _operator(maths.sub), _operator(maths.sub, reflected=True)
    __mul__, __rmul__ = _operator(maths.mul), _operator(maths.mul, reflected=True)
    __truediv__, __rtruediv__ = _operator(maths.true_div), _operator(maths.true_div, reflected=True)
    __floordiv__, __rfloordiv__ = _operator(maths.int_div), _operator(maths.int_div, reflected=True)
    __mod__, __rmod__ = _operator(maths.mod), _operator(maths.mod, reflected=True)
    __divmod__, __rdivmod__ = _operator(maths.divmod), _operator(maths.divmod, reflected=True)
    __pow__, __rpow__ = _operator(maths.pow), _operator(maths.pow, reflected=True)
    __matmul__, __rmatmul__ = _operator(products.matmul), _operator(products.matmul, reflected=True)
    __lshift__, __rlshift__ = _operator(maths.left_shift), _operator(maths.left_shift, reflected=True)
    __rshift__, __rrshift__ = _operator(maths.right_shift), _operator(maths.right_shift, reflected=True)
    __xor__, __rxor__ = _operator(maths.xor), _operator(maths.xor, reflected=True)
    __and__, __rand__ = _operator(maths.and_), _operator(maths.and_, reflected=True)
    __or__, __ror__ = _operator(maths.or_), _operator(maths.or_, reflected=True)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, (maths.lt, maths.le, maths.gt, maths.ge))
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
        return element_count(extents(self))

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

    def astype(self, dtype: Any) -> Variable:
        """The array in another dtype."""
        return maths.cast(self, dtype)

    def clip(self, a_min: Any, a_max: Any) -> Variable:
        """The array limited to an interval."""
        return maths.clip(self, a_min, a_max)

    def mean(self, axis: Any = None, dtype: Any = None, keepdims: bool = False, acc_dtype: Any = None) -> Variable:
        """The mean over the given axes, by default all."""
        return reductions.mean(self, axis, dtype, keepdims=keepdims, acc_dtype=acc_dtype)

    def reshape(self, shape: Any, ndim: int | None = None) -> Variable:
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

    def dimshuffle(self, *pattern: Any) -> Variable:
        """The array with its axes in the order given. An "x" adds a broadcastable axis, and one left out is dropped."""
        return shapes.dimshuffle(self, _spread(pattern))

    def transpose(self, *axes: Any) -> Variable:
        """The array with its axes in the order given, by default reversed."""
        return shapes.transpose(self, _spread(axes) if axes and axes[0] is not None else None)

    def compress(self, a: Any, axis: Any = None) -> Variable:
        """The positions of `a` at which this vector is not zero. The roles are Theano's, and the reverse of NumPy's."""
        return extra_ops.compress(self, a, axis)

    def fill(self, value: Any) -> Variable:
        """`value`, broadcast to this array's shape."""
        return maths.second(self, value)

    def copy(self, name: str | None = None) -> Variable:
        """A new variable with the same value."""
        return maths.tensor_copy(self, name=name)

    def transfer(self, target: Any) -> Variable:
        """The variable itself: a function runs wholly on its own device."""
        return self

    def clone(self) -> Self:
        """A new variable with this one's type, name and tags, and any value that it holds, but with no owner."""
        twin = super().clone()
        for name in ("_compiled", "_taken_from"):  # these describe the original
            vars(twin).pop(name, None)
        return twin

    def get_parents(self) -> list[Any]:
        """The node that made this variable, in a list that is empty for an input."""
        return [self.owner] if self.owner else []

    def dot(self, right: Any) -> Variable:
        """The product that `T.dot` gives."""
        return products.dot(self, right)

    def eval(self, inputs_to_values: Mapping[Variable, Any] | None = None) -> Any:
        """The value, given those of the inputs. The function is compiled once for each set of inputs and flags."""
        import symcl  # the compiler is built on this package

        given = dict(inputs_to_values or {})
        inputs = tuple(sorted(given, key=id))
        compiled = vars(self).setdefault("_compiled", {})
        key = (inputs, compile_flags(), config.on_unused_input, config.warn_float64)
        if key not in compiled:
            compiled[key] = symcl.function(list(inputs), self)
        return compiled[key](*(given[variable] for variable in inputs))

    def __getitem__(self, key: Any) -> Variable:
        return indexing.subtensor(self, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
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


class TensorVariable(TensorOperators):
    """A symbolic array: an input, or the result of an operation."""


class TensorConstant(TensorOperators, Constant):
    """A symbolic array whose value is fixed."""


TensorType.variable_class = TensorVariable
TensorType.constant_class = TensorConstant
