"""The self-test of a device's matrix instructions, which runs before any result depends on them."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import numpy as np

from symcl.codegen.matmul.async_copy import AsyncCopyTiling, SwappedAsyncCopyTiling
from symcl.codegen.matmul.register_staged import RegisterStagedTiling
from symcl.codegen.matmul.schedules import MatmulSchedule
from symcl.codegen.matmul.tiling import AtomTiling
from symcl.codegen.matmul.writer import MatmulWriter
from symcl.errors import DeviceError, SymclWarning
from symcl.graph.interpreter.test_values import without_test_values
from symcl.graph.ops.contractions import Contraction
from symcl.graph.types import TensorType
from symcl.linker.launch.plan import Plan
from symcl.linker.opencl.device import OpenCLDevice
from symcl.linker.planning.plan_spec import GeneratedCode
from symcl.opt.atoms import Atom, atoms_for
from symcl.opt.partition import Stage
from symcl.opt.request import Request
from symcl.opt.specialise import specialise
from symcl.opt.target import Target


class _Case(NamedTuple):
    """One matmul of the self-test."""

    kind: type[AtomTiling]
    precision: str
    dtype: str = "float32"  # of the inputs
    is_b_k_major: bool = True


def _cases(atom: Atom, target: Target, precision: str) -> Iterator[_Case]:
    """The kernels that the atom's formats allow, and that matmuls of this precision may use."""
    if not atom.has_tf32:
        for dtype, is_b_k_major in product(atom.formats, (True, False)):
            if dtype == "bfloat16":  # float32 inputs are rounded to it
                yield _Case(AsyncCopyTiling, "bfloat16", "float32", is_b_k_major)
            else:
                yield _Case(AsyncCopyTiling, "float32", dtype, is_b_k_major)
        return
    # Narrow floats take the paths of rounded operands, whatever the precision.
    rounding = "bfloat16" if precision == "bfloat16" and "bfloat16" in atom.formats else "tf32"
    yield _Case(RegisterStagedTiling, precision if atom.gains_from_3xtf32(target) else rounding)
    yield _Case(AsyncCopyTiling, rounding)
    if precision != "float32":
        yield _Case(SwappedAsyncCopyTiling, "tf32", is_b_k_major=False)


def _largest(kind: type[AtomTiling], writer: MatmulWriter, schedules: list[MatmulSchedule]) -> MatmulSchedule:
    """The tiling that asks for the most local memory, which can be more than the driver admits to."""
    tilings = [s.tiling for s in schedules if isinstance(s.tiling, kind)]
    if not tilings:
        raise DeviceError("none of their kernels fits the device")
    return MatmulSchedule(max(tilings, key=lambda tiling: tiling.local_memory), 1)


def _multiplies_exactly(device: OpenCLDevice, atom: Atom, case: _Case) -> bool:
    """Small integers are exact in every format, so any difference is a fault."""
    size = 260 if atom.has_tf32 else 264  # more than a tile, and a whole number of 16-byte pieces
    a, b = np.random.default_rng(0).integers(-8, 9, (2, size, 352)).astype("float32")
    wanted = (a @ b.T).astype(case.dtype)
    b, labels = (b, (1, 2)) if case.is_b_k_major else (b.T, (2, 1))
    with without_test_values():
        inputs = [TensorType(case.dtype, [False, False])() for _ in range(2)]
        node = Contraction((0, 2), labels, (0, 1)).make_node(*inputs)
    target = replace(device.target, matrix_atom=atom.name, matmul_precision=case.precision)
    request = Request([a.shape, b.shape], {}, {}, {}, (), ())
    specialisation = specialise(Stage([node], inputs, node.outputs, set()), request, target, frozenset())
    plan = Plan.of(GeneratedCode(specialisation, partial(_largest, case.kind)), device)
    plan.bind({}, {})
    return np.array_equal(plan.run([np.ascontiguousarray(x, case.dtype) for x in (a, b)])[0], wanted)


@cache
def working_atom(device: OpenCLDevice, precision: str) -> str:
    """The name of the best matrix instructions that give right results on the device, or ""."""
    for atom in atoms_for(device.target):
        try:
            if all(_multiplies_exactly(device, atom, case) for case in _cases(atom, device.target, precision)):
                return atom.name
            reason = "they gave a wrong result"
        except DeviceError as error:
            reason = str(error).splitlines()[0]
        message = f"The {atom.name} instructions of {device} are not used, so matmuls will be slower: {reason}"
        warnings.warn(message, SymclWarning, stacklevel=2)
    return ""
