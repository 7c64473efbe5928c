"""A call that fails says why, and leaves the shared variables and the function as they were."""

import re
import warnings

import numpy as np
import pytest
from support.targets import assert_close, device_for, numbers

import symcl
import symcl.tensor as T
from symcl.errors import BuildError, DeviceError, DeviceMemoryError, SymclWarning
from symcl.linker.opencl.device import OpenCLDevice

WRONG = [5, -6, 2**31 - 1, -(2**31), 2**32, 2**32 + 1, 2**63 - 1, -(2**63)]


@pytest.mark.parametrize("target", ["real", "gpu"])
@pytest.mark.parametrize("use", ["read", "set", "add", "loop"])
def test_an_index_out_of_range(target, use):
    table, calls, i = symcl.shared(numbers(5, 4)), symcl.shared(np.int32(0)), T.lvector()
    new = {
        "read": lambda: table + table[i].sum(0),
        "set": lambda: T.set_subtensor(table[i], 1),
        "add": lambda: T.inc_subtensor(table[i], 1),
        "loop": lambda: symcl.scan(lambda j, old: old + old[j], i, table)[0][-1],
    }[use]()
    function = symcl.function([i], [], updates={table: new, calls: calls + 1}, device=device_for(target))
    for wrong in WRONG:
        with pytest.raises(IndexError, match=r"(?s)axis 0 of extent 5.*test_failed_calls"):
            function([1, wrong, 2])
        assert (table.get_value() == numbers(5, 4)).all() and calls.get_value() == 0
    wanted = symcl.function([i], new, device="numpy")([4, -5, 4])
    function([4, -5, 4])
    assert_close([table.get_value(), calls.get_value()], [wanted, 1])


def test_an_index_is_checked_even_if_its_element_is_sliced_away_or_empty():
    x, i = T.fmatrix(), T.lvector()
    for output, value in [(x[i][:1], numbers(3, 2)), (x[i], numbers(3, 0)), (T.inc_subtensor(x[i], 1), numbers(0, 2))]:
        with pytest.raises(IndexError):
            symcl.function([x, i], output)(value, [0, 3])


def test_an_unsigned_index_does_not_wrap():
    x, i = T.fvector(), T.vector(dtype="uint64")
    with pytest.raises(IndexError):
        symcl.function([x, i], x[i])(numbers(3), np.array([2**64 - 1], "uint64"))


def test_a_shape_alone_needs_no_valid_index():
    x, i = T.fvector(), T.lvector()
    assert symcl.function([x, i], x[i].shape[0])(numbers(2), [9]) == 1


def test_a_wrong_shape_a_lack_of_memory_and_a_failed_build(monkeypatch):
    device = OpenCLDevice(symcl.get_device().info)
    total, x, n = symcl.shared(np.zeros(3, "float32")), T.fvector(), T.lscalar()
    function = symcl.function([x, n], T.alloc(x, n, 3).cumsum(0), updates={total: total + x}, device=device)
    ones = np.ones(3, "float32")

    def refuse(*_):
        raise BuildError("the driver refused")

    with monkeypatch.context() as patch, pytest.raises(BuildError):
        patch.setattr(device, "build", refuse)
        function(ones, 2)
    for done, (arguments, error) in enumerate(
        [((numbers(4), 2), ValueError), ((ones, -1), ValueError), ((ones, 2**42), DeviceMemoryError)]
    ):
        with pytest.raises(error):
            function(*arguments)
        assert total.get_value().tolist() == [done] * 3
        assert function(ones, 2).tolist() == [[1] * 3, [2] * 3]


def test_float64_is_refused_where_there_is_none():
    x = T.dvector()
    with pytest.raises(DeviceError, match="floatX=float32"):
        symcl.function([x], x + 1, device=device_for("small"))
    with pytest.raises(DeviceError, match="floatX=float32"):
        symcl.function([], symcl.shared(np.zeros(2)) + 1, device=device_for("small"))


def test_promotion_to_float64_is_computed_in_float32_with_one_warning():
    x, i = T.fmatrix(), T.lvector()
    promoted = x * i + np.linspace(0, 1, 3)
    history, _ = symcl.scan(lambda row, total: total + T.sqrt(abs(row)), promoted, T.zeros_like(promoted[0]))
    outputs = [promoted, promoted.sum(), history, promoted @ promoted.T]
    function = symcl.function([x, i], outputs, device=device_for("small"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (4, 5):
            results = function(numbers(rows, 3), [1, 2, 3])
    assert [(w.category, "float32" in str(w.message)) for w in caught] == [(SymclWarning, True)]
    assert_close(results, symcl.function([x, i], outputs, device="numpy")(numbers(5, 3), [1, 2, 3]))
    assert {result.dtype.name for result in results} == {"float64"}
    assert not any(re.search(r"double(?!-)", k.text + repr(k.helpers)) for k in function._runner.kernels())


def test_a_float32_sum_is_accurate_without_float64_and_without_a_warning():
    x, values = T.fvector(), np.r_[1e8, np.ones(999), -1e8].astype("float32")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        results = symcl.function([x], [x.sum(), x.mean(), x.var()], device=device_for("small"))(values)
    np.testing.assert_allclose(results, [999, 999 / 1001, values.var(dtype="float64")], 1e-5)
