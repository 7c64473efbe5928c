"""Which flags a function, its copies and `eval` obey."""

import copy
import pickle

import numpy as np
import pytest

import symcl
import symcl.tensor as T
from symcl import change_flags
from symcl.errors import ConfigError, UnusedInputError

COPIES = {"copy": copy.copy, "deepcopy": copy.deepcopy, "pickle": lambda f: pickle.loads(pickle.dumps(f))}
ONE = {"matmul_precision": "tf32", "vendor_kernels": False, "winograd": True, "optimizer_excluding": "fusion"}
OTHER = {"matmul_precision": "float32", "vendor_kernels": True, "winograd": False, "optimizer_excluding": ""}


def obeyed(function):
    state = function._runner._state
    return {
        "matmul_precision": state.precision,
        "vendor_kernels": state.vendor_kernels,
        "winograd": "winograd" not in state.excluding,
        "optimizer_excluding": "fusion" * ("fusion" in state.excluding),
    }


def square():
    x = T.fmatrix()
    return symcl.function([x], x @ x)


@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize(("made", "later"), [(ONE, OTHER), (OTHER, ONE)])
def test_copies_keep_the_flags_that_a_function_was_made_under(how, made, later):
    with change_flags(made):
        function = square()
    with change_flags(later):
        twin = COPIES[how](function)
    assert obeyed(function) == obeyed(twin) == obeyed(COPIES[how](twin)) == made


def test_a_copy_made_under_winograd_keeps_a_nan_in_its_windows():
    x, w = T.ftensor4(), symcl.shared(np.ones((32, 32, 3, 3), "float32"))
    function = symcl.function([x], T.nnet.conv2d(x, w, border_mode="half"))
    image = np.ones((3, 32, 32, 32), "float32")
    image[1, 2, 5, 5] = np.nan
    with change_flags(winograd=True):
        assert np.isnan(function.copy()(image)).sum() == 32 * 9


def test_a_copy_can_be_given_other_flags():
    function = square()
    assert obeyed(function.copy(flags={"Winograd": "on"})) == OTHER | {"winograd": True}
    with pytest.raises(ConfigError, match="keeps the flags .* but not floatX"):
        function.copy(flags={"floatX": "float32"})
    with pytest.raises(ConfigError, match="tf32"):
        function.copy(flags={"matmul_precision": "half"})


@pytest.mark.parametrize("how", COPIES)
def test_copies_are_profiled_by_the_flag_of_the_moment(how):
    function = square()
    with change_flags(profile=True):
        twin = COPIES[how](function)
    assert function.profile is None and twin.profile.rows == [] and COPIES[how](twin).profile is None


def test_a_flag_that_changes_between_two_evals_applies():
    x, unused = T.dscalar(), T.dscalar()
    y, given = T.log(1 + T.exp(x)), {x: 1000.0}
    with change_flags(device="numpy"), np.errstate(over="ignore"):
        assert y.eval(given) == 1000
        with change_flags(optimizer_excluding="stabilise"):
            assert y.eval(given) == np.inf
        with change_flags(mode="NanGuardMode"), pytest.raises(AssertionError, match="NaN"):
            y.eval({x: np.nan})
        with change_flags(on_unused_input="ignore"):
            assert y.eval(given | {unused: 0}) == 1000
        with pytest.raises(UnusedInputError):
            y.eval(given | {unused: 0})
        assert y.eval(given) == 1000


@pytest.mark.parametrize(("built", "compiled"), [("float64", "float16"), ("float32", "float64")])
def test_a_graph_keeps_the_floatx_that_it_was_built_under(built, compiled):
    rows = T.imatrix()
    with change_flags(floatX=built):
        sums, _ = symcl.scan(lambda row, total: total + (row / 3).sum(), rows, T.zeros(()))
        outputs = [(rows / 7).T[::2], sums, symcl.map(lambda row: (row / 3).max(), rows)[0]]
    values = np.arange(100001, 100007, dtype="int32").reshape(2, 3)
    with change_flags(floatX=compiled):
        results = symcl.function([rows], outputs)(values)
    for got, wanted in zip(results, [(values / 7).T[::2], (values / 3).sum(1).cumsum(), (values / 3).max(1)]):
        assert got.dtype == built
        np.testing.assert_allclose(got, wanted, rtol=4 * np.finfo(built).eps)
