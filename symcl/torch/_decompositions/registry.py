"""The registry of decompositions, and the helpers that they share."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from symcl.torch._aten.dtypes import COMPUTE_DTYPES
from symcl.torch._aten.operators import overloads
from symcl.torch._aten.private import Operator, decompositions, hidden_from_dynamo

aten = torch.ops.aten
_Function = TypeVar("_Function", bound=Callable[..., object])

DECOMPOSITIONS: dict[Operator, Callable[..., object]] = {}


_library = torch.library.Library("aten", "IMPL")


def decomposition(names: str) -> Callable[[_Function], _Function]:
    """Register a function as the decomposition of each of the operators. It may decline with NotImplemented."""

    def add(function: _Function) -> _Function:
        DECOMPOSITIONS.update(dict.fromkeys(overloads(names), function))
        return function

    return add


def above_autograd(name: str) -> Callable[[_Function], _Function]:
    """Replace an operator that PyTorch defines in terms of others, whose gradients autograd then finds."""

    def add(function: _Function) -> _Function:
        for key in ("AutogradPrivateUse1", "PrivateUse1"):
            _library.impl(name, hidden_from_dynamo(function), key)
        return function

    return add


def required(x: Tensor, condition: Tensor, message: str) -> Tensor:
    """`x`, whose use raises RuntimeError unless the condition holds everywhere. This does not wait for the device."""
    return aten._functional_assert_async.msg(condition, message, x)


def wide(x: Tensor) -> Tensor:
    """A tensor in the dtype that PyTorch computes with."""
    return x.to(COMPUTE_DTYPES[x.dtype]) if x.dtype in COMPUTE_DTYPES else x


@cache
def pytorch_decomposition(operator: Operator) -> Callable[..., Any]:
    """PyTorch's own decomposition of an operator."""
    return dict(decompositions())[operator]


def with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    """`x` plus the bias, if there is one."""
    return x if bias is None else x + bias
