"""32-bit indices for dynamic sizes whose range needs 64, under guards that hold while the real sizes are moderate."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache

from symcl.codegen.emit.kernel import INT_LIMIT, Kernel, Status
from symcl.graph.shapes.integers import Expression, Integer, Symbol, exact_quotient, magnitude, terms_of, value_of
from symcl.opt.ir.tensors import Tensor

_HEADROOM = 4  # or a growing size would break the guards of one kernel after another


def _narrow(kernel: Kernel) -> Kernel:
    parameters = [
        p if isinstance(p.argument, Tensor | Status) else p._replace(dtype="int32") for p in kernel.parameters
    ]
    return replace(kernel, index_dtype="int32", parameters=parameters, large_integers=frozenset())


def _guards(magnitudes: Iterable[Integer]) -> list[tuple[Expression, str]]:
    """Guards that all are below the limit. Multiples of one polynomial share the tightest."""
    limits: dict[Expression, int] = {}
    for bound in magnitudes:
        constant = terms_of(bound).get((), 0)
        scale = math.gcd(*terms_of(bound - constant).values())
        if scale and isinstance(unit := exact_quotient(bound - constant, scale), Expression):
            limit = (INT_LIMIT - 1 - constant) // scale
            limits[unit] = min(limit, limits.get(unit, limit))
    margins = [limits[unit] - unit for unit in sorted(limits, key=lambda unit: unit.key)]
    return [(margin, ">=") for margin in margins if isinstance(margin, Expression)]


def with_narrow_indices(
    kernels: Sequence[Kernel], values: Mapping[Symbol, int]
) -> tuple[list[Kernel], list[tuple[Expression, str]]]:
    """The kernels, with 32-bit indices wherever these values of the sizes allow, and the guards that this needs."""

    @cache
    def fits(integer: Integer) -> bool:
        bound = magnitude(integer)
        is_known = isinstance(bound, int) or bound.symbols <= values.keys()
        return is_known and _HEADROOM * value_of(bound, values) < INT_LIMIT

    chosen = {kernel for kernel in kernels if kernel.large_integers and all(map(fits, kernel.large_integers))}
    guards = _guards({magnitude(integer) for kernel in chosen for integer in kernel.large_integers})
    return [_narrow(kernel) if kernel in chosen else kernel for kernel in kernels], guards
