"""Kernels for updates in place, which write each element that changes exactly once."""

from collections.abc import Callable, Sequence
from functools import partial

from symcl.codegen.emit.block import Block
from symcl.codegen.emit.generators import generates
from symcl.codegen.emit.grids import largest_group
from symcl.codegen.emit.indices import Indices
from symcl.codegen.emit.kernel import Kernel
from symcl.codegen.emit.space import IterationSpace
from symcl.codegen.emit.statements import Assign, Comment, Declare, For, If, Let, Statement, While
from symcl.codegen.emit.writer import KernelWriter
from symcl.codegen.pointwise.maps import pointwise_kernel
from symcl.codegen.reduction import states
from symcl.graph.dtypes import is_float, widened_dtype
from symcl.graph.shapes.integers import Integer, index, product, substitute, unflatten
from symcl.opt.ir.expansion import Binding, bind
from symcl.opt.ir.reducers import DoubleWordSum, Fold
from symcl.opt.ir.strides import stride_estimate
from symcl.opt.ir.tensors import Setting, address_of, integers_in
from symcl.opt.ir.updates import SortedWrites, Update, written
from symcl.opt.ir.values import Value, convert, walk
from symcl.opt.scheduling.groups import Group


def _in_memory_order(update: Update, axes: Sequence[Integer], setting: Setting) -> list[Integer]:
    """The axes from outermost. Those that only a look-up follows have no order in memory, and come first."""
    address = address_of(update.target)
    return sorted((axis for axis in axes if axis != 0), key=lambda i: -(stride_estimate(address, i, setting) or 2**62))


def _write(update: Update, block: Block, value: Value) -> list[Statement]:
    block.store_at(update.target, block.evaluate(written(update.target, value, update.add)))
    return block.take()


class _SortedWriter:
    """The code of a scatter. Of the sorted writes to one target, the last does the work of all."""

    def __init__(self, update: Update, writes: SortedWrites, writer: KernelWriter) -> None:
        self._update, self._writer = update, writer
        shape = update.region[: writes.rank]
        self.slot = index("slot", product(shape))
        self._count = Indices(writer).text(product(shape))
        self._write = bind(update.loop_indices[: writes.rank], unflatten(index("number", product(shape)), shape))
        self._keys, self._order = writer.buffer(writes.keys), writer.buffer(writes.order)

    def _key(self, slot: str) -> str:
        return f"{self._keys}[{self._order}[{slot}]]"

    def _find_first(self) -> list[Statement]:
        """Sets `low` to the target's first write. A loop with known bounds can then load ahead."""
        halve = If(f"{self._key('middle')} < key", [Assign("low", "middle + 1")], [Assign("high", "middle")])
        search = While("low < high", [Let("middle", "low + (high - low) / 2"), halve])
        return [Declare("low", "0"), Declare("high", "slot - 1"), search]

    def _sum(self, block_at: Callable[[], Block]) -> list[Statement]:
        """The addition of all the target's values, in their order."""
        update, dtype = self._update, widened_dtype(self._update.dtype)
        reducer = DoubleWordSum(dtype) if is_float(dtype) else Fold(dtype, "add")
        outer, inner = block_at(), block_at()
        state = [outer.variable(dtype, outer.evaluate(start), per_lane=True) for start in reducer.start()]
        states.update(inner, reducer, state, convert(update.value, dtype), 0, ())
        loop = For("turn", "low", "slot + 1", [Let("number", f"{self._order}[turn]"), *inner.take()])
        statements = [*self._find_first(), *outer.take(), loop]
        return statements + _write(update, outer, reducer.finish(states.held_in(outer, reducer, state))[0])

    def statements(self, binding: Binding, width: int) -> list[Statement]:
        """The work at one of the sorted writes, for so many neighbouring columns."""
        block_at = partial(Block, self._writer, {**binding, **self._write}, width)
        work = _write(self._update, block_at(), self._update.value)
        if self._update.add:
            work = [If(f"slot > 0 && {self._key('slot - 1')} == key", self._sum(block_at), work)]
        return [
            Comment("Of the writes to one target, the last does the work of all."),
            Let("slot", Indices(self._writer).text(substitute(self.slot, binding))),
            Let("number", f"{self._order}[slot]"),
            Let("key", f"{self._keys}[number]"),
            If(f"slot + 1 == {self._count} || {self._key('slot + 1')} != key", work),
        ]


def _seldom_kernel(
    condition: Value, writer: KernelWriter, group: Group, space: IterationSpace, step: Sequence[Statement]
) -> Kernel:
    """A kernel with so few work-items that it costs next to nothing unless the condition holds."""
    setting, block = writer.setting, Block(writer, {})
    is_serial, holds = writer.heuristics.serial_work_groups, block.evaluate(condition).lane(0)
    groups, size = (1, 1) if is_serial else (setting.target.compute_units, largest_group(setting))
    writer.covers(space.steps + groups * size)
    first, end = "0" if is_serial else f"group * {size} + item", Indices(writer).text(space.steps)
    body = [*block.take(), If(holds, [For("step", first, end, step, groups * size)])]
    return writer.finish("update", [group], body, groups, size)


@generates(Update)
def _update(update: Update, group: Group, setting: Setting) -> list[Kernel]:
    writer, axes = KernelWriter(setting), update.loop_indices
    integers = set(integers_in(walk([update.value, update.target])))
    if update.sorted_writes:
        scatter = _SortedWriter(update, update.sorted_writes, writer)
        columns = _in_memory_order(update, axes[update.sorted_writes.rank :], setting)
        space = IterationSpace(
            writer, "step", [scatter.slot, *columns], {*integers, scatter.slot}, writer.lanes if columns else 1
        )
        step = space.each_once(scatter.statements)
    else:
        space = IterationSpace(writer, "step", _in_memory_order(update, axes, setting), integers, writer.lanes)
        step = space.each_once(lambda binding, width: _write(update, Block(writer, binding, width), update.value))
    if update.condition:
        return [_seldom_kernel(update.condition, writer, group, space, step)]
    return [pointwise_kernel("update", writer, [group], [(space, step)], largest_group(setting))]
