"""The meaning of scan and its shorthands: Theano's observed results, and plain Python loops."""

import pickle

import numpy as np
import pytest
from tables import G, V, table_test

import symcl
import symcl.tensor as T
from symcl.errors import MissingInputError, ShapeError
from symcl.graph.ops.control import MAX_NESTING
from symcl.tensor.loops import OrderedUpdates, foldl, foldr, reduce, scan, scan_checkpoints, until
from symcl.tensor.loops import map as map_rows
from symcl.tensor.shared_randomstreams import RandomStreams

DEVICES = pytest.mark.parametrize("device", [None, "numpy"], ids=["device", "numpy"])


def out(*arguments, **keywords):
    return scan(*arguments, **keywords)[0]


def digits(a, b):
    return 10 * a + b


def plus(a, b):
    return a + b


def taps(values, positions):
    return {"input": V(values), "taps": positions}


def past(values, positions):
    return {"initial": V(values), "taps": positions}


test_theano_row = table_test(
    {
        "argument order": (lambda: out(lambda s, p, n: s + 10 * p + 100 * n, V([1, 2]), V(0), V(3)), [301, 3312]),
        "output taps": (lambda: out(digits, outputs_info=past([1, 2], [-2, -1]), n_steps=2), [12, 32]),
        "output taps reversed": (lambda: out(digits, outputs_info=past([1, 2], [-1, -2]), n_steps=2), [21, 212]),
        "sequence taps": (lambda: out(digits, taps([1, 2, 3, 4], [-1, 1])), [13, 24]),
        "taps backwards": (lambda: out(digits, taps([1, 2, 3, 4], [-1, 0]), go_backwards=True), [34, 23, 12]),
        "shortest sequence": (lambda: out(plus, [V([1, 2, 3]), V([10, 20])]), [11, 22]),
        "shortest backwards": (lambda: out(plus, [V([1, 2, 3]), V([10, 20])], go_backwards=True), [23, 12]),
        "state backwards": (lambda: out(plus, V([1, 2, 3]), V(0), go_backwards=True), [3, 5, 6]),
        "zero steps": (lambda: out(lambda p: p * 2, outputs_info=V([1]), n_steps=V(0, "int32")), np.zeros((0, 1))),
        "empty sequence": (lambda: out(plus, V([]), V(0)), []),
        "one step": (lambda: out(lambda p: p * 2, outputs_info=V([1]), n_steps=1), [[2]]),
        "until": (lambda: out(lambda p: (p * 2, until(p * 2 > 5)), outputs_info=V(1), n_steps=9), [2, 4, 8]),
        "truncated last": (lambda: G(lambda x: out(plus, x, V(0), truncate_gradient=2)[-1], [1] * 4), [0, 0, 1, 1]),
        "truncated all": (lambda: G(lambda x: out(plus, x, V(0), truncate_gradient=2), [1] * 4), [0, 0, 2, 1]),
        "foldl": (lambda: foldl(lambda a, p: 10 * p + a, V([1, 2, 3]), V(0))[0], 123),
        "foldr": (lambda: foldr(lambda a, p: 10 * p + a, V([1, 2, 3]), V(0))[0], 321),
    }
)

