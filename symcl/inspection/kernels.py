"""Kernel summaries: what each kernel of a plan computes, where that came from, and how much work it is."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from symcl.codegen.emit.kernel import Kernel, Zeros
from symcl.graph.core import Apply, Variable
from symcl.graph.dtypes import DTYPES, is_float
from symcl.graph.ops.prefix_scans import Cumulative, Recurrence
from symcl.graph.ops.sorting import ArgSort, SearchSorted
from symcl.graph.shapes.integers import Integer, product, symbols_of, total
from symcl.graph.source_info import Origin
from symcl.graph.traversal import postorder
from symcl.inspection.formulas import ValueNames, operation_name, statements
from symcl.linker.execution.program import CompiledProgram, ControlRunner, graph_runners
from symcl.linker.planning.plan_spec import GeneratedCode
from symcl.linker.planning.sizes import calculator
from symcl.opt.ir.anchors import Anchor
from symcl.opt.ir.tensors import Map, Source, Tensor, address_of
from symcl.opt.ir.updates import Copy, Update
from symcl.opt.ir.values import Call, Value, reads, walk
from symcl.opt.partition import Stage
from symcl.opt.scheduling.groups import Group


@dataclass(eq=False)
class KernelSummary:
    """One launch, in the terms of the graph."""

    kernel: Kernel
    nodes: list[Apply]  # those that it computes
    origins: list[Origin]  # the user's lines, also of the matmuls that it lays out data for
    expressions: list[str]
    is_first: bool  # the first of the kernels that share its groups, when a reduction is split

    def work(self, symbols: Mapping[str, int]) -> tuple[int, int]:
        """The least bytes that it must move, and its floating-point operations, at these sizes."""
        numbers = iter(self._calculate(symbols))
        moved = sum(min(next(numbers), next(numbers)) for _ in self._arrays)
        return moved, next(numbers)

    @cached_property
    def _arrays(self) -> list[Tensor]:
        tensors = (x for x in self.kernel.arguments if isinstance(x, Tensor) and not isinstance(x, Zeros))
        arrays = [x for x in tensors if not (isinstance(x, Source) and x.by_value)]
        groups = (group for group in self.kernel.groups if not isinstance(group.anchor, Update))
        # One argument stands for both the load and the store of a donated input.
        return arrays + [x for g in groups for x in g.tensors if x.overwrites in arrays and x.overwrites in g.sources]

    @cached_property
    def _calculate(self) -> Callable[[Mapping[str, int]], list[int]]:
        touched = _elements_read(self.kernel.groups)  # a slice or a look-up touches only a part of its source
        sizes = [(x.nbytes, touched.get(x, x.size) * DTYPES[x.dtype].itemsize) for x in self._arrays]
        flops = self.kernel.flops + sum(map(_elementwise_flops, self.kernel.groups if self.is_first else ()))
        return calculator([*(size for pair in sizes for size in pair), flops])


def _elements_read(groups: Iterable[Group]) -> dict[Tensor, Integer]:
    counts: dict[Tensor, Integer] = {}
    for group in groups:
        update = group.anchor if isinstance(group.anchor, Update) else None
        space = update.region if update else group.shape + group.reduction_shape
        bodies = [member.body for member in group.members if member.body]
        for read in reads([*bodies, *(group.anchor.bodies if group.anchor else ())]):
            extents = [symbol.extent for symbol in symbols_of(address_of(read)) if symbol.extent is not None]
            count = product(space if read.lookups else extents)
            counts[read.tensor.storage] = counts.get(read.tensor.storage, 0) + count
        if update:
            counts[update.storage] = counts.get(update.storage, 0) + update.pointwise_iterations * (1 + update.add)
        else:
            for tensor in group.tensors:
                counts.pop(tensor, None)
    return counts


def _elementwise_flops(group: Group) -> Integer:
    """Each scalar function on floats counts as one operation."""
    counts: dict[Value, Integer] = {}
    if group.anchor:
        counts = dict.fromkeys(walk(group.anchor.bodies), group.anchor.pointwise_iterations)
    for member in group.members:
        spans_reduction = member.reducer is not None or group.spans_reduction(member)
        count = product(group.shape + (group.reduction_shape if spans_reduction else ()))
        counts |= dict.fromkeys(member.values, count)
    return total(count for value, count in counts.items() if isinstance(value, Call) and is_float(value.dtype))


def _rearranges(tensor: Tensor) -> bool:
    """Whether it is a copy in the layout that an anchor wants or gives, or one that an update needs."""
    if isinstance(tensor, Copy):
        return True
    is_copy = tensor.is_rearrangement if isinstance(tensor, Anchor) else isinstance(tensor, Map)
    if not is_copy or tensor.node is None:
        return False
    return tensor.node.op.is_costly or isinstance(tensor.node.op, ArgSort | SearchSorted | Cumulative | Recurrence)


def _inlined(starts: Iterable[Tensor], materialised: Collection[Tensor]) -> list[Tensor]:
    """The tensors, and those that are written into their formulas."""
    return postorder(starts, lambda t: [s for s in t.sources if s not in materialised and not isinstance(s, Source)])


def _results(tensor: Tensor, materialised: Collection[Tensor]) -> list[Variable]:
    """The values of the graph that a stored tensor holds."""
    if not _rearranges(tensor):
        return [tensor.node.outputs[getattr(tensor, "result", 0) % len(tensor.node.outputs)]] if tensor.node else []
    others = [t for t in _inlined([tensor], materialised) if not _rearranges(t)]
    return _results(others[-1], materialised) if others else []


def summarise_kernels(stage: Stage, generated: GeneratedCode, names: ValueNames) -> list[KernelSummary]:
    """The summary of each of a plan's kernels."""
    groups = [group for kernel in generated.kernels for group in kernel.groups]
    materialised = {tensor for group in groups for tensor in group.tensors}
    results = {t: _results(t, materialised) for group in groups for t in group.tensors if t in group.stored}
    stored = {*stage.inputs, *(x for variables in results.values() for x in variables)}
    results |= {source: [x] for source, x in zip(generated.sources, stage.inputs, strict=True)}
    summaries: list[KernelSummary] = []
    for kernel in generated.kernels:
        tensors = [tensor for group in kernel.groups for tensor in group.tensors]
        targets = [x for tensor in tensors for x in results.get(tensor, ()) if x not in stage.inputs]
        if summaries and kernel.groups[-1] is summaries[-1].kernel.groups[-1]:
            text = f"combines the splits of {', '.join(dict.fromkeys(map(names, targets))) or 'a sum'}"
            summaries.append(KernelSummary(kernel, [], summaries[-1].origins, [text], False))
            continue
        inlined = _inlined(tensors, materialised)
        nodes = dict.fromkeys(tensor.node for tensor in inlined if tensor.node and not _rearranges(tensor))
        origins = sorted({tensor.node.origin for tensor in inlined if tensor.node and tensor.node.origin})
        lines = statements(targets, stored, names)
        for tensor in tensors:
            if tensor.node and tensor in results and _rearranges(tensor):
                held = results[tensor] or [x for t in tensor.sources for x in results.get(t, ())]
                what = names(held[0]) if held and held[0].owner is not tensor.node else "data"
                verb = "copies" if isinstance(tensor, Copy) else "lays out"
                lines.append(f"{verb} {what} for {operation_name(tensor.node.op)}")
        summaries.append(
            KernelSummary(
                kernel, list(nodes), origins, list(dict.fromkeys(lines)) or ["copies a value, or checks indices"], True
            )
        )
    return summaries


def names_for(program: CompiledProgram) -> ValueNames:
    """Names for the values of a program, in which inner graphs follow the outer one."""
    names = ValueNames()
    for graph in graph_runners(program.graph):
        for step in graph.runners:
            if isinstance(step, ControlRunner):
                names.enter(step.node)
    return names
