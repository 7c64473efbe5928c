"""The segment sum, with which a scatter adds its sorted writes."""

from symcl.codegen.emit.generators import generates
from symcl.codegen.emit.kernel import Kernel
from symcl.codegen.emit.statements import Assign, For, Let
from symcl.codegen.library.compensated_sum import CompensatedSum
from symcl.codegen.library.writer import LibraryWriter
from symcl.opt.ir.library import SegmentSum
from symcl.opt.ir.tensors import Setting
from symcl.opt.scheduling.groups import Group


@generates(SegmentSum)
def _segment_sum(call: SegmentSum, group: Group, setting: Setting) -> list[Kernel]:
    writer, total = LibraryWriter(call, group, setting), CompensatedSum(call.dtype)
    starts, order, values = (writer.arrays[name] for name in ("starts", "order", "values"))
    term = f"{values}[(index_t){order}[place] * inner + column]"
    work = [
        Let("segment", "i / inner"),
        Let("column", "i % inner"),
        *total.declare(),
        For("place", f"{starts}[segment]", f"{starts}[segment + 1]", total.add(term, "place")),
        *total.read(),
        Assign(f"{writer.result}[i]", "sum"),
    ]
    return writer.finish("segment_sum", work)