test_loop_form = table_test(
    {
        "past tap only": (lambda: out(lambda a: a, taps([1, 2, 3, 4], [-1])), [1, 2, 3]),
        "future taps only": (lambda: out(digits, taps([1, 2, 3, 4, 5], [1, 2])), [23, 34, 45]),
        "distant taps": (lambda: out(digits, taps([1, 2, 3, 4, 5], [-3, -2])), [12, 23]),
        "taps wider than the sequence": (lambda: out(digits, taps([1], [-2, 0])), []),
        "extra initial rows": (lambda: out(lambda a: a + 1, outputs_info=past([1, 2, 9], [-2]), n_steps=3), [2, 3, 3]),
        "fewer steps backwards": (lambda: out(lambda a: a, V([1, 2, 3, 4]), n_steps=2, go_backwards=True), [4, 3]),
        "empty dict": (lambda: out(lambda a: a + 1, V([1, 2]), [{}]), [2, 3]),
        "numbers and arrays": (lambda: out(lambda a, k: a * k, np.arange(3.0), non_sequences=3), [0, 3, 6]),
        "constant output": (lambda: out(lambda: 7, n_steps=2), [7, 7]),
        "swapped states": (lambda: out(lambda a, b: [b, a], None, [V(1), V(2)], n_steps=3)[0], [2, 1, 2]),
        "until never met": (lambda: out(lambda p: (p + 1, until(p > 9)), None, V(0), n_steps=2), [1, 2]),
        "until of no steps": (lambda: out(lambda a: (a, until(a > 9)), V([])), []),
        "last row with until": (lambda: out(lambda p: (p * 2, until(p > 3)), None, V(1), n_steps=10**6)[-1], 8),
        "sizes from a sequence": (lambda: out(lambda n, x: x[:n].sum(), T.arange(4), None, V([1, 2, 4])), [0, 1, 3, 7]),
        "nested": (lambda: out(lambda row: out(plus, row, V(0)), V([[1, 2], [3, 4]])), [[1, 3], [3, 7]]),
        "nested with own lengths": (
            lambda: out(lambda n: foldl(plus, T.arange(n), V(0, "int64"))[0], V([3, 0, 5], "int64")),
            [3, 0, 10],
        ),
        "map backwards": (lambda: map_rows(lambda a: a * 2, V([1, 2]), go_backwards=True)[0], [4, 2]),
        "reduce without state": (lambda: reduce(lambda a: a * 2, V([1, 2]), None)[0], 4),
        "reduce of nothing": (lambda: reduce(plus, V([]), V(5))[0], 5),
        "checkpoints": (lambda: scan_checkpoints(plus, V(range(7)), V(0), save_every_N=3)[0], [3, 15, 21]),
        "checkpoints gradient": (
            lambda: G(lambda x: scan_checkpoints(lambda a, p: a * p, x, V(1), save_every_N=2)[0][-1], [2, 3, 4]),
            [12, 8, 6],
        ),
        "truncated initial": (lambda: G(lambda x: out(plus, V([1] * 4), x, truncate_gradient=2), 0), 0),
        "truncated by more": (lambda: G(lambda x: out(plus, V([1] * 4), x, truncate_gradient=9), 0), 4),
        "truncated fixed": (
            lambda: G(lambda x: out(lambda a, p: a * x + p, V([1] * 4), V(0), truncate_gradient=2), 2),
            3,
        ),
    }
)


def test_types_of_results():
    d = T.dvector()
    outputs, updates = scan(lambda a: [a * 2], d, [None])
    assert isinstance(outputs, T.TensorVariable) and type(updates + updates) is type(updates) is OrderedUpdates
    assert [x.type for x in out(lambda a: a * 2, d, return_list=True)] == [T.dvector]
    assert out(plus, T.dtensor3(), T.zeros((1, 2), "float64")).broadcastable == (False, False, False)
    assert out(lambda p: p * 2, outputs_info=T.drow(), n_steps=1).broadcastable == (False, True, False)


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda: scan(plus, T.dvector(), 0), ValueError, "starts as int8.*returns float64"),
        (lambda: scan(plus, T.dvector(), T.constant(0)), ValueError, "starts as int8"),
        (lambda: scan(lambda a, p: a, T.fvector(), T.dscalar()), ValueError, "starts as float64"),
        (lambda: scan(plus, T.dmatrix(), T.dscalar()), ValueError, "starts with 0 axes"),
        (lambda: scan(lambda a: a * 2, V([1, 2, 3]), n_steps=-2), ValueError, "go_backwards"),
        (lambda: scan(lambda a: a, T.dvector(), n_steps=2.0), TypeError, "integer scalar"),
        (lambda: scan(lambda a: a * V(2), T.dvector(), strict=True), MissingInputError, "non_sequences"),
        (lambda: scan_checkpoints(lambda a: (a, until(a > 0)), T.dvector()), ValueError, "until"),
        (lambda: scan_checkpoints(digits, taps([1, 2], [-1, 0])), ValueError, "taps"),
        (lambda: scan(lambda: V(1)), ValueError, "how many steps"),
        (lambda: scan(lambda a: a, T.dscalar()), TypeError, "at least one axis"),
        (lambda: scan(lambda a: None, T.dvector()), ValueError, "returned None"),
        (lambda: scan(lambda a: [a, a], T.dvector(), [None]), ValueError, "2 outputs, but outputs_info has 1"),
        (lambda: scan(lambda a: (until(a > 0), a), T.dvector()), ValueError, "last"),
        (lambda: scan(lambda a: (a, until(a > 0)), T.dmatrix()), TypeError, "scalar"),
        (lambda: scan(lambda p: p, None, past([1], [0]), n_steps=1), ValueError, "must be negative"),
        (lambda: scan(lambda a: a, {"inputs": V([1])}), ValueError, "keys 'input' and 'taps'"),
        (lambda: scan(lambda a: {V(0, "float32"): a}, T.dvector()), TypeError, "update of"),
        (lambda: scan(lambda a: {a: a}, T.dvector()), TypeError, "shared"),
        (lambda: scan(lambda a: a, T.dvector(), truncate_gradient=-2), ValueError, "truncate_gradient"),
    ],
)
def test_bad_arguments(build, error, words):
    with pytest.raises(error, match=words):
        build()


