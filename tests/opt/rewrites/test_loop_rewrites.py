"""The loop rewrites keep results and errors, and leave as little as they promise inside each loop."""

import random
from collections import Counter

import loop_models as models
import numpy as np
import pytest

import symcl
import symcl.tensor as T
from symcl.graph.analysis.dependencies import value_ancestors
from symcl.graph.interpreter.evaluation import evaluate
from symcl.graph.ops.control import Loop
from symcl.graph.rewriting.branches import close_branches
from symcl.graph.traversal import toposort
from symcl.ifelse import ifelse
from symcl.opt.passes import ALL
from symcl.opt.simplify import simplify
from symcl.tensor.loops import scan, until
from symcl.tensor.shared_randomstreams import RandomStreams

NAMES = sorted(name for name in ALL if name.startswith("loop_"))


def rewritten(outputs, *excluded):
    return simplify(outputs, frozenset(excluded))


def loops(outputs):
    return [node.op for node in toposort(outputs) if isinstance(node.op, Loop)]


def work(loop):
    """How many operations of each kind a step computes."""
    return Counter(type(x.owner.op).__name__ for x in value_ancestors(loop.body.outputs) if x.owner)


def assert_same_results(outputs, values, *excluded):
    expected = evaluate(close_branches(outputs), values)
    for got, wanted in zip(evaluate(rewritten(outputs, *excluded), values), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-9, atol=1e-11, strict=True)


@pytest.mark.parametrize("model", models.MODELS)
def test_rewritten_derivatives_match_torch(model):
    inputs, cost = models.symbolic_cost(model)
    first = symcl.grad(cost, inputs)
    second = symcl.grad(sum((g * g).sum() for g in first), inputs, disconnected_inputs="ignore")
    values = models.sample_values(model)
    results = evaluate(rewritten([cost, *first, *second]), dict(zip(inputs, values, strict=True)))
    for got, expected in zip(results, models.torch_derivatives(model, values), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-8, atol=1e-10, strict=True)


@pytest.mark.parametrize("name", NAMES)
def test_each_pass_can_be_turned_off(name):
    for model in (models.joint_lstm, models.language_model, models.masked_weights):
        inputs, cost = models.symbolic_cost(model)
        values = dict(zip(inputs, models.sample_values(model), strict=True))
        assert_same_results([cost, *symcl.grad(cost, inputs)], values, name)


@pytest.mark.parametrize("model", [m for m in models.MODELS if m not in (models.masked_weights, models.totals)])
def test_no_steps(model):
    inputs, cost = models.symbolic_cost(model)
    x, *others = models.sample_values(model)
    assert_same_results([cost, *symcl.grad(cost, inputs)], dict(zip(inputs, [x[:0], *others], strict=True)))


@pytest.mark.parametrize("model", [models.stacked_lstm, models.joint_lstm])
@pytest.mark.parametrize("separately", [False, True])
def test_an_lstm_step_has_one_matmul_for_each_layer_and_direction(model, separately):
    inputs, cost = models.symbolic_cost(model)
    gradients = [symcl.grad(cost, x) for x in inputs] if separately else symcl.grad(cost, inputs)
    found = loops(rewritten([cost, *gradients]))
    assert [(op.backwards, op.states, work(op)["Contraction"], work(op)["Reduce"]) for op in found] == [
        (backwards, 2, 1, 0) for backwards in (False, False, True, True)
    ]
    assert [op.collected for op in found] == [3, 3, 1, 1]  # h, c and the gates' inputs, then the gradient of those


@pytest.mark.parametrize(
    ("model", "matmuls"),
    [
        (models.separate_gates, 1),
        (models.sliced_gru, 2),
        (models.language_model, 1),
        (models.masked_weights, 1),
        (models.convolutional, 1),
    ],
)
def test_only_recurrent_matmuls_stay_in_the_loops(model, matmuls):
    inputs, cost = models.symbolic_cost(model)
    counts = [work(op) for op in loops(rewritten([cost, *symcl.grad(cost, inputs)]))]
    assert [count["Contraction"] + count["Convolution"] for count in counts] == [matmuls, matmuls]
    assert not any(count["Softmax"] or count["Scatter"] or count["Reduce"] for count in counts)


