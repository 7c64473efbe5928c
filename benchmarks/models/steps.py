"""Compiling a problem's training or inference step."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import symcl
import symcl.optim
import symcl.tensor as T
from benchmarks.models.architectures import Layers
from benchmarks.models.problems import Problem

LEARNING_RATE, MOMENTUM = 1e-3, 0.9


@dataclass
class Step:
    """A compiled function with its arguments on the device. A call gives the loss, or the outputs, without waiting."""

    function: Any
    arguments: list[symcl.DeviceArray]
    velocities: list[Any]

    def __call__(self) -> symcl.DeviceArray:
        return self.function(*self.arguments)

    def first_gradients(self) -> list[np.ndarray]:
        """After exactly one step the velocities are the gradients, so the function that is timed is the one checked."""
        return [velocity.get_value() for velocity in self.velocities]


def compile_step(problem: Problem, training: bool, **options: Any) -> Step:
    """A step that starts from the twin's parameters. `options` go to `symcl.function`."""
    state = {name: value.numpy() for name, value in problem.twin.state_dict().items() if value.is_floating_point()}
    layers = Layers({name: symcl.shared(value, name=name) for name, value in state.items()}, training)
    arrays = [problem.inputs, problem.targets] if training else [problem.inputs]
    inputs = [T.TensorType(array.dtype, [False] * array.ndim)() for array in arrays]
    result, velocities = problem.forward(layers, inputs[0]), []
    if training:
        if problem.targets.dtype.kind == "f":
            result = T.sqr(result - inputs[1]).mean()
        else:
            result = T.nnet.categorical_crossentropy(T.nnet.softmax(result), inputs[1]).mean()
        parameters = [layers[name] for name, _ in problem.twin.named_parameters()]
        layers.updates |= symcl.optim.sgd(result, parameters, LEARNING_RATE, MOMENTUM)
        by_name = {variable.name: variable for variable in layers.updates}
        velocities = [by_name[f"{parameter.name}.velocity"] for parameter in parameters]
    function = symcl.function(inputs, symcl.Out(result, on_device=True), updates=layers.updates, **options)
    return Step(function, [symcl.DeviceArray.from_numpy(array) for array in arrays], velocities)
