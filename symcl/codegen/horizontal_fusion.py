"""Lets small independent kernels share launches, where launching them would take longer than running them.

Each keeps its own code and gets a range of the work-groups. So the results do not change by a bit.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from symcl.codegen.emit.kernel import Kernel, Status
from symcl.graph.shapes.integers import total
from symcl.opt.ir.tensors import Setting, Tensor
from symcl.opt.scheduling.inlining import most_arguments

_LAUNCH_CLOCKS = 16000  # that the host needs for one launch
_BYTES_IN_CLOCK, _FLOPS_IN_CLOCK = 16, 100  # of a compute unit
_LOOK_BACK = 6  # launches that a kernel may overtake
_MOST_PARTS = 8


def _clocks(kernel: Kernel, setting: Setting) -> float:
    moved = sum(setting.estimate(x.nbytes) for x in kernel.arguments if isinstance(x, Tensor))
    return max(moved / _BYTES_IN_CLOCK, setting.estimate(kernel.flops) / _FLOPS_IN_CLOCK) / setting.target.compute_units


def _can_share(kernel: Kernel, setting: Setting) -> bool:
    is_fixed = isinstance(kernel.work_groups, int) and kernel.index_dtype == "int32"
    return kernel.body is not None and is_fixed and _clocks(kernel, setting) < _LAUNCH_CLOCKS


def _has_room(parts: list[Kernel], kernel: Kernel, setting: Setting) -> bool:
    arguments = sum(len(part.arguments) for part in (*parts, kernel))
    return (
        len(parts) < _MOST_PARTS and parts[0].group_size == kernel.group_size and arguments <= most_arguments(setting)
    )


def _joined(kernels: list[Kernel]) -> Kernel:
    # Work-groups start in order, so the long ones go first.
    kernels = sorted(kernels, key=lambda kernel: not kernel.groups[0].anchor)
    declarations: dict[Any, str] = {}
    parts, first, local_bytes = [], 0, 0
    for kernel in kernels:
        body = kernel.body
        assert body is not None and isinstance(kernel.work_groups, int)
        for argument, parameter in zip(kernel.arguments, body.parameters, strict=True):
            declaration = parameter.rsplit(" ", 1)[0] if not isinstance(argument, Status) else "global int *"
            declarations.setdefault(argument, f"{declaration} passed{len(declarations)}")  # no symbol has this name
        names = [declarations[argument].rsplit(" ", 1)[1] for argument in kernel.arguments]
        starts = list(accumulate((array.nbytes for array in body.local_arrays), initial=0))
        parts.append(
            {
                "first": first,
                "end": (first := first + kernel.work_groups),
                "arguments": list(zip(body.parameters, names, strict=True)),
                "local_arrays": list(zip(body.local_arrays, starts, strict=False)),
                "statements": body.statements(),
            }
        )
        local_bytes = max(local_bytes, starts[-1])
    context = {"parameters": declarations.values(), "offsets": (), "local_arrays": (), "is_cpu": False}
    context |= {"group_size": kernels[0].group_size, "parts": parts, "local_bytes": local_bytes}
    return Kernel(
        "shared",
        context,
        tuple(dict.fromkeys(definition for kernel in kernels for definition in kernel.support)),
        list(declarations),
        [tensor for kernel in kernels for tensor in kernel.written],
        "int32",
        first,
        kernels[0].group_size,
        [group for kernel in kernels for group in kernel.groups],
        total(kernel.flops for kernel in kernels),
        tuple(dict.fromkeys(option for kernel in kernels for option in kernel.options)),
    )


def share_launches(sequences: Sequence[list[Kernel]], setting: Setting) -> list[Kernel]:
    """The launches for the kernels, in order. A sequence of several, as for a sum in parts, stays as it is."""
    kernels = [kernel for sequence in sequences for kernel in sequence]
    is_off = setting.target.is_cpu or not setting.excluding.isdisjoint({"fusion", "launch_packing"})
    # Shared kernels are rarely alike, so they cost compile time, and a device that is kept busy gains nothing.
    if is_off or sum(_clocks(kernel, setting) for kernel in kernels) > _LAUNCH_CLOCKS * len(kernels):
        return kernels
    launches: list[list[Kernel]] = []
    hosts: set[int] = set()
    written_in: dict[Any, int] = {}
    for sequence in sequences:
        for kernel in sequence:
            shares = len(sequence) == 1 and _can_share(kernel, setting)
            ready = 1 + max((written_in.get(argument, -1) for argument in kernel.arguments), default=-1)
            places = range(max(ready, len(launches) - _LOOK_BACK), len(launches)) if shares else ()
            place = next((n for n in places if n in hosts and _has_room(launches[n], kernel, setting)), len(launches))
            if place == len(launches):
                launches.append([])
                hosts.update([place] * shares)
            launches[place].append(kernel)
            written_in.update(dict.fromkeys(kernel.written, place))
    return [parts[0] if len(parts) == 1 else _joined(parts) for parts in launches]
