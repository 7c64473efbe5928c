"""Horizontal fusion: small independent kernels share a launch, where launching would take longer than running them.

Each keeps its own code and gets a range of the work-groups. So the results do not change by a bit.
"""

from collections.abc import Sequence
from itertools import accumulate

from symcl.codegen.emit.kernel import Argument, Kernel, LocalArray, Parameter, Status
from symcl.codegen.emit.statements import Declare, If, Let, Scope, Statement
from symcl.graph.shapes.integers import total
from symcl.opt.ir.tensors import Setting, Source, Tensor
from symcl.opt.scheduling.inlining import most_arguments

_LAUNCH_CLOCKS = 16000  # that the host needs for one launch
_BYTES_IN_CLOCK, _FLOPS_IN_CLOCK = 16, 100  # of a compute unit
_LOOK_BACK = 6  # launches that a kernel may overtake
_MOST_PARTS = 8


def _clocks(kernel: Kernel, setting: Setting) -> float:
    moved = sum(setting.estimate(x.nbytes) for x in kernel.arguments if isinstance(x, Tensor))
    return max(moved / _BYTES_IN_CLOCK, setting.estimate(kernel.flops) / _FLOPS_IN_CLOCK) / setting.target.compute_units


def _can_fuse(kernel: Kernel, setting: Setting) -> bool:
    is_fixed = isinstance(kernel.work_groups, int) and kernel.index_dtype == "int32"
    return kernel.is_fusible and is_fixed and _clocks(kernel, setting) < _LAUNCH_CLOCKS


def _has_room(parts: list[Kernel], kernel: Kernel, setting: Setting) -> bool:
    arguments = sum(len(part.arguments) for part in (*parts, kernel))
    return (
        len(parts) < _MOST_PARTS and parts[0].group_size == kernel.group_size and arguments <= most_arguments(setting)
    )


def _branch(kernel: Kernel, first_group: int, parameters: dict[Argument, Parameter]) -> list[Statement]:
    """A kernel's body, after declarations that give its own names to its share of the fused kernel's."""
    starts = accumulate((array.nbytes for array in kernel.local_arrays), initial=0)
    return [
        Let("group", f"place - {first_group}"),
        *(Declare(own.name, parameters[own.argument].name, own.type) for own in kernel.parameters),
        *(
            Declare(array.name, f"(local {array.type} *)(common + {start // 32})", f"local {array.type} *const")
            for array, start in zip(kernel.local_arrays, starts, strict=False)
        ),
        *kernel.body,
    ]


def _fused(kernels: list[Kernel]) -> Kernel:
    # Work-groups start in order, so the long ones go first.
    kernels = sorted(kernels, key=lambda kernel: not kernel.groups[0].anchor)
    parameters: dict[Argument, Parameter] = {}
    starts = [0]
    for kernel in kernels:
        assert isinstance(kernel.work_groups, int)
        starts.append(starts[-1] + kernel.work_groups)
        for own in kernel.parameters:
            parameters.setdefault(own.argument, own._replace(name=f"passed{len(parameters)}"))  # no symbol's name
    body: list[Statement] = [Scope(_branch(kernels[-1], starts[-2], parameters))]
    for n in reversed(range(len(kernels) - 1)):
        body = [If(f"place < {starts[n + 1]}", _branch(kernels[n], starts[n], parameters), body)]
    local_bytes = max(sum(array.nbytes for array in kernel.local_arrays) for kernel in kernels)
    return Kernel(
        "horizontal_fusion",
        list(parameters.values()),
        [LocalArray("uint32", 8, "common", local_bytes // 32)] if local_bytes else [],
        [Let("place", "group"), *body],
        [helper for kernel in kernels for helper in kernel.helpers],
        "int32",
        starts[-1],
        kernels[0].group_size,
        [group for kernel in kernels for group in kernel.groups],
        flops=total(kernel.flops for kernel in kernels),
        options=tuple(dict.fromkeys(option for kernel in kernels for option in kernel.options)),
    )


def fuse_horizontally(sequences: Sequence[list[Kernel]], setting: Setting) -> list[Kernel]:
    """The launches for the kernels, in order. A sequence of several, as for a split reduction, stays as it is."""
    kernels = [kernel for sequence in sequences for kernel in sequence]
    is_on = setting.target.heuristics.fuses_horizontally and setting.excluding.isdisjoint({"fusion", "launch_packing"})
    # Fused kernels are rarely alike, so they cost compile time, and a device that is kept busy gains nothing.
    if not is_on or sum(_clocks(kernel, setting) for kernel in kernels) > _LAUNCH_CLOCKS * len(kernels):
        return kernels
    launches: list[list[Kernel]] = []
    open_: set[int] = set()  # the launches that others may join
    written_in: dict[Argument, int] = {}
    used_in: dict[Argument, int] = {}  # the last launch to take each
    for sequence in sequences:
        for kernel in sequence:
            can_fuse = len(sequence) == 1 and _can_fuse(kernel, setting)
            # What it overwrites has been read by then, and if that is an input, all checks have been made.
            awaited: list[Argument] = [*kernel.written, *(Status() for x in kernel.written if isinstance(x, Source))]
            earlier = [*(written_in.get(x, -1) for x in kernel.arguments), *(used_in.get(x, -1) for x in awaited)]
            ready = 1 + max(earlier, default=-1)
            places = range(max(ready, len(launches) - _LOOK_BACK), len(launches)) if can_fuse else ()
            place = next((n for n in places if n in open_ and _has_room(launches[n], kernel, setting)), len(launches))
            if place == len(launches):
                launches.append([])
                open_.update([place] * can_fuse)
            launches[place].append(kernel)
            written_in.update(dict.fromkeys(kernel.written, place))
            used_in.update({x: max(used_in.get(x, place), place) for x in kernel.arguments})
    return [parts[0] if len(parts) == 1 else _fused(parts) for parts in launches]
