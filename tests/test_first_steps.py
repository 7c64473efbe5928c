"""What lowering adds to a loop's body, such as a weight's copy in another layout, is made only at the first step."""

import numpy as np
import pytest
from support.targets import assert_close, checked_function, device_for, numbers

import symcl
import symcl.tensor as T


def once(function):
    return sum(kernel.runs_once for kernel in function._runner.kernels())


def layers():
    """Temporaries as large as the packed weights, which would take their buffers if those were free."""
    x, v, w = T.ftensor3(), T.fmatrix(), T.fmatrix()
    y, _ = symcl.scan(lambda row, h: T.tanh(T.tanh(T.tanh(row + h @ v) @ w.T) @ v), x, T.zeros_like(x[0]))
    return [x, v, w], [y, *symcl.grad((y * y).sum(), [v, w])]


def test_weights_are_packed_once_for_each_call():
    inputs, outputs = layers()
    function = symcl.function(inputs, outputs, device=device_for("cpu"))
    reference = symcl.function(inputs, outputs, device="numpy")
    for seed in range(2):
        arguments = numbers(5, 40, 40, seed=seed), numbers(40, 40, seed=seed) / 8, numbers(40, 40, seed=seed + 2) / 8
        assert_close(function(*arguments), reference(*arguments), 1e-4)
    assert once(function) == 2
    assert str(function.explain(*arguments)).count("runs only at the loop's first step") == 2


def test_later_steps_launch_fewer_kernels(monkeypatch):
    inputs, outputs = layers()
    arguments = numbers(6, 40, 40), numbers(40, 40) / 8, numbers(40, 40, seed=1) / 8
    counts = {}
    for excluded in ((), ("loop_invariants",)):
        mode = symcl.Mode().excluding(*excluded)
        function = checked_function(inputs, outputs[:1], arguments, device_for("cpu"), 1e-4, mode=mode)
        seen = counts[excluded] = []
        for plan in (stage.plan for stage in function._runner.stages()):
            counted = [lambda launch=launch, seen=seen: seen.append(1) or launch() for launch in plan._launches]
            monkeypatch.setattr(plan, "_launches", counted)
            plan.needs_events = True
        function(*arguments)
    assert len(counts["loop_invariants",]) - len(counts[()]) >= 5


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_a_convolution_and_a_scatter_with_fixed_operands(target):
    x, w, places = T.ftensor4(), T.ftensor4(), T.lvector()

    def step(h):
        h = T.tanh(T.nnet.conv2d(h, w, border_mode="half"))
        return T.inc_subtensor(h[places], h[:3] / 2)

    y, _ = symcl.scan(step, None, x, n_steps=4)
    arguments = numbers(4, 8, 5, 5), numbers(8, 8, 3, 3) / 8, np.array([3, 0, 3])
    function = checked_function([x, w, places], [y], arguments, device_for(target), 1e-4)
    assert once(function) >= 2
    with pytest.raises(IndexError, match="7"):
        function(*arguments[:2], [1, 7, 0])
    debugged = symcl.function([x, w, places], [y], device=device_for(target), mode="DebugMode")
    assert_close(debugged(*arguments), function(*arguments))
