"""DebugMode and NanGuardMode."""

import pickle

import numpy as np
import pytest
from support.targets import assert_close, numbers

import symcl
import symcl.tensor as T
from symcl.ifelse import ifelse

x, v = T.fmatrix("x"), T.fvector("v")
# Its OpenCL C and its NumPy meaning part ways above 5.
faulty = T.elementwise_op("faulty", "x", "x > 5 ? x * 1.01 : x", numpy=lambda x: x)


def test_the_kernel_that_disagrees_is_named_and_no_update_is_applied():
    calls = symcl.shared(np.int32(0))
    y = faulty(x.T)
    f = symcl.function([x], [T.exp(x).sum(), y], updates={calls: calls + 1}, mode="DebugMode")
    f([[1, 2, 3], [4, 5, 0]])
    pattern = r"kernel \w+ on opencl.* 1 of 6 elements of .*faulty.* At \(2, 1\) it gave 10.1, but NumPy gives 10.0"
    with pytest.raises(AssertionError, match=pattern + r"(?s:.*)y = faulty\(x.T\)"):
        f([[1, 2, 3], [4, 5, 10]])
    assert calls.get_value() == 1


def test_each_step_of_a_loop_is_checked():
    f = symcl.function([x, v], symcl.scan(lambda row, state: faulty(state + row), x, v)[0], mode="DebugMode")
    assert f([[1, 0], [2, 1], [0, 1]], [1, 0]).tolist() == [[2, 0], [4, 1], [4, 2]]
    with pytest.raises(AssertionError, match=r"At \(1,\) it gave 8.08"):
        f([[1, 0], [2, 1], [0, 7]], [1, 0])


def test_rounding_cancellation_and_nan_raise_no_false_alarm():
    images, filters = T.ftensor4(), symcl.shared(numbers(8, 3, 3, 3))
    features = T.nnet.conv2d(images, filters, border_mode="half")
    centred = features - features.mean((0, 2, 3), keepdims=True)
    cost = T.nnet.relu(centred).sum()
    outputs = [symcl.grad(cost, filters), centred.sum((0, 2, 3)), T.log(centred[0]), centred.argmax(1)]
    got = symcl.function([images], outputs, mode="DebugMode")(numbers(2, 3, 6, 6))
    assert_close(got[:1], symcl.function([images], outputs[:1], device="numpy")(numbers(2, 3, 6, 6)), 1e-4)
    assert np.abs(got[1]).max() < 1e-3 and np.isnan(got[2]).any()


def test_the_flag_and_a_pickle_keep_the_mode():
    with symcl.change_flags(mode="debugmode"):
        f = symcl.function([v], v + 1)
    assert type(pickle.loads(pickle.dumps(f)).maker.mode) is symcl.compile.DebugMode
    assert f.copy(device="numpy")([1]) == 2


def test_nan_guard_names_the_expression_inside_a_loop_or_a_branch():
    def step(row, state):
        root = T.sqrt(state - row)
        return ifelse(row > 1, T.log(row - 2), root) + 1

    f = symcl.function([v], symcl.scan(step, v, T.ones((), "float32"))[0], mode="NanGuardMode")
    assert f([0, 1]).tolist() == [2, 2]
    with pytest.raises(AssertionError, match=r"Elemwise\{log\} holds an infinity(?s:.*)T.log\(row - 2\)"):
        f([0, 2])
    with pytest.raises(AssertionError, match=r"Elemwise\{sqrt\} holds NaN(?s:.*)root = T.sqrt"):
        f([2.125, 0])


def test_nan_guard_names_the_element_and_its_operands():
    f = symcl.function([x, v], x / v, mode="NanGuardMode")
    with pytest.raises(AssertionError, match=r"2 of 6 elements, first at \(0, 2\), where it was given 3.0 and 0.0"):
        f([[1, 2, 3], [4, 5, 6]], [1, 1, 0])
