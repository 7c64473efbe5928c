"""`function` and `shared` against the results observed on Theano 1.0.5, and the departures in docs/theano.md."""

import pickle

import numpy as np
import pytest
from tables import V

import symcl
import symcl.tensor as T
from symcl import In
from symcl import function as F
from symcl import shared as S
from symcl.errors import MissingInputError, UnusedInputError
from symcl.ifelse import ifelse

f, d, i, fs, ds = T.fvector("f"), T.dvector("d"), T.ivector("i"), T.fscalar("fs"), T.dscalar("ds")


@pytest.fixture(autouse=True)
def _float64():
    with symcl.change_flags(floatX="float64"):
        yield


def check(got, expected, dtype="float64"):
    got = got.get_value() if isinstance(got, symcl.SharedVariable) else got
    assert type(got) is np.ndarray
    np.testing.assert_array_equal(got, np.array(expected, dtype), strict=True)


def updating(p, *expressions):
    return F([], [], updates=[(p, expression(p)) for expression in expressions])


REFUSED = {
    "two updates": (ValueError, "twice", lambda: updating(S(1.0), lambda p: p + 1, lambda p: p + 2)),
    "wider update": (TypeError, "warn_float64", lambda: updating(V([1], "float32"), lambda p: p * ds)),
    "narrower update": (TypeError, "astype", lambda: updating(V([1]), lambda p: p.astype("float32"))),
    "update of another rank": (TypeError, "axes", lambda: updating(V([1]), T.sum)),
    "update of an input": (TypeError, "shared", lambda: F([d], [], updates={d: d + 1})),
    "given input": (RuntimeError, "both an input", lambda: F([d], (d * 2).sum(), givens={d: d + 1})),
    "given of another dtype": (TypeError, "float64", lambda: F([f], d * 2, givens={d: f})),
    "circular givens": (ValueError, "each other", lambda: F([], d, givens={d: ds * [1], ds: d.sum()})),
    "unused input": (UnusedInputError, r"Input 1 \(f\)", lambda: F([d, f], d * 2)),
    "repeated input": (UnusedInputError, "twice", lambda: F([d, d], d * 2)),
    "missing input": (MissingInputError, "value for f(.|\n)*T.fvector", lambda: F([d], d + f)),
    "shared input": (TypeError, "givens", lambda: F([S(1.0)], [])),
    "constant input": (TypeError, "givens", lambda: F([T.constant(1)], [])),
    "bare input": (TypeError, "list", lambda: F(d, d * 2)),
    "number as output": (TypeError, "output", lambda: F([], 1)),
    "float64 array": (TypeError, r"Input 0 \(f\).*allow_input_downcast", lambda: F([f], f * 1)(np.ones(1))),
    "inexact list": (TypeError, "float32", lambda: F([f], f * 1)([0.1])),
    "inexact number": (TypeError, "float32", lambda: F([fs], fs * 1)(0.1)),
    "int64 array": (TypeError, "int32", lambda: F([i], i * 1)(np.ones(1, "int64"))),
    "wrong rank": (TypeError, "axes", lambda: F([d], d * 1)(1.0)),
    "long broadcastable axis": (TypeError, "extent 1", lambda: F([r := T.drow()], r)(np.ones((2, 2)))),
    "strict input": (TypeError, "strict", lambda: F([In(d, strict=True)], d)([1.0])),
    "inexact set_value": (TypeError, "float32", lambda: V([1], "float32").set_value(np.array([0.1]))),
    "ifelse of two dtypes": (TypeError, "dtype", lambda: ifelse(ds > 0, f, d)),
    "too few arguments": (TypeError, "Missing", lambda: F([d], d)()),
    "too many arguments": (TypeError, "Too many", lambda: F([d], d)([1], [1])),
    "unknown keyword": (TypeError, "Did you mean 'ds'", lambda: F([ds], ds)(dss=1)),
    "argument given twice": (TypeError, "already", lambda: F([ds], ds)(1, ds=1)),
    "unknown mode": (ValueError, "FAST_RUN", lambda: F([d], d, mode="FASTRUN")),
    "unknown pass": (ValueError, "fusion", lambda: symcl.Mode().excluding("fusoin")),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    error, message, action = REFUSED[name]
    with pytest.raises(error, match=message):
        action()


def test_updates_are_simultaneous():
    p, q = S(1.0), S(2.0)
    check(F([], p, updates=[(p, q), (q, p)])(), 1)
    check(p, 2)
    check(q, 1)


def test_an_update_may_change_the_shape_or_differ_in_pattern():
    p, q = V([1]), V([5])
    F([], [], updates=[(p, T.concatenate([p, p])), (q, T.ones((1,)))])()
    check(p, [1, 1])
    check(q, [1])


def test_default_updates():
    p = S(0)
    p.default_update = p + 1
    F([], p)()
    F([], p, no_default_updates=True)()
    F([], p, no_default_updates=[p])()
    F([], T.constant(1))()
    p.eval()
    check(p, 2, "int64")


def test_a_default_update_brings_in_others_and_takes_givens():
    p, q = S(0.0), S(1.0)
    p.default_update, q.default_update = p + q, q + ds
    F([], p, givens={ds: 10})()
    check(p, 1)
    check(q, 11)


def test_givens_replace_what_an_update_reads_but_not_its_target():
    p = S(1.0)
    F([ds], [], updates=[(p, p + 1)], givens={p: ds})(10)
    check(p, 11)


@pytest.mark.parametrize("step", [1, -1])
def test_givens_apply_to_each_other_in_any_order(step):
    x, y = T.dscalars("xy")
    check(F([ds], x, givens=[(x, y + 1), (y, ds * 2)][::step])(1), 3)


def test_givens_may_be_arrays_unused_or_mention_their_key():
    check(F([], d * 2, givens={d: np.ones(2)})(), [2, 2])
    check(F([], ds * 2, givens={ds: S(1.0), fs: S(np.float32(1))})(), 2)
    p = S(1.0)
    check(F([], p * 2, givens={p: p + 1})(), 4)


def test_givens_may_change_types_if_not_strict():
    check(F([f], d * 2, givens={d: f}, rebuild_strict=False)([1]), [2], "float32")


def test_an_intermediate_can_be_an_input():
    y = d * 2
    check(F([y], y + 1)([1]), [2])


def test_arguments_are_converted():
    check(F([f], f * 1)([0.5, 1]), [0.5, 1], "float32")
    check(F([f], f * 1, allow_input_downcast=True)(np.array([0.1])), [0.1], "float32")
    check(F([d], d * 1)(np.ones(1, "int64")), [1])
    check(F([i], i * 1)([1, 2.0]), [1, 2], "int32")
    check(F([i], i * 1, allow_input_downcast=True)([1.7]), [1], "int32")


def test_only_a_single_float_is_rounded_to_floatx():
    with symcl.change_flags(floatX="float32"):
        check(F([fs], fs * 1)(0.1), 0.1, "float32")
        with pytest.raises(TypeError):
            F([f], f * 1)([0.1])


def test_results_take_the_form_of_the_outputs():
    assert F([ds], [ds * 2])(1) == F([ds], (ds * 2,))(1) == [2]
    assert F([])() == F([], [])() == []
    assert F([ds], {"a": ds * 2})(1) == {"a": 2}
    assert F([ds], {"a": ds * 2, "b": ds})(1, output_subset=["b"]) == {"b": 1}


def test_defaults_and_keywords():
    g = F([d, In(ds, value=3)], d * ds)
    assert [g([1]), g([1], 2), g(ds=4, d=[1]), g([1])] == [3, 2, 4, 3]


def test_results_never_alias():
    a, p = np.ones(1), V([0])
    first, second, view = F([d], [d, d, d[:]], updates={p: d})(a)
    assert not any(np.shares_memory(x, y) for x, y in [(first, a), (view, a), (first, second)])
    a[0] = first[0] = 7
    check(p, [1])


def test_shared_values_are_copied_even_if_borrowed():
    a = np.ones(1)
    p, q = S(a), S(a, borrow=True)
    a[0] = 5
    p.get_value()[0] = q.get_value(borrow=True)[0] = 7
    check(p, [1])
    check(q, [1])


def test_set_value_may_change_the_shape():
    p = V([1])
    p.set_value([1, 2, 3])
    check(p, [1, 2, 3])


def test_a_function_pickled_alone_has_its_own_state():
    p = V([1])
    h = pickle.loads(pickle.dumps(F([], p, updates=[(p, p + 1)])))
    h()
    check(h(), [2])
    check(p, [1])


def test_clone():
    p = V([1])
    check(symcl.clone(p * d, {d: p + 1}).eval(), [2])


def test_ifelse_is_lazy():
    check(ifelse(V(1, "int8"), V([1]), V([1, 2])[V([9], "int32")]).eval(), [1])


def test_test_values():
    with symcl.change_flags(compute_test_value="raise"):
        x = T.dvector()
        x.tag.test_value = np.ones(2)
        check((x * 2).tag.test_value, [2, 2])
