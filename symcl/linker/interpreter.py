"""The reference back end, which runs a graph node by node with NumPy."""

from collections.abc import Sequence

from symcl.graph.core import Variable
from symcl.graph.interpreter.evaluation import NodeEvaluator, evaluate, evaluate_node
from symcl.linker.array import DeviceArray, RuntimeValue
from symcl.linker.base_device import Device


class Interpreter:
    """A runner that computes the outputs of a closed graph on the host, and stores them on `device`."""

    def __init__(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        device: Device,
        step: NodeEvaluator = evaluate_node,
    ) -> None:
        self.inputs, self.outputs, self.device, self.step = list(inputs), list(outputs), device, step

    def __call__(self, values: list[RuntimeValue]) -> list[RuntimeValue]:
        arrays = [value.get() if isinstance(value, DeviceArray) else value for value in values]
        results = evaluate(self.outputs, dict(zip(self.inputs, arrays, strict=True)), self.step)
        return [self.device.upload(result) for result in results]  # a copy, since a result may view an input