@pytest.mark.parametrize("model", [models.totals, models.mapped])
def test_loops_without_recurrence_vanish(model):
    assert not loops(rewritten([models.symbolic_cost(model)[1]]))


def test_the_gradient_of_a_plain_recurrence_ends_its_step_with_elementwise_work():
    x, h0, u = T.dtensor3(), T.dmatrix(), T.dmatrix()
    gradients = symcl.grad(scan(lambda a, h: T.tanh(a + h @ u), x, h0)[0].sum(), [h0, u])
    backward = loops(rewritten(gradients))[-1]
    assert {type(y.owner.op).__name__ for y in backward.body.outputs} == {"Elemwise"}
    arrays = np.random.default_rng(0)
    assert_same_results(gradients, {y: arrays.normal(size=(4, 3, 3)[-y.ndim :]) for y in (x, h0, u)})


def test_last_rows_keep_no_history():
    x, n = T.dvector(), T.lscalar()
    (powers, doubled), _ = scan(lambda p: [p * x, p * 2], None, [x, None], n_steps=n)
    outputs = rewritten([powers[-1], doubled[-1], powers.shape])
    assert [op.collected for op in loops(outputs)] == [0]
    assert [y.tolist() for y in evaluate(outputs, {x: np.array([2.0]), n: np.array(3)})] == [[16], [16], [3, 1]]
    with pytest.raises(IndexError):
        evaluate(outputs, {x: np.array([2.0]), n: np.array(0)})


def test_a_history_read_only_for_its_shape_goes():
    x, h0, b = T.dmatrix(), T.dvector(), T.dvector()
    rows = scan(lambda a, h: T.tanh(T.concatenate([h[1:], a[:1]]) + b), x, h0)[0]
    assert [op.collected for op in loops(rewritten([symcl.grad(rows.sum(), h0)]))] == [1, 0]
    assert all(op.sequences <= 2 for op in loops(rewritten([symcl.grad(rows.sum(), h0)])))


def test_dropout_between_layers_with_an_integer_state():
    streams, x, h0, w, u = RandomStreams(1), T.dtensor3(), T.dmatrix(), T.dmatrix(), T.dmatrix()

    def step(a, first, second, count):
        first = T.tanh(a @ w + first @ u)
        kept = first * streams.binomial(first.shape, p=0.5, dtype="float64")
        return [first, T.tanh(kept @ w + second @ u) / count, count + 1]

    (_, rows, _), updates = scan(step, x, [h0, h0, np.int32(1)])
    outputs = [rows, *updates.values(), *symcl.grad((rows**2).sum(), [x, w, u])]
    arrays = np.random.default_rng(0)
    values = {y: arrays.normal(size=(4, 3, 3)[-y.ndim :]) for y in (x, h0, w, u)}
    assert_same_results(outputs, values | {state: np.array(state.storage) for state in updates})
    assert [work(op)["Contraction"] for op in loops(rewritten(outputs))] == [1, 1, 1, 1]


def test_unused_and_duplicate_states_go():
    x, w = T.dvector(), T.dscalar()
    (a, b, _), _ = scan(lambda s, p, q, r: [T.sin(p * s), T.sin(q * s), r * w], x, [x[0]] * 3)
    (loop,) = loops(rewritten([a, b]))
    assert (len(loop.body.inputs), loop.states, loop.collected) == (2, 1, 1)


def test_invariants_are_hoisted_without_new_errors():
    x, table, i = T.dvector(), T.dvector(), T.lscalar()
    rows = scan(lambda a, p: T.sin(p * a + T.exp(table[i]) + table.max()), x, T.constant(1, dtype="float64"))[0]
    (loop,) = loops(rewritten([rows]))
    assert not work(loop)["Gather"] and work(loop)["Elemwise"] == 4
    assert_same_results([rows], {x: np.ones(2), table: np.arange(3.0), i: np.array(-2)})
    assert_same_results([rows], {x: np.ones(0), table: np.ones(0), i: np.array(9)})
    with pytest.raises(IndexError):
        evaluate(rewritten([rows]), {x: np.ones(1), table: np.ones(2), i: np.array(9)})


