"""Elementwise operators."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import symcl
import symcl.tensor as T
from symcl.tensor import nnet
from symcl.torch._layouts import DTYPES, Symbolic
from symcl.torch._table.rules import Call, is_float, rule, typed


def _in_result_dtype(function: Callable[..., Symbolic], call: Call, *operands: Any) -> Symbolic:
    return function(*map(call.operand, operands))


def _in_common_dtype(function: Callable[..., Symbolic], call: Call, *operands: Any) -> Symbolic:
    def example(x: Any) -> Any:
        if isinstance(x, symcl.Variable):
            return torch.empty((1,) * x.ndim, dtype=getattr(torch, x.dtype), device="meta")
        return x

    dtype = DTYPES[torch.result_type(*map(example, operands))]
    return function(*(typed(x, dtype) for x in operands))


def _whole(function: Callable[[Symbolic], Symbolic]) -> Callable[[Symbolic], Symbolic]:
    return lambda x: function(x) if is_float(x.dtype) else x


def _scaled(x: Symbolic, factor: Symbolic) -> Symbolic:
    if isinstance(factor, symcl.Constant) and not factor.ndim and factor.data == 1:
        return x
    return x & factor if x.dtype == "bool" else x * factor


def _add(a: Symbolic, b: Symbolic, alpha: Symbolic) -> Symbolic:
    return a | _scaled(b, alpha) if a.dtype == "bool" else a + _scaled(b, alpha)


def _rounds_down(a: Symbolic, b: Symbolic) -> Symbolic:
    """Where the floor of a quotient of integers is not its truncation. The least integer has no absolute value."""
    return T.neq(a % b, 0) & T.neq(a < 0, b < 0)


def truncated_quotient(a: Symbolic, b: Symbolic) -> Symbolic:
    """`a / b`, rounded towards zero."""
    return T.trunc(a / b) if is_float(a.dtype) else a // b + typed(_rounds_down(a, b), a.dtype)


def _fmod(a: Symbolic, b: Symbolic) -> Symbolic:
    if not is_float(a.dtype):
        return T.switch(_rounds_down(a, b), a % b - b, a % b)
    size = abs(a) % abs(b)
    return T.switch(a < 0, -size, T.switch(T.eq(a, 0) & T.eq(size, 0), a, size))


def _divided(function: Callable[[Symbolic, Symbolic], Symbolic], call: Call, a: Any, b: Any) -> Symbolic:
    a, b = call.operand(a), call.operand(b)
    if not is_float(b.dtype) and not (isinstance(b, symcl.Constant) and b.data.all()):
        call.require(T.neq(b, 0), "ZeroDivisionError: an integer was divided by zero.", RuntimeError)
        b = b + typed(T.eq(b, 0), b.dtype)
    return function(a, b)


def _lerp(start: Symbolic, end: Symbolic, weight: Symbolic) -> Symbolic:
    # From the nearer end, so that weights 0 and 1 are exact.
    return T.switch(abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


def _hypot(a: Symbolic, b: Symbolic) -> Symbolic:
    large, small = T.maximum(abs(a), abs(b)), T.minimum(abs(a), abs(b))
    size = large * T.sqrt(1 + T.sqr(T.switch(T.eq(large, 0), 0, small / large)))
    return T.switch(T.isinf(a) | T.isinf(b), typed(np.inf, a.dtype), size)


def _rounded_operand(call: Call, x: Any) -> Symbolic:
    """The CPU first rounds a number to a float16 tensor's dtype, which moves a remainder or a power far."""
    is_number = not isinstance(x, symcl.Variable)
    return call.operand(typed(x, call.dtype).data if is_number else typed(x, call.dtype))


def _power(call: Call, base: Any, exponent: Any) -> Symbolic:
    base, exponent = (_rounded_operand(call, x) for x in (base, exponent))
    return base | ~exponent if base.dtype == "bool" else base**exponent


def _left_over(function: Callable[[Symbolic, Symbolic], Symbolic], call: Call, a: Any, b: Any) -> Symbolic:
    return _divided(function, call, _rounded_operand(call, a), _rounded_operand(call, b))


