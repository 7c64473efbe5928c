"""Declarations of the methods of variables, for type checkers and editors. Nothing imports this module at run time.

`symcl.tensor` implements them, in the subclasses that all variables belong to. With these as its bases, a plain
`Variable` has them too, so the graph's rules can write `x.sum() / y` without importing the layer above.
tests/test_typing.py holds the two in step.
"""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from symcl.graph.core import Apply, Array, SharedVariable, Variable
    from symcl.graph.typing import Axes, Axis, DTypeLike, IndexLike, IntLike, ShapeLike, TensorLike


class TensorMethods:
    """The interface of `symcl.tensor.variable.TensorOperators`."""

    # Only the results of random streams have these. With a class of their own, `mask = mask / p` would be an error.
    rng: SharedVariable
    rstate: SharedVariable
    update: tuple[Variable, Variable]
    permutation: Variable

    def __add__(self, other: TensorLike, /) -> Variable: ...
    def __radd__(self, other: TensorLike, /) -> Variable: ...
    def __sub__(self, other: TensorLike, /) -> Variable: ...
    def __rsub__(self, other: TensorLike, /) -> Variable: ...
    def __mul__(self, other: TensorLike, /) -> Variable: ...
    def __rmul__(self, other: TensorLike, /) -> Variable: ...
    def __truediv__(self, other: TensorLike, /) -> Variable: ...
    def __rtruediv__(self, other: TensorLike, /) -> Variable: ...
    def __floordiv__(self, other: TensorLike, /) -> Variable: ...
    def __rfloordiv__(self, other: TensorLike, /) -> Variable: ...
    def __mod__(self, other: TensorLike, /) -> Variable: ...
    def __rmod__(self, other: TensorLike, /) -> Variable: ...
    def __divmod__(self, other: TensorLike, /) -> tuple[Variable, Variable]: ...
    def __rdivmod__(self, other: TensorLike, /) -> tuple[Variable, Variable]: ...
    def __pow__(self, other: TensorLike, /) -> Variable: ...
    def __rpow__(self, other: TensorLike, /) -> Variable: ...
    def __matmul__(self, other: TensorLike, /) -> Variable: ...
    def __rmatmul__(self, other: TensorLike, /) -> Variable: ...
    def __lshift__(self, other: TensorLike, /) -> Variable: ...
    def __rlshift__(self, other: TensorLike, /) -> Variable: ...
    def __rshift__(self, other: TensorLike, /) -> Variable: ...
    def __rrshift__(self, other: TensorLike, /) -> Variable: ...
    def __xor__(self, other: TensorLike, /) -> Variable: ...
    def __rxor__(self, other: TensorLike, /) -> Variable: ...
    def __and__(self, other: TensorLike, /) -> Variable: ...
    def __rand__(self, other: TensorLike, /) -> Variable: ...
    def __or__(self, other: TensorLike, /) -> Variable: ...
    def __ror__(self, other: TensorLike, /) -> Variable: ...
    def __lt__(self, other: TensorLike, /) -> Variable: ...
    def __le__(self, other: TensorLike, /) -> Variable: ...
    def __gt__(self, other: TensorLike, /) -> Variable: ...
    def __ge__(self, other: TensorLike, /) -> Variable: ...
    def __neg__(self) -> Variable: ...
    def __abs__(self) -> Variable: ...
    def __invert__(self) -> Variable: ...
    def __floor__(self) -> Variable: ...
    def __ceil__(self) -> Variable: ...
    def __trunc__(self) -> Variable: ...
    def __pos__(self) -> Variable: ...
    def __getitem__(self, key: IndexLike) -> Variable: ...
    def __iter__(self) -> Iterator[Variable]: ...
    @property
    def shape(self) -> Variable:
        """The extents, as a symbolic int64 vector."""

    @property
    def size(self) -> Variable:
        """The number of elements, as a symbolic int64 scalar."""

    @property
    def T(self) -> Variable:
        """The array with its axes reversed."""

    @property
    def real(self) -> Variable:
        """The array itself, since every dtype is real."""

    @property
    def imag(self) -> Variable:
        """Zeros, since every dtype is real."""

    def conj(self) -> Variable:
        """`x` as a variable: itself, a constant for a number or an array, or a stack for a list that holds variables.

        With `ndim`, broadcastable axes are added or dropped in front to reach that rank.
        """

    def conjugate(self) -> Variable:
        """`x` as a variable: itself, a constant for a number or an array, or a stack for a list that holds variables.

        With `ndim`, broadcastable axes are added or dropped in front to reach that rank.
        """

    def exp(self) -> Variable:
        """`e ** a`."""

    def exp2(self) -> Variable:
        """`2 ** a`."""

    def expm1(self) -> Variable:
        """`exp(a) - 1`, accurate near zero."""

    def sqrt(self) -> Variable:
        """The square root."""

    def log(self) -> Variable:
        """The natural logarithm."""

    def log2(self) -> Variable:
        """The logarithm to base 2."""

    def log10(self) -> Variable:
        """The logarithm to base 10."""

    def log1p(self) -> Variable:
        """`log(1 + a)`, accurate near zero."""

    def sin(self) -> Variable:
        """The sine."""

    def cos(self) -> Variable:
        """The cosine."""

    def tan(self) -> Variable:
        """The tangent."""

    def sinh(self) -> Variable:
        """The hyperbolic sine."""

    def cosh(self) -> Variable:
        """The hyperbolic cosine."""

    def tanh(self) -> Variable:
        """The hyperbolic tangent."""

    def arcsin(self) -> Variable:
        """The inverse sine."""

    def arccos(self) -> Variable:
        """The inverse cosine."""

    def arctan(self) -> Variable:
        """The inverse tangent."""

    def arcsinh(self) -> Variable:
        """The inverse hyperbolic sine."""

    def arccosh(self) -> Variable:
        """The inverse hyperbolic cosine."""

    def arctanh(self) -> Variable:
        """The inverse hyperbolic tangent."""

    def floor(self) -> Variable:
        """Round down."""

    def ceil(self) -> Variable:
        """Round up."""

    def trunc(self) -> Variable:
        """Round towards zero."""

    def deg2rad(self) -> Variable:
        """Degrees as radians."""

    def rad2deg(self) -> Variable:
        """Radians as degrees."""

    def sum(
        self,
        axis: Axes | None = None,
        dtype: DTypeLike | None = None,
        keepdims: bool = False,
        acc_dtype: DTypeLike | None = None,
    ) -> Variable:
        """The sum. Integers give 64 bits, and float32 is added as accurately as float64 unless `acc_dtype` is set."""

    def prod(
        self,
        axis: Axes | None = None,
        dtype: DTypeLike | None = None,
        keepdims: bool = False,
        acc_dtype: DTypeLike | None = None,
        no_zeros_in_input: bool = False,
    ) -> Variable:
        """The product, with the dtypes of `sum`. Its gradient is right at zeros, whatever `no_zeros_in_input` says."""

    def var(
        self, axis: Axes | None = None, ddof: TensorLike = 0, keepdims: bool = False, corrected: bool = False
    ) -> Variable:
        """The variance, with `count - ddof` as divisor. It is computed stably, whatever `corrected` says."""

    def std(
        self, axis: Axes | None = None, ddof: TensorLike = 0, keepdims: bool = False, corrected: bool = False
    ) -> Variable:
        """The square root of `var`."""

    def max(self, axis: Axes | None = None, keepdims: bool = False) -> Variable:
        """The largest element, or NaN if there is one. Every element that ties gets the whole gradient."""

    def min(self, axis: Axes | None = None, keepdims: bool = False) -> Variable:
        """The smallest element, or NaN if there is one. Every element that ties gets the whole gradient."""

    def any(self, axis: Axes | None = None, keepdims: bool = False) -> Variable:
        """Whether some element is not zero."""

    def all(self, axis: Axes | None = None, keepdims: bool = False) -> Variable:
        """Whether no element is zero."""

    def argmax(self, axis: Axes | None = None, keepdims: bool = False) -> Variable:
        """The position of the first largest element, counted row by row if there are several axes."""

    def argmin(self, axis: Axes | None = None, keepdims: bool = False) -> Variable:
        """The position of the first smallest element, counted row by row if there are several axes."""

    def ptp(self, axis: Axes | None = None) -> Variable:
        """The largest element minus the smallest."""

    def norm(self, L: float | Variable, axis: Axes | None = None, keepdims: bool = False) -> Variable:
        """The vector norm of order `L`, which may be 0 (the number of nonzero elements) or infinite."""

    def flatten(self, ndim: int | None = None, outdim: int | None = None) -> Variable:
        """`x` with its last axes merged, so that `ndim` (formerly `outdim`; by default 1) remain."""

    def squeeze(self, axis: Axes | None = None) -> Variable:
        """`x` without the given axes, which must have extent 1; by default, without its broadcastable axes."""

    def swapaxes(self, axis1: Axis, axis2: Axis) -> Variable:
        """`y` with two axes exchanged."""

    def take(self, indices: TensorLike, axis: Axis | None = None, mode: str = "raise") -> Variable:
        """The elements at `indices` along an axis, or of the flattened array. `mode` may also be "clip" or "wrap"."""

    @overload
    def nonzero(self, return_matrix: Literal[False] = False) -> tuple[Variable, ...]: ...
    @overload
    def nonzero(self, return_matrix: Literal[True]) -> Variable: ...
    @overload
    def nonzero(self, return_matrix: bool = False) -> Variable | tuple[Variable, ...]: ...
    def nonzero(self, return_matrix: bool = False) -> Variable | tuple[Variable, ...]:
        """The positions of the nonzero elements: a tuple with a vector for each axis, or those as a matrix."""

    def nonzero_values(self) -> Variable:
        """The elements that are not zero, as a vector."""

    def sort(self, axis: Axis | None = -1, kind: str | None = "quicksort", order: None = None) -> Variable:
        """`a` in ascending order along an axis, with NaN last."""

    def argsort(self, axis: Axis | None = -1, kind: str | None = "quicksort", order: None = None) -> Variable:
        """The positions that sort an axis. Every `kind` gives a stable sort, with NaN last."""

    def cumsum(self, axis: Axis | None = None) -> Variable:
        """The cumulative sum along an axis, or of the flattened array. The dtype stays, but bool gives int64."""

    def cumprod(self, axis: Axis | None = None) -> Variable:
        """The cumulative product along an axis, or of the flattened array. The dtype stays, but bool gives int64."""

    def repeat(self, repeats: TensorLike, axis: Axis | None = None) -> Variable:
        """Each element repeated along an axis, or in the flattened array. `repeats` is one count, or one for each."""

    def choose(self, choices: TensorLike, out: None = None, mode: str = "raise") -> Variable:
        """For each element of `a`, the element at the same place of the choice with that number."""

    def searchsorted(self, v: TensorLike, side: str = "left", sorter: TensorLike | None = None) -> Variable:
        """Where each value of `v` would go in the sorted vector `x`, or in `x[sorter]`."""

    def diagonal(self, offset: IntLike = 0, axis1: Axis = 0, axis2: Axis = 1) -> Variable:
        """The elements at (i, i + offset) of two axes, along a new last axis."""

    def trace(self, offset: IntLike = 0, axis1: Axis = 0, axis2: Axis = 1) -> Variable:
        """The sum of `diagonal`."""

    def round(self, mode: str | None = None) -> Variable:
        """Round to a whole number. `mode` is "half_to_even" (the default) or "half_away_from_zero"."""

    def zeros_like(self, dtype: DTypeLike | None = None, opt: bool = False) -> Variable:
        """Zeros with the shape, broadcast pattern and, by default, dtype of `model`. `opt` has no effect."""

    def ones_like(self, dtype: DTypeLike | None = None, opt: bool = False) -> Variable:
        """Ones with the shape, broadcast pattern and, by default, dtype of `model`. `opt` has no effect."""

    def get_scalar_constant_value(
        self, elemwise: bool = True, only_process_constants: bool = False, max_recur: int = 10
    ) -> Array:
        """The one value that every element of a variable is known to have. Raises NotScalarConstantError otherwise."""

    def astype(self, dtype: DTypeLike) -> Variable:
        """The array in another dtype."""

    def clip(self, a_min: TensorLike | None, a_max: TensorLike | None) -> Variable:
        """The array limited to an interval."""

    def mean(
        self,
        axis: Axes | None = None,
        dtype: DTypeLike | None = None,
        keepdims: bool = False,
        acc_dtype: DTypeLike | None = None,
    ) -> Variable:
        """The mean over the given axes, by default all."""

    def reshape(self, shape: ShapeLike, ndim: int | None = None) -> Variable:
        """The array with new extents, given as one tuple or vector."""

    def ravel(self) -> Variable:
        """The elements as a vector."""

    def dimshuffle(self, *pattern: Axis | str | Sequence[Axis | str] | Array) -> Variable:
        """The array with its axes in the order given. An "x" adds a broadcastable axis, and one left out is dropped."""

    def transpose(self, *axes: Axis | str | Sequence[Axis | str] | Array | None) -> Variable:
        """The array with its axes in the order given, by default reversed."""

    def compress(self, a: TensorLike, axis: Axis | None = None) -> Variable:
        """The positions of `a` at which this vector is not zero. The roles are Theano's, and the reverse of NumPy's."""

    def fill(self, value: TensorLike) -> Variable:
        """`value`, broadcast to this array's shape."""

    def copy(self, name: str | None = None) -> Variable:
        """A new variable with the same value."""

    def transfer(self, target: object) -> Variable:
        """The variable itself: a function runs wholly on its own device."""

    def get_parents(self) -> list[Apply]:
        """The node that made this variable, in a list that is empty for an input."""

    def dot(self, right: TensorLike) -> Variable:
        """`T.dot(self, right)`."""

    def eval(self, inputs_to_values: Mapping[Variable, ArrayLike] | None = None) -> Array:
        """The value, given those of the inputs. The function is compiled once for each set of inputs and flags."""


class SharedMethods:
    """The interface of `symcl.tensor.sharedvar.TensorSharedVariable`."""

    strict: bool
    allow_downcast: bool | None
    default_update: TensorLike | None  # absent until it is assigned

    @overload
    def get_value(self, borrow: bool = False, return_internal_type: Literal[False] = False) -> Array: ...
    @overload
    def get_value(self, borrow: bool = False, return_internal_type: bool = False) -> Any: ...
    def get_value(self, borrow: bool = False, return_internal_type: bool = False) -> Any:
        """A NumPy copy of the value, whatever `borrow` says.

        With `return_internal_type`, the read-only array that is stored: a `DeviceArray` once a function has used it.
        """

    def set_value(self, new_value: ArrayLike, borrow: bool = False) -> None:
        """Replace the value by a copy of another, whose shape may differ."""

    def zero(self, borrow: bool = False) -> None:
        """Set every element to zero."""
