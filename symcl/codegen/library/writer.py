"""What all library kernels share: their parameters, and the loop over their items."""

from collections.abc import Sequence

from symcl.codegen.emit.grids import largest_group
from symcl.codegen.emit.kernel import Kernel
from symcl.codegen.emit.statements import For, If, Let, Statement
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

    def finish(self, kind: str, work: Sequence[Statement]) -> list[Kernel]:
        """The kernel that does the work for each item `i`."""
        call, setting = self._call, self._writer.setting
        body: list[Statement]
        if self._writer.heuristics.serial_work_groups:
            elements_in_item = max(setting.estimate(call.size) // setting.estimate(call.items), 1)
            size, span = 1, max(_SERIAL_ELEMENTS // elements_in_item, 1)
            body = [For("i", f"group * {span}", f"min(group * {span} + {span}, items)", work)]
        else:
            size = span = largest_group(setting, 128)
            body = [Let("i", f"group * {span} + item"), If("i < items", work)]
        work_groups = ceiling_divide(call.items, span)
        return [self._writer.finish(kind, [self._group], body, work_groups, size, is_fusible=False)]
