"""The report that `Function.explain` returns: the kernels and host steps of one call."""

import weakref
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from html import escape

from symcl.codegen.emit.kernel import Kernel, program_source
from symcl.graph.core import Apply, Array, Variable
from symcl.graph.traversal import toposort
from symcl.inspection.formatting import html_lines, html_report, origin_text, printable
from symcl.inspection.formulas import ValueNames, call_text
from symcl.inspection.kernels import KernelSummary, names_for, summarise_kernels
from symcl.linker.array import DeviceArray, Runner
from symcl.linker.execution.loops import LoopRunner
from symcl.linker.execution.program import CompiledProgram, ConditionalRunner, GraphRunner, NodeRunner, graph_runners
from symcl.linker.execution.stage import StageRunner
from symcl.linker.launch.plan import Plan
from symcl.linker.opencl.pool import format_bytes
from symcl.linker.planning.sizes import calculator
from symcl.linker.reporting import counted
from symcl.opt.ir.tensors import Tensor
from symcl.opt.scheduling.groups import Group

_MAX_LINES = 8  # of expressions, and of the user's source, for one kernel in the text


@dataclass
class _ReportEntry:
    """One entry of the report: a kernel, which has a number and a source, or a host step."""

    level: int
    title: str
    expressions: list[str] = field(default_factory=list)
    origins: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    number: int | None = None
    source: str = ""


def _shortened(lines: list[str]) -> list[str]:
    return lines if len(lines) <= _MAX_LINES + 1 else [*lines[:_MAX_LINES], f"and {len(lines) - _MAX_LINES} more"]


class Explanation:
    """The report on what one call of a function runs. It prints as text, and shows as HTML in a notebook.

    `source` is the OpenCL C of its kernels, and `peak_bytes` about the most device memory that the call holds.
    """

    def __init__(self, heading: str, items: list[_ReportEntry], source: str = "", peak_bytes: int = 0) -> None:
        self._heading, self._items, self.source, self.peak_bytes = heading, items, source, peak_bytes

    def __repr__(self) -> str:
        lines = [self._heading]
        for item in self._items:
            indent, label = "     " * item.level, "" if item.number is None else f"{item.number}."
            details = _shortened(item.expressions) + _shortened([f"from {line}" for line in item.origins]) + item.notes
            lines += ["", f"{indent}{label:>4} {item.title}", *(f"{indent}       {line}" for line in details)]
        return "\n".join(map(printable, lines))

    def _repr_html_(self) -> str:
        rows = []
        for item in self._items:
            body = f"<div><b>{escape(item.title)}</b></div>{html_lines(item.expressions, item.origins + item.notes)}"
            if item.source:
                body += f"<details><summary>OpenCL source</summary><pre>{escape(item.source)}</pre></details>"
            indent = f"padding-left: {8 + 28 * item.level}px"
            rows.append(f'<td class="number">{item.number or ""}</td><td style="{indent}">{body}</td>')
        return html_report([self._heading], rows)


class _CallTrace:
    """A record of one call: how often each part of the program ran, and the peak size of the live arrays."""

    def __init__(self) -> None:
        self.counts: Counter[Runner] = Counter()
        self.peak_array_bytes = 0
        self._arrays: weakref.WeakValueDictionary[int, DeviceArray] = weakref.WeakValueDictionary()

    def note(self, values: list[Array | DeviceArray]) -> None:
        self._arrays.update({id(x): x for x in values if type(x) is DeviceArray})
        by_buffer = {id(x._data): x.nbytes for x in self._arrays.values()}
        self.peak_array_bytes = max(self.peak_array_bytes, sum(by_buffer.values()))

    def take(self, step: Runner, call: Runner, values: list[Array | DeviceArray]) -> list[Array | DeviceArray]:
        self.counts[step] += 1
        results = call(values)
        self.note(values + results)
        return results


def _iteration_space(group: Group, plan: Plan) -> str:
    """The shape that a group covers, and the extents that it reduces over, which for a matmul are K."""
    label, reduced = "reduced over", group.reduction_shape
    if group.anchor and group.anchor.reduced_extents:
        label, reduced = group.anchor.reduction_label, group.anchor.reduced_extents
    shape, reduction = (" x ".join(map(str, calculator(s)(plan.symbols))) for s in (group.shape, reduced))
    return (shape or "a scalar") + (f", {label} {reduction}" if reduction else "")


