"""Symbolic sizes and numbers, with which a lowering makes one graph for many calls.

A `Size` passes for an int and a `Number` for a Python number, as PyTorch's `SymInt` and `SymFloat` do. Each has the
value of one call. A comparison gives that call's answer and records a guard, and a conversion to a plain number records
that the value must stay the same. So a lowering that knows nothing of them makes a graph that serves fewer calls.
"""

import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias, TypeVar, cast

import numpy as np

import symcl
import symcl.tensor as T
from symcl.graph.constants import as_size
from symcl.graph.core import Array
from symcl.graph.dtypes import DTYPES
from symcl.graph.shapes.environment import ShapeEnv
from symcl.graph.shapes.integers import Division, Expression, Factor, Integer, Symbol, exact_quotient, terms_of
from symcl.linker.planning.sizes import calculator, tester
from symcl.tensor import TensorVariable
from symcl.torch._aten.arguments import Scalar

Bindings: TypeAlias = Mapping[str, Scalar]  # one call's value for each symbol and number, by name
_Formula: TypeAlias = Callable[[Bindings], Scalar]
_T = TypeVar("_T")


def as_array(value: Scalar | Array, dtype: str) -> Array:
    """A plain number as an array of this dtype, in which it may overflow."""
    with np.errstate(all="ignore"):
        return np.asarray(value).astype(DTYPES[dtype].numpy)


class SymbolScope:
    """The symbols of one graph, with the guards and the scalar inputs that their uses have given rise to."""

    def __init__(self, symbols: Sequence[Symbol], bindings: Bindings) -> None:
        self.bindings = bindings
        self.shape_env = ShapeEnv(lambda _: (), lambda _: 0)
        self.shape_env.values.update({symbol: int(bindings[symbol.name]) for symbol in symbols})
        self._dims = {x: symcl.Dim(x.name, x.low, x.high) for x in symbols}
        self.symbols = {x: symcl.mark_dynamic(T.lscalar(x.name), dim) for x, dim in self._dims.items()}
        self.numbers: dict[tuple[Hashable, str], tuple[TensorVariable, _Formula]] = {}  # by formula and dtype
        self.conditions: dict[Hashable, tuple[_Formula, Scalar]] = {}  # formulas that must keep their values
        self._variables: dict[Integer, TensorVariable] = {}

    def size(self, integer: Integer) -> int:
        """The integer as a lowering takes it."""
        return integer if isinstance(integer, int) else cast(int, Size(self, integer))

    def number(self, name: str) -> Scalar:
        """The number of this name as a lowering takes it."""
        return cast(Scalar, Number(self, name, operator.itemgetter(name)))

    def variable(self, integer: Integer) -> TensorVariable:
        """The int64 scalar that computes an integer from the symbols' inputs."""
        if integer not in self._variables:
            terms = [(list(map(self._factor, monomial)), c) for monomial, c in terms_of(integer).items()]
            parts = [[*factors, as_size(c)] if c != 1 or not factors else factors for factors, c in terms]
            first, *rest = [math.prod(part[1:], start=part[0]) for part in parts] or [as_size(0)]
            self._variables[integer] = sum(rest, first)
        return self._variables[integer]

    def _factor(self, factor: Factor) -> TensorVariable:
        if isinstance(factor, Symbol):
            return self.symbols[factor]
        assert isinstance(factor, Division)
        dividend, divisor = self.variable(factor.dividend), self.variable(factor.divisor)
        return dividend % divisor if factor.is_remainder else dividend // divisor

    def declare(self, x: TensorVariable, shape: Sequence[int]) -> None:
        """Tell the compiler how the extents of an input depend on the symbols."""
        if dims := {axis: self._dim(n) for axis, n in enumerate(map(polynomial_of, shape)) if not isinstance(n, int)}:
            symcl.mark_dynamic(x, dims)

    def _dim(self, polynomial: Expression) -> symcl.Dim:
        terms = [math.prod((self._dims[cast(Symbol, x)] for x in m), start=c) for m, c in polynomial.terms.items()]
        return cast(symcl.Dim, sum(terms))

    def fixed_symbols(self) -> set[Symbol]:
        """Those that a guard allows only one value."""
        equations = (left for left, comparison in self.shape_env.guards if comparison == "==")
        polynomials = (x for x in equations if all(isinstance(f, Symbol) for monomial in x.terms for f in monomial))
        return {symbol for x in polynomials if len(x.symbols) == 1 for symbol in x.symbols}

    def guard(self) -> Callable[[Bindings], bool]:
        """The test of whether the graph is right for a call."""
        sizes_fit, conditions = cast(_Formula, tester(self.shape_env.guards)), list(self.conditions.values())
        return lambda call: bool(sizes_fit(call)) and all(_is_identical(f(call), value) for f, value in conditions)

    def inputs(self) -> tuple[list[TensorVariable], Callable[[Bindings], list[Array]]]:
        """The scalar inputs, and the function that gives their values for a call."""
        formulas: list[tuple[_Formula, str]] = [(operator.itemgetter(x.name), "int64") for x in self.symbols]
        formulas += [(formula, dtype) for (_, dtype), (_, formula) in self.numbers.items()]
        variables = [*self.symbols.values(), *(variable for variable, _ in self.numbers.values())]
        return variables, lambda call: [as_array(formula(call), dtype) for formula, dtype in formulas]