@DEVICES
def test_bad_step_counts_are_errors_at_the_call(device):
    x, n, total = T.dvector(), T.iscalar(), V(0)
    doubled, updates = scan(lambda a: (a * 2, {total: total + a}), x, n_steps=n)
    f = symcl.function([x, n], doubled, updates=updates, device=device)
    for steps in (5, -2):
        with pytest.raises(ShapeError, match=r"(?s)n_steps.*test_scan.py"):
            f([1, 2, 3], steps)
    assert f([1, 2, 3], 2).tolist() == [2, 4] and total.get_value() == 3
    with pytest.raises(ShapeError, match="n_steps cannot be negative"):
        symcl.function([x, n], out(lambda p: p * 2, None, x, n_steps=n), device=device)([1], -1)


@DEVICES
def test_outputs_must_keep_their_shapes(device):
    x = T.dvector()
    growing = out(lambda p: T.concatenate([p, p]), None, x, n_steps=2)
    for rows in (growing, out(lambda n: x[:n] * 2, T.arange(2))):
        with pytest.raises(ShapeError, match=r"(?s)keep its shape.*test_scan.py"):
            symcl.function([x], rows, device=device)([1, 2])


@DEVICES
def test_shared_updates(device):
    count, total, ticks = symcl.shared(0), V(0), symcl.shared(0)
    ticks.default_update = ticks + 2
    nothing, counting = scan(lambda: {count: count + 1}, n_steps=3)
    seen, adding = scan(lambda a: ([(total, total + a)], total * 10 + ticks), V([1, 2, 3]), strict=True)
    f = symcl.function([], seen, updates=counting + adding, device=device)
    assert nothing is None and f().tolist() == [0, 12, 34] and f().tolist() == [66, 78, 100]
    assert [x.get_value() for x in (count, total, ticks)] == [6, 12, 12]


def test_joined_updates_must_agree():
    p = V(0)
    updates = OrderedUpdates({p: p + 1})
    with pytest.raises(KeyError, match="two different updates"):
        updates.update({V(1): p, p: p + 2})
    assert len(updates) == len({} + updates) == 1


@DEVICES
def test_random_draws(device):
    streams = RandomStreams(1)
    inside, updates = scan(lambda: streams.uniform(()), n_steps=2)
    g, h = symcl.function([], inside, device=device), symcl.function([], inside, updates=updates, device=device)
    assert g()[0] != g()[1] and (g() != g()).any() and len({*h(), *h(), *h()}) == 6
    draw = streams.uniform(())
    passed, updates = scan(lambda d: d, non_sequences=draw, n_steps=2)
    assert not updates and len(set(symcl.function([], passed, device=device)())) == 1


@DEVICES
def test_outer_intermediates_stay_visible(device):
    x, w, v = T.dvector(), T.dscalar(), T.dscalar()
    doubled = w * 2
    rows = out(lambda a: a * doubled, x)
    f = symcl.function([x, v], [rows, symcl.grad(rows.sum(), doubled)], givens={doubled: v}, device=device)
    assert [y.tolist() for y in f([1, 2], 5)] == [[5, 10], 3]


@DEVICES
def test_lengths_change_and_functions_pickle(device):
    x = T.dmatrix()
    rows = out(lambda a, p: a + p / 2, x, T.zeros((x.shape[1],), "float64"))
    f = pickle.loads(pickle.dumps(symcl.function([x], rows, device=device)))
    for shape in [(3, 2), (0, 2), (1, 2), (40, 2), (3, 0), (5, 3)]:
        values = np.random.default_rng(0).normal(size=shape)
        expected = values.copy()
        for i in range(1, len(values)):
            expected[i] += expected[i - 1] / 2
        np.testing.assert_allclose(f(values), expected, rtol=1e-12, strict=True)


def test_test_values_reach_the_step_function():
    seen = []
    with symcl.change_flags(compute_test_value="raise"):
        x = T.dmatrix()
        x.tag.test_value = np.array([[1.0, 2], [3, 4]])
        rows = out(lambda a, p: seen.append((a + p).tag.test_value) or a + p, x, T.ones_like(x[0]))
    assert seen[0].tolist() == [2, 3] and rows.tag.test_value.tolist() == [[2, 3], [5, 7]]


def test_nesting_has_a_limit():
    def nest(x, depth):
        return out(lambda p: nest(p, depth - 1), None, x, n_steps=1)[-1] if depth else x * 2

    x = T.dscalar()
    for depth in (MAX_NESTING + 1, 5000):
        with pytest.raises(ValueError, match=f"at most {MAX_NESTING}"):
            nest(x, depth)
    assert symcl.function([x], nest(x, MAX_NESTING), device="numpy")(3) == 6
