"""The builder of library kernels, which gives each its parameters and the loop over its items."""

from collections.abc import Sequence

from symcl.codegen.emit.grids import largest_group
from symcl.codegen.emit.kernel import Kernel, LocalArray
from symcl.codegen.emit.statements import Assign, Barrier, Comment, Declare, For, If, Let, Statement
from symcl.codegen.emit.writer import KernelWriter
from symcl.graph.shapes.integers import ceiling_divide
from symcl.opt.ir.library import LibraryCall
from symcl.opt.ir.tensors import Setting
from symcl.opt.scheduling.groups import Group

_SERIAL_ELEMENTS = 1024  # of the result, for each serial work-group


class LibraryWriter:
    """A library kernel under construction. Each of the call's sizes is a parameter, so that one text serves many."""

    def __init__(self, call: LibraryCall, group: Group, setting: Setting) -> None:
        self._call, self._group, self._writer = call, group, KernelWriter(setting)
        self.arrays = {name: self._writer.buffer(tensor) for name, tensor in call.arrays.items()}
        for name, value in {**call.sizes, "items": call.items}.items():
            self._writer.covers(value)
            self._writer.size(name, value)
        self.result = self._writer.buffer(call, writes=True)

    def finish(self, kind: str, work: Sequence[Statement], carried: Sequence[Statement] = ()) -> list[Kernel]:
        """The kernel that does the work for each item `i`. A serial work-group keeps the `carried` variables."""
        call, setting = self._call, self._writer.setting
        body: list[Statement]
        if self._writer.heuristics.serial_work_groups:
            elements_in_item = max(setting.estimate(call.size) // setting.estimate(call.items), 1)
            size, span = 1, max(_SERIAL_ELEMENTS // elements_in_item, 1)
            body = [*carried, For("i", f"group * {span}", f"min(group * {span} + {span}, items)", work)]
        else:
            size = span = largest_group(setting, 128)
            body = [Let("i", f"group * {span} + item"), If("i < items", work)]
        work_groups = ceiling_divide(call.items, span)
        return [self._writer.finish(kind, [self._group], body, work_groups, size, is_fusible=False)]

    def finish_in_teams(
        self, kind: str, team: int, share: Sequence[Statement], count: str, work: Sequence[Statement]
    ) -> list[Kernel]:
        """The kernel in which each `member` of a team does its share of item `i`, and one of them then the work.

        The work sees the `total` of the members' counts.
        """
        size = largest_group(self._writer.setting, 128)
        add = For("mate", "item", f"item + {team}", [Assign("total", "counts[mate]", "+")])
        body = [
            Comment("Spare teams repeat the last item, since all must reach the barrier."),
            Let("slot", f"group * {size // team} + item / {team}"),
            Let("member", f"item % {team}"),
            Let("i", "min(slot, items - 1)"),
            *share,
            Assign("counts[item]", count),
            Barrier(),
            If("member == 0 && slot == i", [Declare("total", "0"), add, *work]),
        ]
        work_groups, counts = ceiling_divide(self._call.items, size // team), LocalArray("int32", 1, "counts", size)
        return [self._writer.finish(kind, [self._group], body, work_groups, size, [counts], is_fusible=False)]
