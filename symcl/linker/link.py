"""Turns a closed graph into something that can be called."""

from collections.abc import Callable
from typing import Any, TypeAlias

from symcl.configuration import CompileFlags
from symcl.graph.core import Variable
from symcl.linker.devices import Device, NumpyDevice
from symcl.linker.interpreter import Interpreter
from symcl.opt.passes import ALL, simplify

# Takes and returns NumPy arrays or DeviceArrays. It never writes into an input, and each result is new or an input.
Runner: TypeAlias = Callable[[list[Any]], list[Any]]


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
    from symcl.linker.execution.program import (
        CompiledProgram,  # brings in the code generator, which the interpreter does without
    )

    return CompiledProgram(inputs, outputs, device, excluding, flags)
