"""Kernels for maps: groups whose elements are independent, and have no loops of their own."""

from collections.abc import Sequence
from functools import partial

from symcl.codegen.emit.block import Block
from symcl.codegen.emit.grids import largest_group, serial_steps
from symcl.codegen.emit.indices import Indices
from symcl.codegen.emit.kernel import Kernel
from symcl.codegen.emit.space import IterationSpace, integers_of
from symcl.codegen.emit.statements import For, If, Let, Return, Statement
from symcl.codegen.emit.writer import KernelWriter
from symcl.graph.shapes.integers import Integer, ceiling_divide, product
from symcl.opt.ir.expansion import Binding
from symcl.opt.ir.tensors import Setting
from symcl.opt.ir.values import Call
from symcl.opt.scheduling.groups import CPU_LARGE, Group


def pointwise_kernel(
    kind: str,
    writer: KernelWriter,
    groups: Sequence[Group],
    loops: Sequence[tuple[IterationSpace, Sequence[Statement]]],
    group_size: int,
) -> Kernel:
    """A kernel that gives each space a range of its work-groups, and runs that space's statements at each `step`."""
    text, setting, is_serial = Indices(writer).text, writer.setting, writer.heuristics.serial_work_groups
    body: list[Statement] = []
    end_group: Integer = 0
    for space, statements in loops:
        span = serial_steps(setting.estimate(space.steps), space.width, setting) if is_serial else group_size
        first_group, end_group = end_group, end_group + ceiling_divide(space.steps, span)
        first, end, steps = text(first_group), text(end_group), text(space.steps)
        part: list[Statement] = [Let("first", f"(group - {first}) * {span}")]
        if is_serial:
            part += [Let("end", f"min(first + {span}, (index_t){steps})"), For("step", "first", "end", statements)]
        else:
            part += [Let("step", "first + item"), If(f"step < {steps}", statements)]
        body += [If(f"group < {end}", [*part, Return()])] if len(loops) > 1 else part
    return writer.finish(kind, groups, body, end_group, 1 if is_serial else group_size)


def _lanes(group: Group, writer: KernelWriter) -> int:
    """A polynomial is a chain of dependent steps, so a CPU gets two vectors to work on, if the map is worth it."""
    if not writer.heuristics.explicit_vectors or writer.setting.estimate(product(group.shape)) < 2**18:
        return writer.lanes
    is_costly = any(isinstance(v, Call) and v.function.costly for member in group.members for v in member.values)
    return min(2 * writer.lanes, 16) if is_costly else writer.lanes


def _stores(group: Group, writer: KernelWriter, binding: Binding, width: int) -> list[Statement]:
    block = Block(writer, binding, width, group.members)
    block.store_members(member for member in group.members if member.tensor in group.stored)
    return block.take()


def map_kernel(groups: Sequence[Group], setting: Setting) -> Kernel:
    """One kernel for independent groups."""
    writer, loops = KernelWriter(setting), []
    for group in groups:
        order, integers = group.memory_order(setting), integers_of(group.members)
        space = IterationSpace(writer, "step", order, integers, _lanes(group, writer))
        for tensor, address in dict.fromkeys(group.accesses()):
            if writer.heuristics.has_prefetcher:
                if 2 * setting.estimate(tensor.size) > setting.estimate(product(group.shape)) >= CPU_LARGE:
                    space.walk_in_strips(address, setting)
            elif tensor.size == product(group.shape):
                space.walk_in_patches(address, setting)
        if group.overwrites:
            loops.append((space, space.each_once(partial(_stores, group, writer))))
        else:
            start, binding, _ = space.enter()
            loops.append((space, [*start, *_stores(group, writer, binding, space.width)]))
    return pointwise_kernel("map", writer, groups, loops, largest_group(setting))