class _Explainer:
    """A walk over a program that has just run, which collects the entries of its report."""

    def __init__(self, program: CompiledProgram, run: _CallTrace) -> None:
        self.items: list[_ReportEntry] = []
        self.plans: list[Plan] = []
        self.host_steps = 0
        self._names, self._run, self._kernels = names_for(program), run, 0
        self._producers: dict[Tensor, int] = {}  # the number of the kernel that computes each
        self._add_steps(program.graph.runners, 0)

    def _add_steps(self, runners: Sequence[Runner], level: int) -> None:
        for step in runners:
            if isinstance(step, StageRunner):
                self._add_stage(step, level)
            elif isinstance(step, LoopRunner):
                (body,) = step.inner
                manner = "driven by the host" if isinstance(body, GraphRunner) else "queued without waiting"
                self._add_node(step.node, level, f"loop, {manner}")
                self._add_steps(body.runners if isinstance(body, GraphRunner) else [body], level + 1)
            elif isinstance(step, ConditionalRunner):
                self._add_node(step.node, level, "conditional, for which the host reads the condition")
                for word, branch in zip(("true", "false"), step.inner, strict=True):
                    skipped = bool(branch.runners) and not self._run.counts[branch.runners[0]]
                    self.items.append(_ReportEntry(level + 1, f"if {word}{': not taken in this call' * skipped}"))
                    self._add_steps([] if skipped else branch.runners, level + 1)
            else:
                assert isinstance(step, NodeRunner)
                self.host_steps += 1
                self._add_node(step.node, level, "on the host, with copies from and to the device")

    def _add_node(self, node: Apply, level: int, title: str) -> None:
        origins = [origin_text(node.origin)] if node.origin else []
        self.items.append(_ReportEntry(level, title, [call_text(node, self._names)], origins))

    def _add_stage(self, runner: StageRunner, level: int) -> None:
        if runner.plan is None:  # in a loop of no steps
            return
        self.plans.append(runner.plan)
        if needed := [self._names(x) for x in runner.stage.inputs if x in runner.stage.needed_on_host]:
            self.items.append(
                _ReportEntry(level, f"the host reads {', '.join(needed)}, to compute shapes or positions")
            )
        for described in summarise_kernels(runner.stage, runner.plan.generated, self._names):
            self._add_kernel(described, runner.plan, level)

    def _add_kernel(self, described: KernelSummary, plan: Plan, level: int) -> None:
        kernel, (moved, flops) = described.kernel, described.work(plan.symbols)
        self._kernels += 1
        spaces = "; ".join(_iteration_space(group, plan) for group in kernel.groups[:3]) + "; ..." * (
            len(kernel.groups) > 3
        )
        title = f"{kernel.name}: {spaces} ({format_bytes(moved)}, {counted(flops, 'FLOP')})"
        item = _ReportEntry(level, title, described.expressions, number=self._kernels, source=kernel.text)
        if described.is_first:
            item.origins = list(map(origin_text, described.origins))
            item.notes = self._fusion_reasons(kernel) + ["runs only at the loop's first step"] * kernel.runs_once
        self._producers.update({tensor: self._kernels for group in kernel.groups for tensor in group.tensors})
        self.items.append(item)

    def _fusion_reasons(self, kernel: Kernel) -> list[str]:
        """For each kernel that this one reads from, the first reason why the two were not fused."""
        reasons: dict[int, str] = {}
        for group in kernel.groups:
            for tensor, reason in group.unfused:
                if tensor in self._producers and tensor not in group.tensors:
                    reasons.setdefault(self._producers[tensor], reason)
        alike: dict[str, list[str]] = {}
        for number, reason in sorted(reasons.items()):
            alike.setdefault(reason, []).append(str(number))
        return [f"not fused with kernel {' or '.join(numbers)}: {reason}" for reason, numbers in alike.items()]


def explain_program(title: str, program: CompiledProgram, values: list[Array | DeviceArray]) -> Explanation:
    """The report on one run of a compiled program, whose results are dropped."""
    run = _CallTrace()
    with program._lock, ExitStack() as stack:
        for graph in graph_runners(program.graph):
            stack.callback(graph.wrap_runners(lambda step, call: partial(run.take, step, call)))
        run.note(values)
        program(values)
        found = _Explainer(program, run)
        peak = run.peak_array_bytes + sum(plan.constant_bytes for plan in found.plans)
        peak += max((plan.scratch_bytes for plan in found.plans), default=0)
    kernels = [kernel for plan in found.plans for kernel in plan.generated.kernels]
    counts = f"{counted(len(kernels), 'kernel')}, {counted(found.host_steps, 'host step')}"
    source = program_source(kernels, found.plans[0].generated.setting) if kernels else ""
    return Explanation(f"{title}: {counts}, {format_bytes(peak)} of device memory at most", found.items, source, peak)


def explain_interpreted(title: str, inputs: list[Variable], outputs: list[Variable]) -> Explanation:
    """The report on a graph that the NumPy interpreter runs: one entry for each node."""
    names, nodes = ValueNames(), toposort(outputs, inputs)
    items = [
        _ReportEntry(0, "on the host", [call_text(n, names)], [origin_text(n.origin)] if n.origin else [])
        for n in nodes
    ]
    return Explanation(f"{title}: no kernels, {counted(len(nodes), 'step')} of the NumPy interpreter", items)
