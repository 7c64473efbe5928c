"""Kernels for groups without loops of their own, and for the routines that have a template each."""

from collections.abc import Sequence

from symcl.codegen.emit.block import Block, FetchBlock
from symcl.codegen.emit.indices import Indices
from symcl.codegen.emit.kernel import Kernel, KernelWriter, largest_group, memory_type, register_type
from symcl.codegen.emit.space import Space, integers_of
from symcl.graph.dtypes import is_float
from symcl.graph.shapes.integers import Integer, ceiling_divide, product
from symcl.opt.ir.tensors import LibraryCall, Setting, Transform, axes_of, integers_in
from symcl.opt.ir.values import Call, walk
from symcl.opt.scheduling.groups import CPU_LARGE, Group

_CPU_BATCH = 8192  # elements that make a work-group's start negligible


def steps_for_one_core(steps: int, elements_in_step: int, setting: Setting) -> int:
    """How many steps a CPU work-item takes: enough to be worth starting, few enough to share the work evenly."""
    return max(_CPU_BATCH // elements_in_step, -(-steps // (16 * setting.target.compute_units)), 1)


def sweeping_kernel(
    writer: KernelWriter, groups: Sequence[Group], sweeps: Sequence[tuple[Space, str]], size: int
) -> Kernel:
    """A kernel that gives each space a range of its work-groups, and runs that space's code at each step."""
    indices, setting, parts = Indices(writer), writer.setting, []
    end: Integer = 0
    for space, body in sweeps:
        steps = setting.estimate(space.steps)
        span = steps_for_one_core(steps, space.width, setting) if setting.target.is_cpu else size
        first, end = end, end + ceiling_divide(space.steps, span)
        sizes = {"first": indices.text(first), "end": indices.text(end), "steps": indices.text(space.steps)}
        parts.append({**sizes, "span": span, "body": body})
    return writer.finish(
        "pointwise/map", groups, end, 1 if setting.target.is_cpu else size, local_arrays=[], parts=parts
    )


def _lanes(group: Group, writer: KernelWriter) -> int:
    """A polynomial is a chain of dependent steps, so a CPU gets two vectors to work on, if the map is worth it."""
    setting = writer.setting
    if not setting.target.is_cpu or setting.estimate(product(group.shape)) < 2**18:
        return writer.lanes
    is_costly = any(isinstance(v, Call) and v.function.costly for member in group.members for v in member.values)
    return min(2 * writer.lanes, 16) if is_costly else writer.lanes


def map_kernel(groups: Sequence[Group], setting: Setting) -> Kernel:
    """One kernel for independent groups."""
    writer, sweeps = KernelWriter(setting), []
    for group in groups:
        space = Space(writer, "step", group.memory_order(setting), integers_of(group.members), _lanes(group, writer))
        for tensor, address in dict.fromkeys(group.accesses()):
            if setting.target.is_cpu:
                if 2 * setting.estimate(tensor.size) > setting.estimate(product(group.shape)) >= CPU_LARGE:
                    space.walk_in_strips(address, setting)
            elif tensor.size == product(group.shape):
                space.walk_in_patches(address, setting)
        start, binding, _ = space.enter()
        block = Block(writer, binding, space.width, group.members)
        block.store_members(member for member in group.members if member.tensor in group.stored)
        sweeps.append((space, f"{start}\n{block.take()}"))
    return sweeping_kernel(writer, groups, sweeps, largest_group(setting))


def transform_kernel(group: Group, setting: Setting) -> Kernel:
    """A kernel that stores several elements at each step. On a GPU those alone fill a work-item's registers."""
    tensor, writer = group.anchor, KernelWriter(setting)
    assert isinstance(tensor, Transform)
    stores = [(tensor.address(position), body) for position, body in tensor.parts]
    integers = {*integers_in(walk(tensor.bodies)), *(address for address, _ in stores)}
    axes = [axis for axis in axes_of(tensor.space) if axis != 0]
    space = Space(writer, "step", axes, integers, writer.lanes if setting.target.is_cpu else 1)
    start, binding, _ = space.enter()
    block = FetchBlock(writer, binding, space.width)
    for address, body in stores:
        block.store(tensor, address, block.evaluate(body))
    return sweeping_kernel(writer, [group], [(space, f"{start}\n{block.take()}")], largest_group(setting, 128))


def routine_kernel(group: Group, setting: Setting) -> Kernel:
    """A kernel whose template indexes whole arrays itself. Sizes are arguments, so that one text serves many."""
    routine = group.anchor
    assert isinstance(routine, LibraryCall)
    writer = KernelWriter(setting)
    arrays = {name: writer.buffer(tensor) for name, tensor in routine.inputs.items()}
    for name, value in {**routine.sizes, "items": routine.items}.items():
        writer.covers(value)
        writer.size(name, value)
    size = 1 if setting.target.is_cpu else largest_group(setting, 128)
    elements_in_item = max(setting.estimate(routine.size) // setting.estimate(routine.items), 1)
    span = max(1024 // elements_in_item, 1) if setting.target.is_cpu else size
    return writer.finish(
        f"library/{routine.template}",
        [group],
        ceiling_divide(routine.items, span),
        size,
        local_arrays=None,
        **arrays,
        result=writer.buffer(routine, writes=True),
        result_type=memory_type(routine.dtype),
        key_type=register_type(next(iter(routine.inputs.values())).dtype),
        is_bool=routine.dtype == "bool",
        is_float=is_float(routine.dtype),
        **routine.options,
        span=span,
    )
