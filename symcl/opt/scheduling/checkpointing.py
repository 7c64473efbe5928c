"""Automatic activation checkpointing: an activation that a weight gradient needs is computed again, rather than kept.

It applies only where the activation's inputs are kept anyway, for its own gradient. The copy then joins the
kernel of that gradient, so it costs one more store and no load.
"""

from dataclasses import replace
from typing import NamedTuple

from symcl.graph.traversal import postorder
from symcl.opt.ir.expansion import Expander
from symcl.opt.ir.tensors import Map, Tensor
from symcl.opt.ir.values import Checked, Read, Value, reads
from symcl.opt.scheduling.groups import Group, Member
from symcl.opt.scheduling.state import StageIR

_LEAST_TOTAL = 2**31  # bytes of temporaries that wait for the backward pass; fewer are worth no time at all
_LEAST_BYTES = 2**22  # of one activation
_LEAST_WAIT = 8  # kernels on the longest path between an activation and a reader, for that to count as late
_MOST_DELAY = 4  # of the same, by which the copy may hold up its reader


class _Candidate(NamedTuple):
    """An activation, its late readers, and the late reader of its input that the copy comes after."""

    activation: Map
    readers: list[Group]
    gradient: Tensor


def _candidates(stage: StageIR) -> list[_Candidate]:
    groups, estimate, wanted = stage.groups, stage.setting.estimate, stage.wanted
    depth: dict[Tensor, int] = {}
    readers: dict[Tensor, list[Tensor]] = {}
    for tensor, group in groups.items():
        depth[tensor] = 1 + max((depth.get(source, 0) for source in group.sources), default=0)
        for source in group.sources:
            readers.setdefault(source, []).append(tensor)
    late = {x: [r for r in readers.get(x, ()) if depth[r] - depth[x] >= _LEAST_WAIT] for x in groups}
    if sum(estimate(x.nbytes) for x in groups if late[x]) < min(_LEAST_TOTAL, stage.setting.target.max_allocation):
        return []
    found = []
    for tensor, group in groups.items():
        size = estimate(tensor.nbytes)
        if not isinstance(tensor, Map) or not late[tensor] or size < _LEAST_BYTES or tensor in wanted:
            continue
        large = [x for x in group.sources if 4 * estimate(x.nbytes) > size]
        is_plain = not any(isinstance(value, Checked) for value in group.members[0].values)
        if not (large and is_plain) or not all(_only_multiplies(groups[r]) for r in late[tensor]):
            continue
        limit = min(map(depth.__getitem__, late[tensor])) + _MOST_DELAY
        others = (x for x in late.get(large[0], ()) if depth[x] <= limit and not groups[x].anchor)
        if gradient := next((x for x in others if set(large) <= set(groups[x].sources)), None):
            found.append(_Candidate(tensor, [groups[reader] for reader in late[tensor]], gradient))
    return found


def _only_multiplies(group: Group) -> bool:
    """A copy may round differently, which a comparison would notice and a matmul does not."""
    return group.anchor is not None and group.anchor.uses_matrix_instructions


def _redirect(reader: Tensor, old: Tensor, new: Tensor) -> None:
    moved: dict[Value, Value] = {
        x: Read(x.dtype, new, x.position, x.mask, x.lookups) for x in reads(reader.bodies) if x.tensor is old
    }
    reader.rewrite(Expander(replacements=moved))


def checkpoint_activations(stage: StageIR) -> None:
    """Give late matmuls copies of their activations, where a stage keeps so much that memory counts."""
    candidates, groups = _candidates(stage), stage.groups

    def predecessors(tensor: Tensor) -> list[Tensor]:
        return [x for x in groups[tensor].predecessors if x in groups]

    # No reader that is made to wait may lead to a gradient that any waits for, or there could be a cycle.
    needed_first = set(postorder([each.gradient for each in candidates], predecessors))
    copies: dict[Tensor, list[Tensor]] = {}
    for activation, readers, gradient in candidates:
        if needed_first.isdisjoint(reader.anchor for reader in readers):
            (member,) = groups[activation].members
            assert member.body
            copy = replace(activation, body=member.body)
            groups[copy] = Group(copy.shape, (), [Member(copy, member.address, member.body)], after=[gradient])
            copies.setdefault(gradient, []).append(copy)
            for reader in readers:
                _redirect(reader.tensors[0], activation, copy)
    if copies:
        order = postorder([x for tensor in groups for x in (tensor, *copies.get(tensor, ()))], predecessors)
        stage.groups = {tensor: groups[tensor] for tensor in order}
        stage.tensors = [*(x for x in stage.tensors if x not in groups), *order]
