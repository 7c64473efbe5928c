"""The profiler, which fills a `Profile` while a function runs."""

import threading
import time
from collections.abc import Callable
from functools import cache, partial
from typing import ParamSpec

import numpy as np

from symcl.codegen.emit.kernel import Kernel
from symcl.configuration import change_flags, compile_flags
from symcl.graph.core import Apply, Array
from symcl.graph.dtypes import DTYPES, is_narrow_float
from symcl.graph.interpreter.evaluation import evaluate_node
from symcl.graph.types import TensorType
from symcl.inspection import limits
from symcl.inspection.formatting import origin_text
from symcl.inspection.formulas import ValueNames, call_text, operation_name
from symcl.inspection.kernels import KernelSummary, names_for, summarise_kernels
from symcl.inspection.profile import CALL, COMPILE, Activity, Profile
from symcl.linker.array import Runner, RuntimeValue
from symcl.linker.execution.program import CompiledProgram, ControlRunner, NodeRunner, graph_runners
from symcl.linker.interpreter import Interpreter
from symcl.linker.launch.instrumentation import TimedPlan
from symcl.linker.launch.plan import Plan
from symcl.linker.link import link
from symcl.linker.opencl.bindings.handles import DeviceEvent
from symcl.linker.opencl.device import OpenCLDevice
from symcl.linker.planning.plan_spec import GeneratedCode
from symcl.opt.partition import Stage

_P = ParamSpec("_P")


@cache
def _matmul_rate(device: OpenCLDevice, dtype: str, precision: str) -> float:
    """The FLOPs in a second of a large square matmul: the limit of matrix instructions, which outrun multiply-adds."""
    size = 256
    while size < 4096 and 2 * size**3 < 2e-3 * limits.flops_per_second(device, "float32"):
        size *= 2
    plain = {"vendor_kernels": True, "tune": False, "compute_test_value": "off"}
    with change_flags(plain, matmul_precision=precision):
        x = TensorType(dtype, [False, False])()
        runner = link([x], [x @ x.T], device, frozenset(), compile_flags())
        profile, square = profiled("a square matmul", runner, runner)
        array = device.upload(
            np.random.default_rng(0).standard_normal((size, size), "float32").astype(DTYPES[dtype].numpy)
        )
        profile._mark_read()
        for _ in range(5):
            square([array])
    return max(flops / seconds for _, _, seconds, _, flops in profile._spans if flops and seconds)


def _limits(device: OpenCLDevice, dtype: str, matmul: tuple[str, str] | None) -> tuple[float, float]:
    rate = max(limits.flops_per_second(device, dtype), _matmul_rate(device, *matmul) if matmul else 0)
    return limits.bytes_per_second(device), rate


def _kernel_subject(summary: KernelSummary, plan: Plan) -> Activity:
    kernel, target = summary.kernel, plan.generated.setting.target
    is_double = any(tensor.dtype == "float64" for group in kernel.groups for tensor in group.stored)
    matmul, anchor = None, kernel.groups[0].anchor
    if target.matrix_atom and anchor and anchor.uses_matrix_instructions and not is_double:
        dtypes = {tensor.dtype for tensor in anchor.sources}
        is_narrow = len(dtypes) == 1 and is_narrow_float(*dtypes)
        matmul = dtypes.pop() if is_narrow else "float32", target.matmul_precision
    measure = partial(_limits, plan.device, "float64" if is_double else "float32", matmul)
    return Activity(kernel.name, tuple(summary.expressions), tuple(map(origin_text, summary.origins)), measure)


class _Profiler:
    """The profiler of one function. It reads events only after the call, so that the device never waits for it."""

    def __init__(self, profile: Profile, runner: Runner) -> None:
        self._profile, self._lock = profile, threading.RLock()
        self._pending: list[tuple[Activity, KernelSummary, dict[str, int], DeviceEvent, float]] = []
        self._spans: list[tuple[Activity, float, float]] = []  # the host's; a call that fails adds none to the profile
        self._nodes: dict[Apply, Activity] = {}
        self._names, self._device = ValueNames(), None
        if isinstance(runner, Interpreter):
            runner.step = self._evaluate
        elif isinstance(runner, CompiledProgram):
            state, self._names = runner._state, names_for(runner)
            self._device = state.device
            state.make_plan = state.make_plan or self._make_plan
            state.on_compiled = partial(self._add_since, COMPILE)
            for graph in graph_runners(runner.graph):
                graph.wrap_runners(
                    lambda step, call: partial(self._take, step, call) if isinstance(step, NodeRunner) else call
                )

    def _add_since(self, activity: Activity, start: float) -> None:
        self._spans.append((activity, start, time.perf_counter() - start))

    def _make_plan(self, stage: Stage, generated: GeneratedCode, device: OpenCLDevice) -> Plan:
        plan = TimedPlan.of(generated, device)
        described = {f.kernel: (_kernel_subject(f, plan), f) for f in summarise_kernels(stage, generated, self._names)}

        def record(plan: Plan, kernel: Kernel, event: DeviceEvent) -> None:
            self._pending.append((*described[kernel], plan.symbols, event, time.perf_counter()))

        plan.record = record
        return plan

    def _subject(self, node: Apply, listed: bool) -> Activity:
        if node not in self._nodes:
            lines = (origin_text(node.origin),) if node.origin else ()
            self._nodes[node] = Activity(operation_name(node.op), (call_text(node, self._names),), lines, None, listed)
        return self._nodes[node]

    def _evaluate(self, node: Apply, values: list[Array]) -> list[Array]:
        activity, start = self._subject(node, True), time.perf_counter()
        results = evaluate_node(node, values)
        self._add_since(activity, start)
        return results

    def _take(self, step: NodeRunner, call: Runner, values: list[RuntimeValue]) -> list[RuntimeValue]:
        activity = self._subject(step.node, listed=not isinstance(step, ControlRunner))
        if activity.listed and self._device:
            self._device.synchronize()  # or the step would be charged for the kernels that it waits for
        start = time.perf_counter()
        results = call(values)
        self._add_since(activity, start)
        return results

    def _read_events(self) -> None:
        # The device has its own clock. Each event was queued just before the host noted the time, and is over now.
        offsets = [noted - event.profile.queued * 1e-9 for *_, event, noted in self._pending]
        offset = min(*offsets, time.perf_counter() - self._pending[-1][3].profile.end * 1e-9) if offsets else 0
        for activity, summary, symbols, event, _ in self._pending:
            start, end = event.profile.start, event.profile.end
            self._profile._add(activity, start * 1e-9 + offset, (end - start) * 1e-9, *summary.work(symbols))

    def call(
        self, run: Callable[_P, list[RuntimeValue]], /, *arguments: _P.args, **keywords: _P.kwargs
    ) -> list[RuntimeValue]:
        """Run one call, and wait for the device."""
        with self._lock:
            self._pending, self._spans = [], []
            start = time.perf_counter()
            results = run(*arguments, **keywords)
            if self._device:
                self._device.synchronize()
            self._add_since(CALL, start)
            self._read_events()
            for span in self._spans:
                self._profile._add(*span)
            self._pending, self._spans = [], []
            return results


def profiled(
    title: str, runner: Runner, run: Callable[_P, list[RuntimeValue]]
) -> tuple[Profile, Callable[_P, list[RuntimeValue]]]:
    """An empty profile, and a version of `run` that adds to it. `run` makes one call of the runner."""
    profile = Profile(title)
    return profile, partial(_Profiler(profile, runner).call, run)
