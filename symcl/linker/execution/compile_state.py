"""The compile state that the stages of one function share."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from symcl.codegen.matmul.kernels import ScheduleChooser
from symcl.errors import SymclWarning
from symcl.graph.core import Variable
from symcl.graph.garbage_collection import deferred_gc
from symcl.graph.source_info import located
from symcl.linker.array import DeviceArray, RuntimeValue
from symcl.linker.autotune.atom_check import working_atom
from symcl.linker.autotune.database import load_results
from symcl.linker.autotune.search import Autotuner
from symcl.linker.launch.plan import Plan
from symcl.linker.opencl.device import OpenCLDevice
from symcl.linker.planning.declared_sizes import DeclaredSizes
from symcl.linker.planning.plan_cache import CachedPlan
from symcl.linker.planning.plan_spec import GeneratedCode
from symcl.opt.partition import Stage
from symcl.opt.request import Request, Rows
from symcl.opt.specialise import specialise
from symcl.opt.target import Target

_MIN_NODES_TO_CACHE = 100  # a smaller stage is planned in a moment


@dataclass
class CompileState:
    """One function's compile state: its device, options, autotuner and pending index checks."""

    device: OpenCLDevice
    excluding: frozenset[str]
    precision: str
    vendor_kernels: bool
    tuner: Autotuner
    choose: ScheduleChooser | None = None  # overrules the tuner
    make_plan: Callable[[Stage, GeneratedCode, OpenCLDevice], Plan] | None = None  # for instrumented plans
    on_compiled: Callable[[float], None] | None = None  # called with the start time of each finished compilation
    unchecked: dict[Plan, None] = field(default_factory=dict)  # plans whose index checks have run and not been read
    warned: bool = False
    sizes: DeclaredSizes = field(default_factory=DeclaredSizes)

    def _target(self, has_matmuls: bool) -> Target:
        """The device's limits, with the matrix instructions that a stage's matmuls may use."""
        target = self.device.target
        if not (self.vendor_kernels and has_matmuls):
            return replace(target, matrix_atom="")
        atom = target.matrix_atom or working_atom(self.device, self.precision)
        return replace(target, matrix_atom=atom, matmul_precision=self.precision)

    @deferred_gc()
    def new_plan(self, stage: Stage, request: Request, excluding: frozenset[str], rows: Rows | None) -> Plan:
        """A plan that accepts the request. Raises the error of the first node that its shapes do not fit."""
        device, has_matmuls = self.device, any(node.op.uses_matrix_instructions for node in stage.nodes)
        target = self._target(has_matmuls)
        tuned = load_results(device.info) if has_matmuls and target.heuristics.tunes_matmuls else {}

        @deferred_gc()  # `explain` may call it later
        def compile_stage() -> GeneratedCode:
            specialisation = specialise(stage, request, target, excluding, rows)
            return GeneratedCode(specialisation, self.choose or self.tuner.chooser(specialisation, tuned))

        if self.make_plan:
            plan = self.make_plan(stage, compile_stage(), device)
        elif self.choose or self.tuner.has_budget or len(stage.nodes) < _MIN_NODES_TO_CACHE:
            plan = Plan.of(compile_stage(), device)
        else:
            schedules = {key: result.schedule for key, result in tuned.items()}
            cached = CachedPlan(stage, request, device.info, (target, sorted(excluding), rows, schedules))
            for spec in cached.specs():
                plan = Plan(spec, device, compile_stage)
                if plan.accepts({symbol.name: value for symbol, value in request.symbols.items()}, request.host_values):
                    break
            else:
                plan = Plan.of(compile_stage(), device)
                cached.store(plan.spec)
        if (node := plan.spec.demoted) and not self.warned:
            self.warned = True
            message = f"{device} has no float64, so float64 that comes from promotion is computed in float32."
            warnings.warn(located(message, node.origin), SymclWarning, stacklevel=2)
        return plan

    def raise_failed_checks(self) -> None:
        """Call this before anything that the device computed is used on the host."""
        while self.unchecked:
            plan = next(iter(self.unchecked))
            plan.raise_failed_check()
            del self.unchecked[plan]

    def read(self, value: RuntimeValue, variable: Variable) -> np.ndarray:
        """A value on the host, in the graph's dtype."""
        if type(value) is DeviceArray:
            self.raise_failed_checks()
            value = value.get()
        return value.astype(variable.dtype, copy=False)
