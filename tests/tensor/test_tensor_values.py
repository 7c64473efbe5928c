"""What inputs and shared variables accept."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import symcl.tensor as T
from symcl import DeviceArray, change_flags, shared
from symcl.errors import ConfigError
from symcl.graph.core import hooks
from symcl.tensor.values import filter_value


@pytest.mark.parametrize(
    "type, value",
    [
        (T.fvector, [0.5, 1, float("nan")]),
        (T.ivector, [1, 2.0]),
        (T.ivector, []),
        (T.ivector, range(3)),
        (T.bscalar, np.int64(3)),
        (T.dvector, np.ones(2, "int64")),
        (T.fvector, np.arange(6, dtype=">f4")[::-2]),
        (T.dmatrix, np.asfortranarray([[1.0, 2], [3, 4]])),
        (T.dmatrix, pd.DataFrame({"a": [1, 2], "b": [0.5, 1.5], "c": [True, False]})),
        (T.lvector, pd.Series([3, 4], index=[7, 0])),
        (T.drow, [[1, 2]]),
    ],
)
def test_accepted(type, value):
    result = filter_value(type, value)
    assert result.__class__ is np.ndarray and result.dtype == np.dtype(type.dtype)
    np.testing.assert_array_equal(result, np.array(value, "float64"))


@pytest.mark.parametrize(
    "type, value, words",
    [
        (T.fvector, np.ones(1), "allow_input_downcast"),
        (T.ivector, np.ones(1, "int64"), "could change values"),
        (T.fvector, [0.1], "could change values"),
        (T.fscalar, 0.1, "could change values"),
        (T.ivector, [1.5], "could change values"),
        (T.bvector, [300], "could change values"),
        (T.TensorType("uint64", ()), -1, "could change values"),
        (T.lscalar, 2**70, "64 bits"),
        (T.dvector, 1.0, "must have 1 axes"),
        (T.drow, np.ones((2, 2)), "extent 1"),
        (T.dmatrix, [[1], [2, 3]], "rectangular"),
        (T.dvector, ["1"], "real numbers"),
        (T.dscalar, None, "real numbers"),
        (T.dvector, np.ones(1, complex), "real numbers"),
        (T.dvector, T.dvector(), "symbolic"),
        (T.dvector, np.ma.masked_all(2), "mask"),
        (T.dmatrix, scipy.sparse.eye(2), "toarray"),
    ],
)
def test_refused(type, value, words):
    with pytest.raises(TypeError, match=f"^Input x .*{words}"):
        filter_value(type, value, what="Input x")


def test_downcasting():
    assert filter_value(T.ivector, [1.7], allow_downcast=True) == [1]
    with change_flags(floatX="float32"):
        assert filter_value(T.fscalar, 0.1) == np.float32(0.1)
        for type, value, allowed in ((T.fvector, [0.1], None), (T.fscalar, 0.1, False)):
            with pytest.raises(TypeError):
                filter_value(type, value, allow_downcast=allowed)


def test_matching_arrays_are_not_copied(tmp_path):
    array, on_device = np.ones(2), DeviceArray.from_numpy(np.ones(2))
    assert filter_value(T.dvector, array) is array and filter_value(T.dvector, on_device) is on_device
    mapped = np.memmap(tmp_path / "data", "float64", "w+", shape=2)
    assert np.shares_memory(filter_value(T.dvector, mapped), mapped)
    with pytest.raises(TypeError, match="DeviceArray of float64"):
        filter_value(T.fvector, on_device)


def test_a_shared_value_is_never_aliased():
    array = np.ones(2)
    p = shared(array, borrow=True)
    array[0] = 5
    p.get_value(borrow=True)[1] = 7
    assert p.get_value().tolist() == [1, 1]
    p.set_value(array, borrow=True)
    array[1] = 9
    assert p.eval().tolist() == [5, 1]


def test_a_refused_value_changes_nothing():
    p, exact = shared(np.float32([1]), "p"), shared(np.ones(1), strict=True)
    for variable, value in ((p, np.array([0.1])), (p, [[1]]), (exact, [2.0]), (exact, np.float32([2]))):
        with pytest.raises(TypeError, match="shared variable"):
            variable.set_value(value)
        assert variable.get_value() == [1]
    with pytest.raises(AttributeError, match="set_value"):
        p.value = 3


def test_shared_options():
    p = shared(np.ones((1, 2), ">f4"), allow_downcast=True, broadcastable=(True, False))
    p.eval()  # the clone must not inherit this compiled function
    twin = p.clone()
    p.set_value(np.full((1, 3), 0.1))
    assert p.type == T.frow and p.get_value().tolist() == [[np.float32(0.1)] * 3]
    twin.zero()
    assert twin.eval().tolist() == [[0, 0]]
    assert shared(DeviceArray.from_numpy(np.int8([4]))).get_value() == [4]
    with pytest.raises(ConfigError, match="openclP"):
        shared(1, device="graphics")
    with pytest.raises(TypeError, match="real numbers"):
        shared({"a": 1})


def test_eval_compiles_once(monkeypatch):
    calls, original = [], hooks.function
    monkeypatch.setattr(hooks, "function", lambda *args: calls.append(args) or original(*args))
    x, y = T.dscalars("xy")
    z = x - y
    assert [z.eval({x: 5, y: 1}), z.eval({y: 5, x: 1}), len(calls)] == [4, -4, 1]
