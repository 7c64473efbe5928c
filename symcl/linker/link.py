"""The linker's entry point, which turns a closed graph into a callable."""

from symcl.configuration import CompileFlags
from symcl.graph.core import Variable
from symcl.linker.array import Runner
from symcl.linker.base_device import Device, NumpyDevice
from symcl.linker.interpreter import Interpreter
from symcl.opt.passes import ALL
from symcl.opt.simplify import simplify


def optimised(
    inputs: list[Variable], outputs: list[Variable], device: Device, excluding: frozenset[str]
) -> list[Variable]:
    """The outputs after the rewrites that the device's back end starts from."""
    if isinstance(device, NumpyDevice):  # the reference must not share the optimiser's mistakes
        excluding |= ALL - {"stabilise"}
    return simplify(outputs, excluding, inputs)


def link(
    inputs: list[Variable], outputs: list[Variable], device: Device, excluding: frozenset[str], flags: CompileFlags
) -> Runner:
    """A runner for the graph on the device, optimised by all passes but those named."""
    outputs = optimised(inputs, outputs, device, excluding)
    if isinstance(device, NumpyDevice):
        return Interpreter(inputs, outputs, device)
    # Imported late, because it brings in the code generator, which the interpreter does without.
    from symcl.linker.execution.program import CompiledProgram

    return CompiledProgram(inputs, outputs, device, excluding, flags)