def test_steps_after_until_are_not_computed():
    indices, table = T.lvector(), T.dmatrix()
    rows = scan(lambda i: (table[i] @ table, until(i > 0)), indices)[0]
    assert_same_results([rows], {indices: np.array([0, 1, 9]), table: np.eye(2)})


def test_effects_happen_at_each_step():
    seen = []

    class Record(symcl.Op):
        has_effects = True

        def make_node(self, x):
            return symcl.Apply(self, [x], [x.type()])

        def perform(self, node, inputs, output_storage):
            seen.append(float(inputs[0]))
            output_storage[0][0] = inputs[0]

    x, w = T.dvector(), T.dscalar()
    evaluate(rewritten([scan(lambda a: a * Record()(w), x)[0]]), {x: np.ones(3), w: np.array(2.0)})
    assert seen == [2, 2, 2]


def random_loop(choose, x, y, w, v):
    """A loop whose step is a random expression over 3 x 3 arrays."""

    def step(*arguments):
        pool = [*arguments, w, v]
        for _ in range(choose.randint(3, 10)):
            a, b = choose.choice(pool), choose.choice(pool)
            forms = [
                lambda a, b: T.tanh(a @ b),
                lambda a, b: T.tanh(a @ w + b),
                lambda a, b: a.T @ v,
                lambda a, b: a + b,
                lambda a, b: a - b.T,
                lambda a, b: T.sin(a * b),
                lambda a, b: a + b.sum(0),
                lambda a, b: a * T.nnet.softmax(b)[1],
                lambda a, b: T.concatenate([a[1:], b[:1]]),
                lambda a, b: T.inc_subtensor(a[:, :2], b[:, 1:]),
                lambda a, b: T.inc_subtensor(a[[0, 0]], b[1:]),
                lambda a, b: a[b.argmax(1)] + b.max(),
                lambda a, b: a.reshape((-1,))[::-1].reshape(b.shape).cumsum(0) / 3,
                lambda a, b: ifelse(a.sum() > 0, a, b * 2),
                lambda a, b: scan(lambda row, p: T.tanh(p @ b + row), a, w[0])[0],
            ]
            pool.append(choose.choice(forms)(a, b))
        results = [choose.choice(pool[2:]) for _ in range(4)]
        if choose.random() < 0.4:
            results[2] = arguments[4] + results[2]
        return (results, until(results[0].sum() > 1)) if choose.random() < 0.15 else results

    keywords = {"go_backwards": choose.random() < 0.3, "truncate_gradient": choose.choice([-1, -1, -1, 2])}
    return scan(step, [x, y], [w, choose.choice([w, v]), v, None], **keywords)[0]


def random_case(seed):
    """The outputs and derivatives of a random loop, and values for its inputs."""
    choose, inputs = random.Random(seed), [T.dtensor3(), T.dtensor3(), T.dmatrix(), T.dmatrix()]
    rows = choose.sample(random_loop(choose, *inputs), choose.randint(1, 3))
    steps = choose.choice([0, 1, 4, 4, 4])
    outputs = [y[-1] if steps and choose.random() < 0.3 else y for y in rows]
    for _ in range(choose.choice([0, 1, 1, 1, 2])):
        outputs += symcl.grad(sum(T.sin(y).sum() for y in outputs), inputs, disconnected_inputs="ignore")
    arrays = np.random.default_rng(seed)
    values = [arrays.normal(size=shape) / 2 for shape in [(steps, 3, 3), (5, 3, 3), (3, 3), (3, 3)]]
    return outputs, dict(zip(inputs, values, strict=True))


@pytest.mark.parametrize("seed", [*range(15), *(pytest.param(n, marks=pytest.mark.full) for n in range(15, 200))])
def test_random_loops(seed):
    assert_same_results(*random_case(seed))


@pytest.mark.full
@pytest.mark.parametrize("seed", range(20))
def test_random_loops_on_the_device(seed):
    outputs, values = random_case(seed)
    results = symcl.function(list(values), outputs, on_unused_input="ignore")(*values.values())
    for got, wanted in zip(results, evaluate(close_branches(outputs), values), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-8, atol=1e-10, strict=True)