_SAME_NAMES = "cos cosh erf erfc erfinv exp exp2 expm1 log log10 log1p log2 neg sin sinh sqrt tan tanh"
_FUNCTIONS: dict[str, Callable[..., Symbolic]] = {
    **{name: getattr(T, name) for name in _SAME_NAMES.split()},
    **{f"a{name}": getattr(T, f"arc{name}") for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh", "tan2")},
    **{name: _whole(getattr(T, name)) for name in ("ceil", "floor", "trunc")},
    "round": _whole(T.round_half_to_even),
    "abs": abs,
    "sign": lambda x: x if x.dtype == "bool" else typed(x > 0, x.dtype) - typed(x < 0, x.dtype),
    "reciprocal": T.inv,
    "rsqrt": lambda x: T.inv(T.sqrt(x)),
    "lgamma": T.gammaln,
    "digamma": T.psi,
    "hypot": _hypot,
    "hardshrink_backward softshrink_backward": lambda gradient, x, limit: T.switch(abs(x) <= limit, 0, gradient),
    "sigmoid": nnet.sigmoid,
    "silu": nnet.silu,
    "relu": lambda x: nnet.relu(x, grad_at_zero=0) if is_float(x.dtype) else T.maximum(x, 0),
    "threshold_backward": lambda gradient, x, threshold: T.switch(x <= threshold, 0, gradient),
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
_ARITHMETIC: dict[str, Callable[..., Symbolic]] = {
    "add.Tensor add.Scalar": _add,
    "sub.Tensor sub.Scalar": lambda a, b, alpha: a - _scaled(b, alpha),
    "rsub.Tensor rsub.Scalar": lambda a, b, alpha: b - _scaled(a, alpha),
    "mul.Tensor mul.Scalar": _scaled,
    "div.Tensor div.Scalar": operator.truediv,
    "addcmul": lambda x, a, b, value: x + _scaled(a, value) * b,
    "addcdiv": lambda x, a, b, value: x + _scaled(a, value) / b,
    "lerp.Scalar lerp.Tensor": _lerp,
}
_LOGIC: dict[str, Any] = {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert}

for _names, _function in _FUNCTIONS.items():
    rule(_names)(partial(_in_result_dtype, _function))
for _names, _function in _ARITHMETIC.items():
    rule(_names, passes_numbers=True)(partial(_in_result_dtype, _function))
for _name, _function in _LOGIC.items():
    rule(f"logical_{_name}")(partial(_in_result_dtype, _function))
for _name, _function in {"eq": T.eq, "ne": T.neq, "lt": T.lt, "le": T.le, "gt": T.gt, "ge": T.ge}.items():
    rule(f"{_name}.Tensor {_name}.Scalar")(partial(_in_common_dtype, _function))

rule("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar")(_power)
rule("fmod.Tensor fmod.Scalar")(partial(_left_over, _fmod))
rule("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")(partial(_left_over, operator.mod))
rule("floor_divide")(partial(_divided, operator.floordiv))
rule("isnan")(lambda call, x: T.isnan(x))
rule("signbit")(lambda call, x: (x < 0) | (T.inv(x) < 0) if is_float(x.dtype) else x < 0)
rule("isinf")(lambda call, x: T.isinf(x))
rule("gelu")(lambda call, x, approximate: nnet.gelu(call.operand(x), approximate))
rule("where.self")(lambda call, mask, a, b: T.switch(mask, typed(a, call.dtype), typed(b, call.dtype)))
rule("masked_fill.Scalar masked_fill.Tensor")(lambda call, x, mask, value: T.switch(mask, typed(value, call.dtype), x))
rule("clamp_min clamp_min.Tensor")(partial(_in_result_dtype, T.maximum))
rule("clamp_max clamp_max.Tensor")(partial(_in_result_dtype, T.minimum))


@rule("clamp clamp.Tensor")
def _clamp(call: Call, x: Symbolic, low: Any, high: Any) -> Symbolic:
    x = call.operand(x) if low is None else T.maximum(call.operand(x), call.operand(low))
    return x if high is None else T.minimum(x, call.operand(high))


@rule("polygamma")
def _polygamma(call: Call, order: int, x: Symbolic) -> Symbolic:
    x = call.operand(x)
    point = x.type()
    result = T.psi(point)
    for _ in range(order):
        result = symcl.grad(result.sum(), point)
    return symcl.clone(result, replace={point: x})


@rule("div.Tensor_mode div.Scalar_mode")
def _rounded_quotient(call: Call, a: Any, b: Any, mode: str | None) -> Symbolic:
    return _divided({"trunc": truncated_quotient, "floor": operator.floordiv, None: operator.truediv}[mode], call, a, b)


@rule("_functional_assert_async.msg")
def _asserted(call: Call, condition: Symbolic, message: str, x: Symbolic) -> Symbolic:
    call.require(typed(condition, "bool"), message, RuntimeError)
    return x
