"""Lowerings of elementwise operators."""

import operator
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import symcl
import symcl.tensor as T
from symcl.graph.dtypes import is_float
from symcl.tensor import TensorVariable, nnet
from symcl.torch._aten.arguments import Scalar
from symcl.torch._aten.dtypes import SYMCL_DTYPES, TORCH_DTYPES
from symcl.torch._lowerings.registry import LoweringContext, Operand, converted, lowering, typed
from symcl.torch._lowerings.symbols import Symbolic, example_of


def _in_result_dtype(
    function: Callable[..., TensorVariable], ctx: LoweringContext, *operands: Operand
) -> TensorVariable:
    return function(*map(ctx.operand, operands))


def _in_common_dtype(
    function: Callable[..., TensorVariable], ctx: LoweringContext, a: Operand, b: Operand
) -> TensorVariable:
    def example(x: Operand) -> torch.Tensor | Scalar:
        if isinstance(x, symcl.Variable):
            return torch.empty((1,) * x.ndim, dtype=TORCH_DTYPES[x.dtype], device="meta")
        return example_of(x)

    dtype = SYMCL_DTYPES[torch.result_type(example(a), example(b))]
    return function(typed(a, dtype), typed(b, dtype))


def _on_floats(function: Callable[[TensorVariable], TensorVariable]) -> Callable[[TensorVariable], TensorVariable]:
    return lambda x: function(x) if is_float(x.dtype) else x


def _scaled(x: TensorVariable, factor: TensorVariable) -> TensorVariable:
    if isinstance(factor, symcl.Constant) and not factor.ndim and factor.data == 1:
        return x
    return x & factor if x.dtype == "bool" else x * factor


def _add(a: TensorVariable, b: TensorVariable, alpha: TensorVariable) -> TensorVariable:
    return a | _scaled(b, alpha) if a.dtype == "bool" else a + _scaled(b, alpha)


def _rounds_down(a: TensorVariable, b: TensorVariable) -> TensorVariable:
    """Where the floor of a quotient of integers is not its truncation. The least integer has no absolute value."""
    return T.neq(a % b, 0) & T.neq(a < 0, b < 0)


def truncated_quotient(a: TensorVariable, b: TensorVariable) -> TensorVariable:
    """`a / b`, rounded towards zero."""
    return T.trunc(a / b) if is_float(a.dtype) else a // b + typed(_rounds_down(a, b), a.dtype)


def _fmod(a: TensorVariable, b: TensorVariable) -> TensorVariable:
    if not is_float(a.dtype):
        return T.switch(_rounds_down(a, b), a % b - b, a % b)
    size = abs(a) % abs(b)
    return T.switch(a < 0, -size, T.switch(T.eq(a, 0) & T.eq(size, 0), a, size))


def _divided(
    function: Callable[[TensorVariable, TensorVariable], TensorVariable], ctx: LoweringContext, a: Operand, b: Operand
) -> TensorVariable:
    a, b = ctx.operand(a), ctx.operand(b)
    if not is_float(b.dtype):  # also for a number, so that whether there is a check does not depend on its value
        ctx.require(T.neq(b, 0), "ZeroDivisionError: an integer was divided by zero.", RuntimeError)
        b = b if isinstance(b, symcl.Constant) and b.data.all() else b + typed(T.eq(b, 0), b.dtype)
    return function(a, b)


def _relu(x: TensorVariable) -> TensorVariable:
    return nnet.relu(x, grad_at_zero=0) if is_float(x.dtype) else T.maximum(x, 0)


