"""Operators that `ocl` lacks: an error, or on request a reported run on the host."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from symcl.errors import SymclWarning
from symcl.torch import _memory, _private
from symcl.torch._arguments import flattened, mapped, queue_of
from symcl.torch._recording import in_schema_order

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


def run_missing(operator: _private.Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Raise, or run the operator on copies on the host."""
    name = str(operator)
    if not _reports:
        raise NotImplementedError(
            f"symcl has no {name} for ocl tensors. To run it on the CPU, call it under "
            "`with symcl.torch.host_fallback():`."
        )
    queue = queue_of(args, kwargs)
    queue.flush()
    copies: dict[int, torch.Tensor] = {}

    def to_host(x: Any) -> Any:
        if isinstance(x, torch.Tensor) and _memory.is_ours(x):
            return copies.setdefault(id(x), _memory.download(x).clone())
        return torch.device("cpu") if isinstance(x, torch.device) else x

    results = operator(*mapped(to_host, args), **{key: mapped(to_host, value) for key, value in kwargs.items()})
    written = {}
    for argument, value in zip(_private.schema(operator).arguments, in_schema_order(operator, args, kwargs)):
        if argument.alias_info is not None and argument.alias_info.is_write:
            for x in flattened(value):
                if id(x) in copies:
                    written[id(copies[id(x)])] = _memory.resize(x, copies[id(x)].shape).copy_(copies[id(x)])
    is_new = name not in _reports[-1]
    for report in _reports:
        report[name] = report.get(name, 0) + 1
    if is_new:
        warnings.warn(f"symcl has no {name} for ocl tensors, so it ran on the CPU.", SymclWarning, stacklevel=4)

    def to_device(x: Any) -> Any:
        if id(x) in written:
            return written[id(x)]
        return _memory.upload(queue, x) if isinstance(x, torch.Tensor) else x

    return mapped(to_device, results)
