"""Passes that decide when a group runs at all: loop-invariant code motion and dead code elimination."""

from symcl.opt.scheduling.state import StageIR


def hoist_invariant_groups(stage: StageIR) -> None:
    """Mark the groups of a loop's body that only its first step needs to run.

    The graph's own invariants have left the loop already. These are lowering's, such as a packed weight.
    """
    if stage.changing is None:
        return
    changing = {*stage.changing, *stage.results, *(x.overwrites for x in stage.groups if x.overwrites)}
    for tensor, group in stage.groups.items():
        if tensor in changing or not changing.isdisjoint(group.sources):
            changing.add(tensor)
        else:
            group.runs_once = True


def drop_dead_groups(stage: StageIR) -> None:
    """Drop what nothing reads. Inlining may have shown that a tensor's only read lies outside its mask."""
    needed = stage.wanted
    for tensor in reversed(stage.groups):
        if tensor in needed:
            needed.update(stage.groups[tensor].sources)
    stage.groups = {tensor: group for tensor, group in stage.groups.items() if tensor in needed}
