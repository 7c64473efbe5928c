"""Small kernels that share a launch, and temporaries that share a buffer."""

import numpy as np
import pytest
from support.targets import checked_function, device_for, launches, numbers

import symcl
import symcl.tensor as T


def classifier():
    x, labels, scale = T.fmatrix(), T.ivector(), T.fscalar()
    parameters = [symcl.shared(numbers(*shape) / 4) for shape in ((37, 48), (48,), (48, 10), (10,))]
    hidden = T.tanh(x @ parameters[0] + parameters[1])
    loss = T.nnet.categorical_crossentropy(T.nnet.softmax(hidden @ parameters[2] + parameters[3]), labels).mean()
    outputs = [loss, *(scale * gradient for gradient in symcl.grad(loss, parameters))]
    return [x, labels, scale], outputs, [numbers(33, 37), np.arange(33, dtype="int32") % 10, np.float32(0.5)]


@pytest.mark.parametrize("target", ["large_gpu", "small"])
def test_sharing_saves_launches_and_changes_no_bit(target):
    inputs, outputs, arguments = classifier()
    shared = checked_function(inputs, outputs, arguments, device_for(target))
    mode = symcl.Mode().excluding("launch_packing")
    alone = symcl.function(inputs, outputs, mode=mode, device=device_for(target))
    for ours, theirs in zip(shared(*arguments), alone(*arguments), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert "horizontal_fusion" in launches(shared) and "horizontal_fusion" not in launches(alone)
    assert len(launches(shared)) < len(launches(alone))


def test_a_shared_launch_reports_a_wrong_index():
    inputs, outputs, (x, labels, scale) = classifier()
    function = checked_function(inputs, outputs, [x, labels, scale], device_for("large_gpu"))
    with pytest.raises(IndexError, match="10"):
        function(x, labels + 1, scale)
    assert np.isfinite(function(x, labels, scale)[0])


def test_integer_arguments_reach_each_part_of_a_shared_launch():
    i, j, k = T.lscalars(3)
    y, z = symcl.shared(numbers(30, 12)), symcl.shared(numbers(9, 5))
    function = checked_function(
        [i, j, k], [y[i] + y[j], z[k].sum()], [np.int64(n) for n in (3, 4, 5)], device_for("large_gpu")
    )
    assert launches(function) == ["horizontal_fusion"]
