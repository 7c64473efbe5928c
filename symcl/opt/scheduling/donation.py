"""Donation: an output that is computed in full, such as an optimiser's update, takes the buffer of its old value.

It is decided after fusion, and holds only where the order of the launches allows it. So it costs no kernel.
"""

from collections.abc import Iterator
from typing import NamedTuple

import networkx as nx

from symcl.opt.ir.tensors import Source, Tensor, address_of
from symcl.opt.scheduling.groups import Group
from symcl.opt.scheduling.ordering import is_small_map
from symcl.opt.scheduling.state import StageIR

_LEAST_BYTES = 2**16  # a smaller buffer is not worth an order between kernels that could share a launch


class _Donation(NamedTuple):
    """An input, and the tensor that could overwrite it."""

    source: Source
    tensor: Tensor
    writer: Group
    readers: list[Group]  # of the input, apart from the writer


def can_overwrite(group: Group, tensor: Tensor, source: Tensor, stage: StageIR) -> bool:
    """Whether the group stores each element of the tensor once, and reads the source only at that element."""
    if group.reduces or group.reduction_epilogue:
        return False
    if group.anchor:
        hook = group.anchor.epilogue_hook(stage.setting.target)
        if not hook or hook.overruns_edges or source in group.anchor.sources:
            return False
    (address,) = (member.address for member in group.members if member.tensor is tensor)
    loads = (read for member in group.members for read in member.reads if read.tensor is source)
    return all(not read.lookups and address_of(read) == address for read in loads)


def _donations(stage: StageIR) -> Iterator[_Donation]:
    heirs = {x: heir.storage for x, heir in stage.heirs.items() if stage.setting.estimate(x.nbytes) >= _LEAST_BYTES}
    readers: dict[Tensor, list[Group]] = {}
    for group in stage.graph.dag if heirs else ():
        for source in group.sources:
            readers.setdefault(source, []).append(group)
    for source, tensor in heirs.items():
        writer = stage.graph.group_of.get(tensor)
        if writer and can_overwrite(writer, tensor, source, stage):
            yield _Donation(source, tensor, writer, [x for x in readers.get(source, ()) if x is not writer])


def order_for_donation(stage: StageIR) -> None:
    """Let a writer wait for the readers of its old value, where they are about to run anyway.

    A weight's gradient and the gradient that passes through that weight can run in either order. Waiting for a distant
    reader would hold the writer's operands, and small maps would lose their places in shared launches.
    """
    dag, setting = stage.graph.dag, stage.setting
    for _, _, writer, readers in list(_donations(stage)):
        operands = {x for x in writer.sources if not isinstance(x, Source)}
        for reader in () if is_small_map(writer, setting) else readers:
            is_near = any(not operands.isdisjoint(group.sources) for group in (reader, *dag.successors(reader)))
            is_packed_last = is_small_map(reader, setting) and not dag.out_degree(reader)
            if is_near and not is_packed_last and not nx.has_path(dag, writer, reader):
                dag.add_edge(reader, writer)


def donate_inputs(stage: StageIR) -> None:
    """Give each output its donated input's buffer, if that input's other readers and all checks are launched before."""
    numbers = {group: number for number, launch in enumerate(stage.launches) for group in launch}
    group_of = stage.graph.group_of
    last_check = max((numbers[group_of[check]] for check in stage.checks if check in group_of), default=-1)
    for source, tensor, writer, readers in list(_donations(stage)):
        if all(number < numbers[writer] for number in (last_check, *map(numbers.__getitem__, readers))):
            tensor.overwrites = source
