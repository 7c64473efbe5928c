"""ATen's operator overloads: looking them up by name, and finding an operator's in-place and functional forms."""

from functools import cache

import torch

from symcl.torch._aten import private
from symcl.torch._aten.private import Operator

aten = torch.ops.aten


def overloads(names: str) -> list[Operator]:
    """The operators in a text such as "relu add.Tensor"."""
    parts = [name.partition(".") for name in names.split()]
    return [getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in parts]


def _signature(operator: Operator) -> list[tuple[str, str]]:
    return [(x.name, str(x.type)) for x in private.schema(operator).arguments if not x.is_out]


def _sibling(operator: Operator, name: str) -> Operator | None:
    """The overload of another name that has the same arguments, and no `out`."""
    packet, wanted = getattr(aten, name, None), [kind for _, kind in _signature(operator)]
    for other in [getattr(packet, overload) for overload in packet.overloads()] if packet is not None else ():
        has_out = any(x.is_out for x in private.schema(other).arguments)
        if not has_out and [kind for _, kind in _signature(other)] == wanted:
            return other
    return None


def in_place_form(operator: Operator) -> Operator | None:
    """The in-place form of a functional operator."""
    return _sibling(operator, private.schema(operator).name.removeprefix("aten::") + "_")


@cache
def functional_form(operator: Operator) -> Operator | None:
    """The functional form of an in-place or `out=` operator."""
    schema = private.schema(operator)
    if operator.namespace != "aten" or not schema.is_mutable:
        return None
    name = schema.name.removeprefix("aten::")
    return _sibling(operator, name if any(x.is_out for x in schema.arguments) else name.removesuffix("_"))
