"""The smallest elements and the largest arrays."""

import numpy as np
import pytest
from support.targets import assert_close, checked_function, device_for, numbers

import symcl
import symcl.tensor as T
from symcl.graph.dtypes import DTYPES


@pytest.mark.parametrize("target", ["real", "small"])
def test_float16_is_stored_in_two_bytes_and_computed_in_float32(target):
    x, scale, i = T.matrix(dtype="float16"), T.scalar(dtype="float16"), T.ivector()
    a, b, rows = numbers(37, 20, dtype="float16"), numbers(20, 12, dtype="float16"), np.array([3, 3, -1], "int32")
    w = symcl.shared(b)
    history, _ = symcl.scan(lambda row, state: T.tanh(row + state), x, x[0])
    outputs = [x @ w, T.nnet.softmax(x), x * scale + x, T.ones_like(x).cumsum()[-1:].repeat(9).sum(), x[i], T.sort(x)]
    outputs += [T.inc_subtensor(x[i], scale), history, x.max(0), symcl.grad(T.tanh(x @ w).sum(), w)]
    function = symcl.function([x, scale, i], outputs, updates={w: w * scale}, device=device_for(target))
    wanted = symcl.function([x, scale, i], outputs, device="numpy")(a, 0.5, rows)
    results = function(a, 0.5, rows)
    assert_close(results, wanted, 4e-3)
    assert {result.dtype.name for result in results} == {"float16"}
    assert (w.get_value() == b / 2).all() and w.storage.nbytes == b.nbytes
    assert (results[2] == a * np.float16(0.5) + a).all()


def test_float16_rounds_as_numpy_does():
    halves = np.arange(2**16, dtype="uint16").view("float16")
    finite = np.sort(halves[np.isfinite(halves)]).astype("float32")
    between = np.r_[(finite[1:] + finite[:-1]) / 2, 65519, 65520, 1e9].astype("float32")
    x, y = T.vector(dtype="float16"), T.fvector()
    outputs = [x.astype("float32"), y.astype("float16"), y.astype("float16").astype("float32")]
    with np.errstate(over="ignore", invalid="ignore"):
        wanted = [halves.astype("float32"), between.astype("float16"), between.astype("float16").astype("float32")]
    for got, right in zip(symcl.function([x, y], outputs)(halves, between), wanted):
        np.testing.assert_array_equal(got, right, strict=True)


def test_indices_past_two_to_the_31_without_the_memory():
    """Nothing this long is ever stored, so any device can check the arithmetic."""
    n = T.lscalar()
    counted = T.arange(n)
    function = symcl.function([n], [counted[-3:], counted.reshape((-1, 2**16))[-1, :: 2**14], counted[:: 2**31]])
    size = 2**33
    assert [result.tolist() for result in function(size)] == [
        [size - 3, size - 2, size - 1],
        list(range(size - 2**16, size, 2**14)),
        list(range(0, size, 2**31)),
    ]


@pytest.mark.large_memory
@pytest.mark.parametrize("fixed", [True, False], ids=["fixed_extents", "changing_extents"])
def test_arrays_past_two_to_the_31_elements(fixed):
    rows, columns = 2**21 + 1027, 1024
    size, n = rows * columns, T.lscalar()
    filled = (T.arange(size if fixed else n) % 101).astype("int8").reshape((-1, columns))
    make = symcl.function(
        [n], symcl.Out(T.set_subtensor(filled[-1, -5], 120), on_device=True), on_unused_input="ignore"
    )
    array, x, i = make(size), T.bmatrix(), T.lvector()

    def row(number):
        return np.arange(number * columns, (number + 1) * columns) % 101

    last = row(rows - 1)
    last[-5] = 120
    whole, rest = divmod(size, 101)
    total = whole * 5050 + rest * (rest - 1) // 2 + 120 - (size - 5) % 101
    outputs = [x.sum(), x.sum(0).sum(), x.argmax(), x.max(1)[-2:], x[i], x.flatten()[i + 2**31], x[-1]]
    results = symcl.function([x, i], outputs)(array, [0, 7, -2])
    wanted = [
        total,
        total,
        size - 5,
        [100, 120],
        [row(0), row(7), row(rows - 2)],
        (np.r_[0, 7, -2] + 2**31) % 101,
        last,
    ]
    for got, right in zip(results, wanted, strict=True):
        np.testing.assert_array_equal(got, right)
    turned = symcl.function([x], symcl.Out(x.T[:, ::-1] + np.int8(1), on_device=True))(array)
    corners = symcl.function([x], [x[:, 0], x[:, -1]])(turned)
    np.testing.assert_array_equal(corners, [last + 1, row(0) + 1])


@pytest.mark.large_memory
def test_a_matmul_past_two_to_the_31_elements():
    a, b = numbers(2**16 + 3, 8, dtype="float16"), numbers(8, 2**15, dtype="float16")
    x, y = T.matrix(dtype="float16"), T.matrix(dtype="float16")
    result = symcl.function([x, y], symcl.Out(x @ y, on_device=True))(a, b)
    wanted = a[[0, 2**15, 2**16]].astype("float32") @ b
    assert_close([symcl.function([x], x[:: 2**15])(result)], [wanted], 2e-3)


def test_a_long_float32_sum_does_not_drift():
    x, values = T.fvector(), np.full(2**24, 0.1, "float32")
    results = symcl.function([x], [x.sum(acc_dtype="float32"), x @ x])(values)
    np.testing.assert_allclose(results, [2**24 * 0.1, 2**24 * 0.01], 1e-4)


@pytest.mark.parametrize("target", ["real", "narrow_cpu", "wide_cpu"])
def test_vectors_of_every_dtype_at_odd_addresses(target):
    inputs = [T.vector(dtype=dtype) for dtype in DTYPES]
    values = [(np.arange(1189) % 7).astype(dtype) for dtype in DTYPES]
    outputs = [y for x in inputs for y in (x[1:], x[3:] * x[:-3], T.zeros_like(x))]
    checked_function(inputs, outputs, values, device_for(target), 0)
