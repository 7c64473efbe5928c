"""Epilogues: the work on the results of a matmul or a Winograd output transform while they are still in registers.

An epilogue computes and stores the group's maps. It may also do the first stage of a reduction epilogue, which reduces
each column: a work-item reduces the rows that it holds, the work-items of a tile combine their states, and a second
kernel combines those of the tiles. Each of these has a fixed order, so every run rounds alike.
"""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from symcl.codegen.emit.block import Block, Lanes
from symcl.codegen.emit.kernel import Kernel
from symcl.codegen.emit.statements import Body
from symcl.codegen.emit.writer import KernelWriter
from symcl.codegen.reduction.kernels import reduction_kernels
from symcl.codegen.reduction.states import held_in, in_two_stages, update
from symcl.graph.shapes.integers import Integer, index
from symcl.opt.ir.expansion import Binding, Expander, bind
from symcl.opt.ir.tensors import Setting, Tensor
from symcl.opt.scheduling.groups import Group, Member, accumulators

_MANY_PARTS = 256  # partial states of a column, from which a few work-groups would take long over all the columns


class StateWord(NamedTuple):
    """One float of a column's reduction state."""

    initial: str
    is_counter: bool  # it is then the same for neighbouring columns, which share one


class ColumnReduction(NamedTuple):
    """The first stage of a reduction epilogue, as the macros of `epilogues.cl.j2` take it."""

    words: list[StateWord]
    store: Body  # combines the work-items' states of one column, and stores the result
    n: str  # the columns of the whole result
    block_n: int  # those of a tile
    width: int  # those that a work-item takes at once
    group_size: int


class Epilogue:
    """A pointwise epilogue. Its first member is the anchor, whose value the template gives."""

    def __init__(self, members: Sequence[Member], stored: Collection[Tensor]) -> None:
        self.members, self.stored = members, stored

    def write(self, block: Block, result: Lanes, is_inside: Sequence[Integer] = ()) -> None:
        """Finish one result. The conditions `is_inside` fail for one past the edge, whose stores are overwritten."""
        block.results[self.members[0].tensor] = result
        block.store_members(member for member in self.members if member.tensor in self.stored)

    def later_kernels(self, main: Kernel, group: Group, setting: Setting) -> list[Kernel]:
        """The kernels for what `main` leaves undone of the group's reduction epilogue."""
        return reduction_kernels(group.reduction_epilogue.group, setting) if group.reduction_epilogue else []


class ReducingEpilogue(Epilogue):
    """An epilogue that also stores a partial state of each column for each of the `m_tiles` tiles along M."""

    def __init__(self, group: Group, m_tiles: Integer, setting: Setting) -> None:
        assert group.reduction_epilogue
        self._reduction, binding, spared = group.reduction_epilogue
        # With the states of a column side by side, the second kernel gives each column a work-group of its own.
        is_long = setting.estimate(m_tiles) >= _MANY_PARTS
        order = self._reduction.memory_order(setting)
        first, self._second_stage = in_two_stages(self._reduction, order, m_tiles, is_long)
        move, tile = Expander(), bind([index("split", m_tiles)], [index("a_tile", m_tiles)])
        members = [member.moved(move, {**binding, **tile}) for member in first.members]
        stored = group.stored - spared | {m.tensor for m in members if m.tensor in first.stored and not m.reducer}
        super().__init__([*group.members, *members], stored)
        self._accumulated, numbers = accumulators(members), itertools.count()
        self._words = {key: [next(numbers) for _ in key[0].start()] for key in self._accumulated}

    def write(self, block: Block, result: Lanes, is_inside: Sequence[Integer] = ()) -> None:
        block.results[self.members[0].tensor] = result
        for (reducer, value), words in self._words.items():
            vectors = words[reducer.counters :] if block.width > 1 else ()
            state = [Lanes("float32", (f"item_state{word}[slot]",), packed=word in vectors) for word in words]
            update(block, reducer, state, value, 0, is_inside)
        super().write(block, result)

    def state_code(self, writer: KernelWriter, column: Binding, items_per_column: int) -> tuple[list[StateWord], Body]:
        """The `words` and the `store` of a `ColumnReduction`."""
        block, state_words = Block(writer, column), []
        for (reducer, value), words in self._words.items():
            for n, initial in enumerate(reducer.start()):
                state_words.append(StateWord(block.evaluate(initial).lane(0), n < reducer.counters))
            states = [
                [Lanes("float32", (f"states[{item}][{word}][tile_column]",)) for word in words]
                for item in range(items_per_column)
            ]
            total = reducer.combine_all([held_in(block, reducer, state) for state in states])
            for member in self._accumulated[reducer, value]:
                block.store(member.tensor, member.address, block.evaluate(total[member.result]))
        return state_words, block.take()

    def later_kernels(self, main: Kernel, group: Group, setting: Setting) -> list[Kernel]:
        main.groups = [group, self._reduction]
        return reduction_kernels(self._second_stage, setting, self._reduction)  # it splits thousands of tiles again