def _is_identical(a: Scalar, b: Scalar) -> bool:
    return repr(a) == repr(b)  # unlike `==`, also for NaN and the two zeros


def _on_host(function: Callable[..., Scalar], is_reflected: bool = False) -> Callable[["Symbolic", object], "Number"]:
    def method(self: "Symbolic", other: object) -> "Number":
        if not isinstance(other, int | float | Symbolic):
            return NotImplemented  # type: ignore[no-any-return]
        return self.apply(function, other, self) if is_reflected else self.apply(function, self, other)

    return method


class Symbolic:
    """A number that may differ from call to call. Arithmetic on it is left for the host to do at each call."""

    __array_ufunc__ = None  # or NumPy would make arrays of these
    scope: SymbolScope
    key: Hashable
    formula: _Formula

    @property
    def example(self) -> Scalar:
        """The value at this call. Nothing is recorded, so it may guide speed but not results."""
        return self.formula(self.scope.bindings)

    def fix(self) -> Scalar:
        """The value, which every call of the graph must then share."""
        self.scope.conditions[self.key] = self.formula, self.example
        return self.example

    def variable(self, dtype: str) -> TensorVariable:
        """A scalar of this dtype. The host converts it, just as it would a constant."""
        if (self.key, dtype) not in self.scope.numbers:
            self.scope.numbers[self.key, dtype] = T.TensorType(dtype, ())(), self.formula
        return self.scope.numbers[self.key, dtype][0]

    def apply(self, function: Callable[..., Scalar], *operands: "Scalar | Symbolic") -> "Number":
        """A function of some numbers of this scope."""
        keys = [x.key if isinstance(x, Symbolic) else repr(x) for x in operands]
        formulas = [x.formula if isinstance(x, Symbolic) else _constant(x) for x in operands]
        return Number(self.scope, (function, *keys), lambda call: function(*[f(call) for f in formulas]))

    def _compare(self, comparison: Callable[..., bool], other: object) -> bool:
        if not isinstance(other, int | float | Symbolic):
            return NotImplemented  # type: ignore[no-any-return]
        return bool(self.apply(comparison, self, other).fix())

    def __eq__(self, other: object) -> bool:
        return self._compare(operator.eq, other)

    def __lt__(self, other: object) -> bool:
        return self._compare(operator.lt, other)

    def __le__(self, other: object) -> bool:
        return self._compare(operator.le, other)

    def __gt__(self, other: object) -> bool:
        return self._compare(operator.gt, other)

    def __ge__(self, other: object) -> bool:
        return self._compare(operator.ge, other)

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        return hash(self.fix())

    def __index__(self) -> int:
        return operator.index(cast(int, self.fix()))

    def __int__(self) -> int:
        return int(self.fix())

    def __float__(self) -> float:
        return float(self.fix())

    def __repr__(self) -> str:
        return repr(self.example)

    def __neg__(self) -> object:
        return self.apply(operator.neg, self)

    __add__, __radd__ = _on_host(operator.add), _on_host(operator.add, True)
    __sub__, __rsub__ = _on_host(operator.sub), _on_host(operator.sub, True)
    __mul__, __rmul__ = _on_host(operator.mul), _on_host(operator.mul, True)
    __mod__, __rmod__ = _on_host(operator.mod), _on_host(operator.mod, True)
    __truediv__, __rtruediv__ = _on_host(operator.truediv), _on_host(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _on_host(operator.floordiv), _on_host(operator.floordiv, True)


def _constant(value: Scalar) -> _Formula:
    return lambda call: value


class Number(Symbolic):
    """A Python number that an operator was given, or a function of such numbers and of sizes."""

    def __init__(self, scope: SymbolScope, key: Hashable, formula: _Formula) -> None:
        self.scope, self.key, self.formula = scope, key, formula


def _exactly(function: Callable[..., Integer], is_reflected: bool = False) -> Callable[[Symbolic, object], Number]:
    divides = function in (operator.floordiv, operator.mod)

    def method(self: Symbolic, other: object) -> Number:
        if not isinstance(other, int | Size):
            return _on_host(function, is_reflected)(self, other)  # type: ignore[arg-type]
        left, right = map(polynomial_of, (other, self) if is_reflected else (self, other))
        shape_env = self.scope.shape_env
        if divides and not shape_env.at_least(right, 1):
            left, right = shape_env.fix(left), shape_env.fix(right)
        if divides and right != 0 and (quotient := exact_quotient(left, right)) is not None:
            return cast(Number, self.scope.size(quotient if function is operator.floordiv else 0))
        return cast(Number, self.scope.size(function(left, right)))

    return method


class Size(Symbolic):
    """An extent, a stride or an offset, as a polynomial in the scope's symbols that the compiler can reason about."""

    def __init__(self, scope: SymbolScope, polynomial: Expression) -> None:
        self.scope, self.key, self.polynomial = scope, polynomial, polynomial

    @property
    def formula(self) -> _Formula:  # type: ignore[override]
        """The function that gives the value for a call."""
        calculate = cast(Callable[[Bindings], list[int]], calculator([self.polynomial]))
        return lambda call: calculate(call)[0]

    @property
    def example(self) -> int:
        return self.scope.shape_env.value(self.polynomial)

    def fix(self) -> int:
        return self.scope.shape_env.fix(self.polynomial)

    def variable(self, dtype: str) -> TensorVariable:
        return self.scope.variable(self.polynomial) if dtype == "int64" else super().variable(dtype)

    def _compare(self, comparison: Callable[..., bool], other: object) -> bool:
        if not isinstance(other, int | Size):
            return super()._compare(comparison, other)
        shape_env, left, right = self.scope.shape_env, self.polynomial, polynomial_of(other)
        if comparison is operator.eq:
            return shape_env.equal(left, right)
        at_least = shape_env.at_least(*((left, right) if comparison in (operator.ge, operator.lt) else (right, left)))
        return at_least == (comparison in (operator.ge, operator.le))

    def __neg__(self) -> int:
        return self.scope.size(-self.polynomial)

    __add__, __radd__ = _exactly(operator.add), _exactly(operator.add, True)
    __sub__, __rsub__ = _exactly(operator.sub), _exactly(operator.sub, True)
    __mul__, __rmul__ = _exactly(operator.mul), _exactly(operator.mul, True)
    __mod__, __rmod__ = _exactly(operator.mod), _exactly(operator.mod, True)
    __floordiv__, __rfloordiv__ = _exactly(operator.floordiv), _exactly(operator.floordiv, True)


def polynomial_of(size: object) -> Integer:
    """What a size stands for."""
    return size.polynomial if isinstance(size, Size) else cast(int, size)


def is_symbolic(value: object) -> bool:
    """Whether a size or number may differ from call to call."""
    return isinstance(value, Symbolic)


def example_of(value: _T) -> _T:
    """The value of a size or number at this call, with no guard."""
    return cast(_T, value.example) if isinstance(value, Symbolic) else value


def same(a: int | Sequence[int], b: int | Sequence[int]) -> bool:
    """Whether two sizes or shapes are equal at every call. A shortcut asks this, and so makes no guard."""
    if isinstance(a, Sequence) and isinstance(b, Sequence):
        return [*map(polynomial_of, a)] == [*map(polynomial_of, b)]
    return polynomial_of(a) == polynomial_of(b)


def operand_of(size: int) -> int | TensorVariable:
    """A size as symcl's operations take it."""
    return size.variable("int64") if isinstance(size, Size) else size


def operands_of(shape: Sequence[int]) -> tuple[int | TensorVariable, ...]:
    """A shape as symcl's operations take it."""
    return tuple(map(operand_of, shape))


def between(start: int | None, stop: int) -> slice:
    """A slice as symcl's operations take it."""
    return slice(None if start is None else operand_of(start), operand_of(stop))
