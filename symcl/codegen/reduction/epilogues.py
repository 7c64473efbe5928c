"""What a kernel does with the results of a product or a mosaic while they are still in registers.

It computes and stores the group's maps. It may also start on the group's follower, which reduces each column: a
work-item folds the rows that it holds, the work-items of a tile combine their states, and a second kernel combines
those of the tiles. Every step has a fixed order, so every run rounds alike.
"""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

from symcl.codegen.emit.block import Block, Lanes
from symcl.codegen.emit.kernel import Kernel
from symcl.codegen.emit.writer import KernelWriter
from symcl.codegen.reduction.kernels import reduction_kernels
from symcl.codegen.reduction.states import held_in, in_two_stages, update
from symcl.graph.shapes.integers import Integer, index
from symcl.opt.ir.expansion import Binding, Expander, bind
from symcl.opt.ir.tensors import Setting, Tensor
from symcl.opt.scheduling.groups import Group, Member, accumulators

_MANY_PARTS = 256  # from which a few work-groups would take long over all the columns


class Epilogue:
    """The first member is the anchor, whose value the template gives."""

    def __init__(self, members: Sequence[Member], stored: Collection[Tensor]) -> None:
        self.members, self.stored = members, stored

    def write(self, block: Block, result: Lanes, is_inside: Sequence[Integer] = ()) -> None:
        """Finish one result. The conditions `is_inside` fail for one past the edge, whose stores are overwritten."""
        block.results[self.members[0].tensor] = result
        block.store_members(member for member in self.members if member.tensor in self.stored)

    def folding(self, writer: KernelWriter, column: Binding, sharers: int) -> dict[str, Any] | None:
        """What the macros of `folding.cl.j2` need, if it folds. `sharers` work-items hold states of one `column`."""
        return None

    def follow(self, first: Kernel, group: Group, setting: Setting) -> list[Kernel]:
        """The kernels that do what `first` has left of the follower's work."""
        return reduction_kernels(group.reduction_epilogue.group, setting) if group.reduction_epilogue else []


class FoldingEpilogue(Epilogue):
    """Also gives the follower's state for each of `parts` tiles down the rows."""

    def __init__(self, group: Group, parts: Integer, setting: Setting) -> None:
        assert group.reduction_epilogue
        self._follower, binding, spared = group.reduction_epilogue
        # With the parts of a column side by side, the second kernel gives each column a work-group of its own.
        is_long = setting.estimate(parts) >= _MANY_PARTS
        first, self._second = in_two_stages(self._follower, self._follower.memory_order(setting), parts, is_long)
        move, part = Expander(), bind([index("split", parts)], [index("a_tile", parts)])
        members = [member.moved(move, {**binding, **part}) for member in first.members]
        stored = group.stored - spared | {m.tensor for m in members if m.tensor in first.stored and not m.reducer}
        super().__init__([*group.members, *members], stored)
        self._accumulated, numbers = accumulators(members), itertools.count()
        self._words = {key: [next(numbers) for _ in key[0].start()] for key in self._accumulated}

    def write(self, block: Block, result: Lanes, is_inside: Sequence[Integer] = ()) -> None:
        block.results[self.members[0].tensor] = result
        for (reducer, value), words in self._words.items():
            vectors = words[reducer.counters :] if block.width > 1 else ()
            state = [Lanes("float32", (f"kept{word}[slot]",), packed=word in vectors) for word in words]
            update(block, reducer, state, value, 0, is_inside)
        super().write(block, result)

    def folding(self, writer: KernelWriter, column: Binding, sharers: int) -> dict[str, Any]:
        block, starts = Block(writer, column), []
        for (reducer, value), words in self._words.items():
            starts += [(block.evaluate(x).lane(0), n < reducer.counters) for n, x in enumerate(reducer.start())]
            shares = [[Lanes("float32", (f"states[{n}][{word}][place]",)) for word in words] for n in range(sharers)]
            total = reducer.combine_all([held_in(block, reducer, share) for share in shares])
            for member in self._accumulated[reducer, value]:
                block.store(member.tensor, member.address, block.evaluate(total[member.result]))
        return {"starts": starts, "store": block.take()}

    def follow(self, first: Kernel, group: Group, setting: Setting) -> list[Kernel]:
        first.groups = [group, self._follower]
        return reduction_kernels(self._second, setting, self._follower)  # thousands of tiles are cut into parts again
