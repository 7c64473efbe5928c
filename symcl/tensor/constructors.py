"""Functions and types that make new input variables, such as `matrix` and `ivector`."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

from symcl.graph.core import Variable
from symcl.graph.types import TensorType
from symcl.tensor.typing import DTypeLike

_PATTERNS = [(), (False,), (True, False), (False, True), *((False,) * ndim for ndim in range(2, 8))]


def tensor(dtype: DTypeLike = "floatX", broadcastable: Iterable[int] = (), name: str | None = None) -> Variable:
    """A new variable of any dtype and broadcast pattern."""
    if name is not None and not isinstance(name, str):
        raise TypeError(
            f"A variable's name must be a string, but got {name!r:.80}. For values, use shared or constant."
        )
    return TensorType(dtype, broadcastable)(name)


class Constructor(Protocol):
    """The signature of `matrix` and its kin."""

    def __call__(self, name: str | None = None, dtype: DTypeLike | None = None) -> Variable:
        """A new variable. The default dtype is floatX."""


class PluralConstructor(Protocol):
    """The signature of `matrices` and its kin. For the sake of unpacking, it omits that one letter gives no list."""

    def __call__(self, *names: str | int) -> list[Variable]:
        """A list of new variables: one for each name, for each letter of a single string, or as many as a number."""


def _maker(kind: str, pattern: tuple[bool, ...]) -> Constructor:
    def make(name: str | None = None, dtype: DTypeLike | None = None) -> Variable:
        return tensor("floatX" if dtype is None else dtype, pattern, name)

    make.__name__ = make.__qualname__ = kind
    make.__module__ = "symcl.tensor"
    make.__doc__ = f"A new variable with the broadcast pattern {pattern}. The default dtype is floatX."
    return make


def _several(make: Callable[..., Variable]) -> PluralConstructor:
    def make_several(*names: Any) -> Any:
        """A list of new variables: one for each name, for each letter of a single string, or as many as a number."""
        if len(names) != 1:
            return [make(name) for name in names]
        if isinstance(names[0], int):
            return [make() for _ in range(names[0])]
        return make(names[0]) if len(names[0]) == 1 else [make(name) for name in names[0]]

    return make_several


def _types(dtype: str) -> list[TensorType]:
    return [TensorType(dtype, pattern) for pattern in _PATTERNS]


_KINDS = ["scalar", "vector", "row", "col", "matrix", "tensor3", "tensor4", "tensor5", "tensor6", "tensor7"]
scalar, vector, row, col, matrix, tensor3, tensor4, tensor5, tensor6, tensor7 = map(_maker, _KINDS, _PATTERNS)
bscalar, bvector, brow, bcol, bmatrix, btensor3, btensor4, btensor5, btensor6, btensor7 = _types("int8")
wscalar, wvector, wrow, wcol, wmatrix, wtensor3, wtensor4, wtensor5, wtensor6, wtensor7 = _types("int16")
iscalar, ivector, irow, icol, imatrix, itensor3, itensor4, itensor5, itensor6, itensor7 = _types("int32")
lscalar, lvector, lrow, lcol, lmatrix, ltensor3, ltensor4, ltensor5, ltensor6, ltensor7 = _types("int64")
fscalar, fvector, frow, fcol, fmatrix, ftensor3, ftensor4, ftensor5, ftensor6, ftensor7 = _types("float32")
dscalar, dvector, drow, dcol, dmatrix, dtensor3, dtensor4, dtensor5, dtensor6, dtensor7 = _types("float64")

scalars, vectors, rows, cols, matrices = map(_several, (scalar, vector, row, col, matrix))
tensor3s, tensor4s, tensor5s, tensor6s, tensor7s = map(_several, (tensor3, tensor4, tensor5, tensor6, tensor7))
iscalars, ivectors, irows, icols, imatrices = map(_several, (iscalar, ivector, irow, icol, imatrix))
itensor3s, itensor4s, itensor5s, itensor6s, itensor7s = map(
    _several, (itensor3, itensor4, itensor5, itensor6, itensor7)
)
lscalars, lvectors, lrows, lcols, lmatrices = map(_several, (lscalar, lvector, lrow, lcol, lmatrix))
ltensor3s, ltensor4s, ltensor5s, ltensor6s, ltensor7s = map(
    _several, (ltensor3, ltensor4, ltensor5, ltensor6, ltensor7)
)
fscalars, fvectors, frows, fcols, fmatrices = map(_several, (fscalar, fvector, frow, fcol, fmatrix))
ftensor3s, ftensor4s, ftensor5s, ftensor6s, ftensor7s = map(
    _several, (ftensor3, ftensor4, ftensor5, ftensor6, ftensor7)
)
dscalars, dvectors, drows, dcols, dmatrices = map(_several, (dscalar, dvector, drow, dcol, dmatrix))
dtensor3s, dtensor4s, dtensor5s, dtensor6s, dtensor7s = map(
    _several, (dtensor3, dtensor4, dtensor5, dtensor6, dtensor7)
)
