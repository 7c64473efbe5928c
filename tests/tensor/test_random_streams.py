"""The generator against its published vectors, and how draws behave in functions. The seeds are fixed."""

import numpy as np
import pytest
from distributions import assert_fits
from support.torch_reference import evaluate

import symcl
import symcl.tensor as T
from symcl.errors import NullTypeGradError
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.traversal import toposort
from symcl.tensor.shared_randomstreams import MRG_RandomStreams as MRG
from symcl.tensor.shared_randomstreams import RandomStreams as RS

# Random123's known answers for Philox4x32-10: four words of counter, two of key, four of result.
KNOWN_ANSWERS = [
    "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
]


def test_published_vectors():
    words = np.array([[int(word, 16) for word in line.split()] for line in KNOWN_ANSWERS * 11], "<u4")
    *inputs, low, high = words.view("<u8").T
    operands = [symcl.shared(column) for column in inputs]
    results = evaluate(elementwise("philox_low", *operands), elementwise("philox_high", *operands))
    np.testing.assert_array_equal(results, [low, high])


def test_a_seed_gives_the_same_draws_on_every_device():
    def draws(device):
        r = RS(7)
        outputs = [r.uniform((3, 37), dtype="float32"), r.binomial((50,), p=0.25), r.random_integers((9,), 0, 2**62)]
        outputs += [r.poisson((40,), 2.5), r.binomial((40,), 10**6, 0.7)]
        function = symcl.function([], [*outputs, r.normal((99,), dtype="float32")], device=device)
        return function(), function()

    for ours, reference in zip(draws(None), draws("numpy")):
        for exact in range(5):
            np.testing.assert_array_equal(ours[exact], reference[exact])
        np.testing.assert_allclose(ours[5], reference[5], atol=1e-5)


def test_categories():
    r, m, p, n = RS(4), MRG(4), np.array([0.125, 0, 0.5, 0.375, 0]), 20_000
    rows = T.tile(symcl.shared(p), (n, 1))
    integers, one_hot, several, weighted, values, per_row = evaluate(
        r.random_integers((n,), -2, 2),
        m.multinomial(pvals=rows),
        r.multinomial(None, np.arange(n) % 4, p),
        r.choice((n,), 5, p=p),
        r.choice((n,), np.array([0.5, 1.5])),
        m.choice(2, p=rows),
    )
    assert_fits(np.bincount(integers + 2), [0.2] * 5)
    assert (one_hot.sum(1) == 1).all()
    assert_fits(one_hot.sum(0), p)
    assert (several.sum(1) == np.arange(n) % 4).all()
    assert_fits(several.sum(0), p)
    assert_fits(np.bincount(weighted, minlength=5), p)
    assert_fits([np.sum(values == 0.5), np.sum(values == 1.5)], [0.5, 0.5])
    assert_fits(np.bincount(per_row @ [5, 1], minlength=25), np.outer(p, p))


@pytest.mark.full
def test_orders():
    r, p, n = RS(5), np.array([0.125, 0.5, 0.375]), 20_000
    rows = T.tile(symcl.shared(p), (n, 1))
    orders, shuffled, distinct, possible, pairs = evaluate(
        r.permutation((n,), 3),
        r.shuffle_row_elements(rows),
        r.choice((2, 25), 50, replace=False),
        r.choice(2, 4, False, [0, 0.5, 0, 0.5]),
        MRG(5).choice(2, replace=False, p=rows),
    )
    assert_fits(np.unique(orders, axis=0, return_counts=True)[1], [1 / 6] * 6)
    assert (np.sort(shuffled) == np.sort(p)).all() and len(np.unique(shuffled, axis=0)) == 6
    assert sorted(distinct.flat) == list(range(50)) and sorted(possible) == [1, 3]
    assert_fits(np.bincount(pairs @ [3, 1], minlength=9), np.outer(p / (1 - p), p) * (1 - np.eye(3)))


