"""The self-test of a device's matrix instructions, which runs before any result depends on them."""

import warnings
from dataclasses import replace
from functools import cache, partial

import numpy as np

from symcl.codegen.matmul.async_copy import AsyncCopyTiling, SwappedAsyncCopyTiling
from symcl.codegen.matmul.atoms.table import Atom, atoms_for
from symcl.codegen.matmul.register_staged import RegisterStagedTiling
from symcl.codegen.matmul.schedules import Schedule
from symcl.codegen.matmul.tiling import AtomTiling
from symcl.codegen.matmul.writer import MatmulWriter
from symcl.errors import DeviceError, SymclWarning
from symcl.graph.interpreter.test_values import without_test_values
from symcl.graph.ops.contractions import Contraction
from symcl.graph.types import TensorType
from symcl.linker.launch.plan import Plan
from symcl.linker.opencl.device import OpenCLDevice
from symcl.linker.planning.plan_spec import GeneratedCode
from symcl.opt.partition import Stage
from symcl.opt.request import Request
from symcl.opt.specialise import specialise


def _largest(kind: type[AtomTiling], writer: MatmulWriter, schedules: list[Schedule]) -> Schedule:
    """The tiling that asks for the most local memory, which can be more than the driver admits to."""
    tilings = [s.tiling for s in schedules if isinstance(s.tiling, kind)]
    return Schedule(max(tilings, key=lambda tiling: tiling.local_memory), 1)


def _multiplies_exactly(device: OpenCLDevice, atom: Atom, kind: type[AtomTiling], precision: str) -> bool:
    """Small integers are exact in every format, so any difference is a fault."""
    a, b = np.random.default_rng(0).integers(-8, 9, (2, 260, 352)).astype("float32")
    is_b_k_major = kind is not SwappedAsyncCopyTiling
    b, labels = (b, (1, 2)) if is_b_k_major else (np.ascontiguousarray(b.T), (2, 1))
    with without_test_values():
        inputs = [TensorType("float32", [False, False])() for _ in range(2)]
        node = Contraction((0, 2), labels, (0, 1)).make_node(*inputs)
    target = replace(device.target, matrix_atom=atom.name, matmul_precision=precision)
    request = Request([a.shape, b.shape], {}, {}, {}, (), ())
    specialisation = specialise(Stage([node], inputs, node.outputs, set()), request, target, frozenset())
    plan = Plan.of(GeneratedCode(specialisation, device, partial(_largest, kind)), device)
    plan.bind({}, {})
    return np.array_equal(plan.run([a, b])[0], a @ (b.T if is_b_k_major else b))


@cache
def working_atom(device: OpenCLDevice, precision: str) -> str:
    """The name of the best matrix instructions that give right results on the device, or ""."""
    for atom in atoms_for(device.target):
        rounding = "tf32" if precision == "float32" else precision  # narrow floats take these paths in any case
        cases: list[tuple[type[AtomTiling], str]] = [
            (RegisterStagedTiling, precision if atom.gains_from_3xtf32(device.target) else rounding),
            (AsyncCopyTiling, rounding),
            *[(SwappedAsyncCopyTiling, "tf32")] * (precision != "float32"),
        ]
        try:
            if all(_multiplies_exactly(device, atom, *case) for case in cases):
                return atom.name
            reason = "they gave a wrong result"
        except DeviceError as error:
            reason = str(error).splitlines()[0]
        message = f"The {atom.name} instructions of {device} are not used, so matmuls will be slower: {reason}"
        warnings.warn(message, SymclWarning, stacklevel=2)
    return ""