def _lerp(start: TensorVariable, end: TensorVariable, weight: TensorVariable) -> TensorVariable:
    # From the nearer end, so that weights 0 and 1 are exact.
    return T.switch(abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


def _hypot(a: TensorVariable, b: TensorVariable) -> TensorVariable:
    large, small = T.maximum(abs(a), abs(b)), T.minimum(abs(a), abs(b))
    size = large * T.sqrt(1 + T.sqr(T.switch(T.eq(large, 0), 0, small / large)))
    return T.switch(T.isinf(a) | T.isinf(b), typed(np.inf, a.dtype), size)


def _rounded_operand(ctx: LoweringContext, x: Operand) -> TensorVariable:
    """The CPU first rounds a number to a narrow tensor's dtype, which moves a remainder or a power far."""
    return ctx.operand(typed(x, ctx.dtype) if isinstance(x, symcl.Variable | Symbolic) else converted(x, ctx.dtype))


def _power(ctx: LoweringContext, base: Operand, exponent: Operand) -> TensorVariable:
    base, exponent = (_rounded_operand(ctx, x) for x in (base, exponent))
    return base | ~exponent if base.dtype == "bool" else base**exponent


def _remainder(
    function: Callable[[TensorVariable, TensorVariable], TensorVariable], ctx: LoweringContext, a: Operand, b: Operand
) -> TensorVariable:
    return _divided(function, ctx, _rounded_operand(ctx, a), _rounded_operand(ctx, b))


_SAME_NAMES = "cos cosh erf erfc erfinv exp exp2 expm1 log log10 log1p log2 neg sin sinh sqrt tan tanh"
_FUNCTIONS: dict[str, Callable[..., TensorVariable]] = {
    **{name: getattr(T, name) for name in _SAME_NAMES.split()},
    **{f"a{name}": getattr(T, f"arc{name}") for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh", "tan2")},
    **{name: _on_floats(getattr(T, name)) for name in ("ceil", "floor", "trunc")},
    "round": _on_floats(T.round_half_to_even),
    "abs": abs,
    "sign": lambda x: x if x.dtype == "bool" else typed(x > 0, x.dtype) - typed(x < 0, x.dtype),
    "reciprocal": T.inv,
    "rsqrt": lambda x: T.inv(T.sqrt(x)),
    "lgamma": T.gammaln,
    "digamma": T.psi,
    "hypot": _hypot,
    "hardshrink_backward softshrink_backward": lambda grad_output, x, limit: T.switch(abs(x) <= limit, 0, grad_output),
    "sigmoid": nnet.sigmoid,
    "silu": nnet.silu,
    "relu": _relu,
    "threshold_backward": lambda grad_output, x, threshold: T.switch(x <= threshold, 0, grad_output),
    "hardtanh": T.clip,
    "maximum": T.maximum,
    "minimum": T.minimum,
    "fmax": lambda a, b: T.switch(T.isnan(b) | (a > b), a, b),
    "fmin": lambda a, b: T.switch(T.isnan(b) | (a < b), a, b),
    "bitwise_not": operator.invert,
    "bitwise_and.Tensor bitwise_and.Scalar": operator.and_,
    "bitwise_or.Tensor bitwise_or.Scalar": operator.or_,
    "bitwise_xor.Tensor bitwise_xor.Scalar": operator.xor,
    "bitwise_left_shift.Tensor __lshift__.Tensor __lshift__.Scalar": operator.lshift,
    "bitwise_right_shift.Tensor __rshift__.Tensor __rshift__.Scalar": operator.rshift,
}
# Optimisers and schedules give these a new number at each step.
_ARITHMETIC: dict[str, Callable[..., TensorVariable]] = {
    "add.Tensor add.Scalar": _add,
    "sub.Tensor sub.Scalar": lambda a, b, alpha: a - _scaled(b, alpha),
    "rsub.Tensor rsub.Scalar": lambda a, b, alpha: b - _scaled(a, alpha),
    "mul.Tensor mul.Scalar": _scaled,
    "div.Tensor div.Scalar": operator.truediv,
    "addcmul": lambda x, a, b, value: x + _scaled(a, value) * b,
    "addcdiv": lambda x, a, b, value: x + _scaled(a, value) / b,
    "lerp.Scalar lerp.Tensor": _lerp,
}
_LOGIC: dict[str, Callable[..., TensorVariable]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
}

for _names, _function in _FUNCTIONS.items():
    lowering(_names)(partial(_in_result_dtype, _function))
for _names, _function in _ARITHMETIC.items():
    lowering(_names, passes_numbers=True)(partial(_in_result_dtype, _function))
for _name, _function in _LOGIC.items():
    lowering(f"logical_{_name}")(partial(_in_result_dtype, _function))
for _name, _function in {"eq": T.eq, "ne": T.neq, "lt": T.lt, "le": T.le, "gt": T.gt, "ge": T.ge}.items():
    lowering(f"{_name}.Tensor {_name}.Scalar")(partial(_in_common_dtype, _function))

lowering("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar")(_power)
lowering("fmod.Tensor fmod.Scalar")(partial(_remainder, _fmod))
lowering("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")(partial(_remainder, operator.mod))
lowering("floor_divide")(partial(_divided, operator.floordiv))
lowering("isnan")(lambda ctx, x: T.isnan(x))
lowering("signbit")(lambda ctx, x: (x < 0) | (T.inv(x) < 0) if is_float(x.dtype) else x < 0)
lowering("isinf")(lambda ctx, x: T.isinf(x))
lowering("gelu")(lambda ctx, x, approximate: nnet.gelu(ctx.operand(x), approximate))
lowering("where.self")(lambda ctx, mask, a, b: T.switch(mask, typed(a, ctx.dtype), typed(b, ctx.dtype)))
lowering("masked_fill.Scalar masked_fill.Tensor")(
    lambda ctx, x, mask, value: T.switch(mask, typed(value, ctx.dtype), x)
)
lowering("clamp_min clamp_min.Tensor")(partial(_in_result_dtype, T.maximum))
lowering("clamp_max clamp_max.Tensor")(partial(_in_result_dtype, T.minimum))


@lowering("clamp clamp.Tensor")
def _clamp(ctx: LoweringContext, x: TensorVariable, low: Operand | None, high: Operand | None) -> TensorVariable:
    x = ctx.operand(x) if low is None else T.maximum(ctx.operand(x), ctx.operand(low))
    return x if high is None else T.minimum(x, ctx.operand(high))


@lowering("polygamma")
def _polygamma(ctx: LoweringContext, order: int, x: TensorVariable) -> TensorVariable:
    x = ctx.operand(x)
    point = x.type()
    result = T.psi(point)
    for _ in range(order):
        result = symcl.grad(result.sum(), point)
    return symcl.clone(result, replace={point: x})


@lowering("div.Tensor_mode div.Scalar_mode")
def _rounded_quotient(ctx: LoweringContext, a: Operand, b: Operand, mode: str | None) -> TensorVariable:
    return _divided({"trunc": truncated_quotient, "floor": operator.floordiv, None: operator.truediv}[mode], ctx, a, b)


@lowering("_functional_assert_async.msg")
def _asserted(ctx: LoweringContext, condition: TensorVariable, message: str, x: TensorVariable) -> TensorVariable:
    ctx.require(typed(condition, "bool"), message, RuntimeError)
    return x