def test_state_advances_once_a_call_and_can_be_restored():
    r = MRG(1)
    x = r.uniform((2,))
    fresh, frozen = symcl.function([], [x, x + x - 2 * x]), symcl.function([], x, no_default_updates=True)
    assert (fresh()[0] != fresh()[0]).all() and (frozen() == frozen()).all() and not fresh()[1].any()
    r.seed(5)
    saved, first = x.rng.get_value(), fresh()[0]
    r.seed(5)
    assert (fresh()[0] == first).all()
    x.rng.set_value(saved)
    assert (fresh()[0] == first).all()
    r.seed([5, 2**70])
    assert (fresh()[0] != first).all()
    assert r.updates() == r.state_updates == [x.update]
    assert RS().rstate != RS().rstate


def test_one_draw_can_be_reseeded_and_rewound_as_in_theano():
    x = RS(1).uniform((2,))
    function, state = symcl.function([], x), x.rng.get_value(borrow=True)
    state.seed(2**40)
    x.rng.set_value(state, borrow=True)
    saved, first, second = x.rng.get_value().get_state(), function(), function()
    state = x.rng.get_value()
    state.set_state(saved)
    x.rng.set_value(state)
    assert (function() == first).all() and (first != second).all()
    with pytest.raises(TypeError, match="get_value"):
        x.rng.set_value(np.random.RandomState(1))


def test_types_are_theanos_and_need_no_float64():
    m, l = T.fmatrix(), T.lvector()
    with symcl.change_flags(floatX="float32"):
        r, g = RS(1), MRG(1)
        draws = [r.uniform((2,)), r.normal((2,)), r.binomial((2,)), g.uniform((2,)), g.normal((2,)), g.binomial((2,))]
        draws += [
            g.multinomial(pvals=m),
            r.poisson((2,), np.float64(3)),
            r.binomial((2,), 9),
            r.choice(3, p=[0.4, 0.6]),
        ]
    assert [x.dtype for x in draws] == ["float32", "float32", "int64"] * 2 + ["int64"] * 4
    assert "float64" not in {x.dtype for node in toposort(draws) for x in node.inputs}
    assert g.binomial((1, l[0])).broadcastable == r.uniform((1, 2)).broadcastable == (True, False)
    assert [g.normal(m.shape).ndim, r.uniform(low=m).ndim, r.uniform().ndim, r.normal(l, ndim=3).ndim] == [2, 2, 0, 3]


def test_gradients():
    x = symcl.shared(np.ones(1))
    with pytest.raises(NullTypeGradError, match="random draw"):
        symcl.grad(MRG(1).normal((1,), avg=x).sum(), x)
    costs = x * MRG(1).binomial(x.shape, p=1.0, dtype="float64"), x + MRG(1).normal(x.shape)
    assert evaluate(*(symcl.grad(cost.sum(), x) for cost in costs)) == [1, 1]


def test_dropout_has_one_mask_for_value_and_gradient():
    x = symcl.shared(np.ones((40, 50), "float32"))
    dropped = x * MRG(1).binomial(x.shape, p=0.75, dtype="float32")
    value, gradient = evaluate(dropped, symcl.grad(dropped.sum(), x))
    assert (value == gradient).all()
    assert_fits(np.bincount(value.astype(int).ravel()), [0.25, 0.75])


@pytest.mark.parametrize(
    ("call", "error", "complaint"),
    [
        (lambda: MRG(0), ValueError, "cannot be 0"),
        (lambda: RS(-1), ValueError, "negative"),
        (lambda: RS(1.5), TypeError, "integer"),
        (lambda: RS(1).binomial((2,), p=1.5), ValueError, "between 0 and 1"),
        (lambda: RS(1).normal((2,), std=-1), ValueError, "std"),
        (lambda: RS(1).uniform((2,), dtype="int32"), TypeError, "float dtype"),
        (lambda: RS(1).uniform((2,), T.matrix()), ValueError, "2 axes"),
        (lambda: RS(1).uniform((-2,)), ValueError, "negative"),
        (lambda: RS(1).uniform(T.lvector()), ValueError, "ndim"),
        (lambda: RS(1).random_integers((2,), 3, 1), ValueError, "exceed"),
        (lambda: RS(1).choice(4, 3, replace=False).eval(), ValueError, "Without replacement"),
        (lambda: RS(1).choice(4, 3, p=[0.5, 0.5]).eval(), ValueError, "one entry for each"),
    ],
)
def test_bad_arguments(call, error, complaint):
    with pytest.raises(error, match=complaint):
        call()
