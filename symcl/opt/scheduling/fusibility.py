"""The legality and profitability of a fusion, with the reason for each refusal."""

from dataclasses import replace

from symcl.graph.shapes.integers import coefficient_of, symbol_of
from symcl.opt.ir.anchors import EpilogueHook
from symcl.opt.ir.strides import stride_estimate
from symcl.opt.ir.tensors import Setting, address_of, axes_of
from symcl.opt.ir.values import Checked
from symcl.opt.scheduling.groups import CACHED, CPU_LARGE, MOST_VALUES, Group
from symcl.opt.scheduling.inlining import most_arguments

_CACHE_LINE = 16  # elements


def why_not_fused(group: Group, setting: Setting, more_arguments: int = 0) -> str:
    """What `explain` says against a fused group, or nothing if it is fine."""
    hook = group.anchor.epilogue_hook(setting.target) if group.anchor else None
    return _illegal(group, hook, setting, more_arguments) or _unprofitable(group, hook, setting)


def _illegal(group: Group, hook: EpilogueHook | None, setting: Setting, more_arguments: int) -> str:
    own = {member.tensor: member for member in group.members}
    for member in group.members:
        for read in member.reads:
            if read.tensor in own and (read.lookups or address_of(read) != own[read.tensor].address):
                return "one reads the other at different positions"
    if len(own) + len(group.sources) + len(group.sizes) + more_arguments > most_arguments(setting):
        return "the kernel would have too many arguments"
    values = {value for member in group.members for value in member.values}
    if len(values) > ((hook and hook.most_values) or MOST_VALUES):
        return "the kernel would grow too large"
    if hook and hook.overruns_edges and any(isinstance(value, Checked) for value in values):
        return "it would check indices past the edge of a tile"
    return ""


def _unprofitable(group: Group, hook: EpilogueHook | None, setting: Setting) -> str:
    if group.reduces and max(group.pass_numbers().values()) > 0 and not group.takes_whole_rows(setting):
        return "the reduction is spread over many work-groups, so its result comes too late"
    if hook and not hook.is_in_memory_order:
        return "the matmul's results do not come in their order in memory"
    is_out_of_order = _scatters_stores if setting.target.heuristics.has_prefetcher else _crosses_three_orders
    if is_out_of_order(group, setting):
        return "it would write memory out of order"
    if hook and hook.needs_contiguous_loads and _scatters_epilogue(group, hook, setting):
        return "the matmul's epilogue would go through memory out of order"
    return ""


def _scatters_epilogue(group: Group, hook: EpilogueHook, setting: Setting) -> bool:
    """Whether neighbouring columns lie far apart in a large array."""
    axes = axes_of(group.shape)
    inner = [axis for axis in group.axes if axis in map(axes.__getitem__, hook.n_axes)]
    column = min(inner, key=lambda axis: stride_estimate(group.members[0].address, axis, setting), default=0)
    hidden = () if hook.needs_contiguous_stores else group.tensors
    large = [place for x, place in group.accesses() if x not in hidden and setting.estimate(x.size) > CACHED]
    return column != 0 and any(stride_estimate(address, column, setting) > 1 for address in large)


def _crosses_three_orders(group: Group, setting: Setting) -> bool:
    """Whether a map copies an array to two other layouts. A patch of work-items can follow only two in all."""
    copies = [m for m in group.members if m.tensor.materialised and setting.estimate(m.tensor.size) > CACHED]
    if group.anchor or group.reduces or len(copies) < 2:
        return False
    whole = {address for tensor, address in group.accesses() if tensor.size == copies[0].tensor.size}
    inner = {axis for address in whole for axis in group.axes if coefficient_of(address, symbol_of(axis)) == 1}
    return len(inner) > 2


def _scatters_stores(group: Group, setting: Setting) -> bool:
    """Whether a large result would take a cache line for each element. A map of its own goes in strips instead."""
    copies = [m for m in group.members if m.tensor.materialised and setting.estimate(m.tensor.size) >= CPU_LARGE]
    if not (copies and group.axes and (group.anchor or group.reduces)):
        return False
    if group.anchor:
        inner = min(group.axes, key=lambda axis: stride_estimate(group.members[0].address, axis, setting))
    else:
        inner = replace(group, members=[m for m in group.members if m.reducer]).memory_order(setting)[-1]
    return any(stride_estimate(member.address, inner, setting) >= _CACHE_LINE for member in copies)
