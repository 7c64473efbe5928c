"""The host fallback. An operator that `ocl` lacks raises an error, or on request runs on the CPU and is reported."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from symcl.errors import SymclWarning
from symcl.torch._aten import private
from symcl.torch._aten.arguments import flattened, in_schema_order, mapped
from symcl.torch._aten.private import Operator
from symcl.torch._lazy import memory
from symcl.torch._lazy.signatures import state_of

_reports: list[dict[str, int]] = []  # one for each open `host_fallback`


@contextmanager
def host_fallback() -> Iterator[dict[str, int]]:
    """Within this block, on any thread, an operator that `ocl` lacks runs on the CPU and warns once.

    Yields a dict that counts those calls by the operator's name.
    """
    report: dict[str, int] = {}
    _reports.append(report)
    try:
        yield report
    finally:
        _reports[:] = [other for other in _reports if other is not report]


def run_missing(operator: Operator, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Raise, or run the operator on copies on the host."""
    name = str(operator)
    if not _reports:
        raise NotImplementedError(
            f"symcl has no {name} for ocl tensors. To run it on the CPU, call it under "
            "`with symcl.torch.host_fallback():`."
        )
    state = state_of(args, kwargs)
    state.flush()
    copies: dict[int, torch.Tensor] = {}

    def to_host(x: object) -> object:
        if isinstance(x, torch.Tensor) and memory.is_ours(x):
            return copies.setdefault(id(x), memory.download(x).clone())
        return torch.device("cpu") if isinstance(x, torch.device) else x

    results = operator(*mapped(to_host, args), **{key: mapped(to_host, value) for key, value in kwargs.items()})
    written = {}
    for argument, value in zip(private.schema(operator).arguments, in_schema_order(operator, args, kwargs)):
        if argument.alias_info is not None and argument.alias_info.is_write:
            for x in flattened(value):
                if id(x) in copies:
                    written[id(copies[id(x)])] = memory.resize(x, copies[id(x)].shape).copy_(copies[id(x)])
    is_new = name not in _reports[-1]
    for report in _reports:
        report[name] = report.get(name, 0) + 1
    if is_new:
        warnings.warn(f"symcl has no {name} for ocl tensors, so it ran on the CPU.", SymclWarning, stacklevel=4)

    def to_device(x: object) -> object:
        if id(x) in written:
            return written[id(x)]
        return memory.upload(state, x) if isinstance(x, torch.Tensor) else x

    return mapped(to_device, results)
