"""A function whose dynamic sizes are declared compiles once."""

import copy
import pickle

import numpy as np
import pytest
from differential.graphs import graphs_from
from differential.judging import disagreements
from support.targets import assert_close, device_for, numbers

import symcl
import symcl.tensor as T
from symcl import Dim, In
from symcl.ifelse import ifelse
from symcl.linker.execution.compile_state import CompileState


@pytest.fixture
def requests(monkeypatch):
    """Grows with the request of each plan that is made."""
    made, new_plan = [], CompileState.new_plan
    monkeypatch.setattr(CompileState, "new_plan", lambda *arguments: made.append(arguments[2]) or new_plan(*arguments))
    return made


def compiling_calls(inputs, outputs, calls, requests, target="real", **options):
    """The positions of the calls that made a plan. All results are compared with the interpreter's."""
    outputs = outputs if isinstance(outputs, list) else [outputs]
    function = symcl.function(inputs, outputs, device=device_for(target), **options)
    reference = symcl.function(inputs, outputs, device="numpy", **options)
    compiling = []
    for position, arguments in enumerate(calls):
        before = len(requests)
        assert_close(function(*arguments), reference(*arguments), 1e-4)
        compiling += [position] * (len(requests) > before)
    return compiling


@pytest.mark.parametrize("target", ["real", pytest.param("gpu", marks=pytest.mark.full)])
@pytest.mark.parametrize("dynamic", [[0], {0: "batch"}])
def test_one_plan_serves_every_batch(dynamic, target, requests):
    x, y, w = T.fmatrix("x"), T.ivector("y"), T.constant(numbers(12, 5))
    loss = T.nnet.categorical_crossentropy(T.nnet.softmax(T.tanh(x) @ w), y).mean()
    calls = [(numbers(n, 12), np.arange(n, dtype="int32") % 5) for n in (1, 12, 2, 17, 1500, 70000, 1)]
    inputs = [In(x, dynamic=dynamic), In(y, dynamic=dynamic)]
    assert compiling_calls(inputs, [loss, symcl.grad(loss, x)], calls, requests, target) == [0]
    assert len(requests[0].symbols) == 1  # unnamed axes that must be equal are found to be


def test_unnamed_axes_that_start_equal_may_part(requests):
    x = T.fmatrix()
    calls = [(numbers(*shape),) for shape in [(3, 3), (1, 7), (40, 1)]]
    assert compiling_calls([In(x, dynamic=[0, -1])], [x.sum(1), x.T * 2], calls, requests) == [0]


def test_sizes_reach_loops_and_branches(requests):
    x, flag, w = T.ftensor3(), T.bscalar(), T.constant(numbers(4, 4) / 4)
    history, _ = symcl.scan(lambda row, state: T.tanh(row + state @ w), x, T.zeros((x.shape[1], 4), "float32"))
    cost = (history**2).mean()
    chosen = ifelse(flag, history.sum(0), history.max(0))
    calls = [(numbers(steps, rows, 4), n % 2) for n, (steps, rows) in enumerate([(4, 4), (4, 4), (2, 1), (30, 1100)])]
    inputs = [In(x, dynamic={0: Dim("steps", min=2), 1: "batch"}), flag]
    assert compiling_calls(inputs, [chosen * 2, symcl.grad(cost, x)], calls, requests) == [0, 1]  # one for each branch


def test_sizes_reach_a_stage_after_a_shape_from_data(requests):
    x, count = T.fmatrix(), T.ivector()
    doubled = T.concatenate([x, x])
    calls = [(numbers(n, 4), np.array([1, 2], "int32")) for n in (4, 1, 50)]
    output = doubled[:, : (count.sum() + (doubled.sum() > 1e9))] + 1
    assert compiling_calls([In(x, dynamic=[0]), count], output, calls, requests) == [0]


def test_scalars_and_polynomials(requests):
    batch, length, past = Dim("batch"), Dim("length", min=2, typical=128), Dim("past")
    x, mask, rows, b, t = T.ftensor3(), T.fvector(), T.fmatrix(), T.lscalar(), T.lscalar()
    inputs = [
        In(x, dynamic={0: batch, 1: length}),
        In(mask, dynamic={0: past + 1}),
        In(rows, dynamic={0: batch * length}),
        In(b, dynamic=batch),
        In(t, dynamic=length),
    ]
    outputs = [x.reshape((b * t, 8)) + rows, mask[1:] * 2]
    calls = [(numbers(m, n, 8), numbers(n), numbers(m * n, 8), m, n) for m, n in [(2, 2), (1, 3), (20, 70)]]
    assert compiling_calls(inputs, outputs, calls, requests) == [0]
    assert len(requests[0].symbols) == 3
    function = symcl.function(inputs, outputs[0], on_unused_input="ignore")
    source = function.explain(*calls[0]).source
    assert source.count("\nkernel ") == 1 and " % " not in source


def test_indices_have_32_bits_until_the_sizes_need_more(requests):
    x, y = T.bvector(), T.bvector()
    last = (T.arange(x.shape[0] * y.shape[0]) // 3)[-4:]
    function = symcl.function([In(x, dynamic=[0]), In(y, dynamic=[0])], last)
    for size, dtype in [(2, "int32"), (20000, "int32"), (100000, "int64")]:
        expected = np.arange(size**2 - 4, size**2) // 3
        assert function(np.zeros(size, "int8"), np.zeros(size, "int8")).tolist() == expected.tolist()
        assert [kernel.index_dtype for kernel in function._runner.kernels()] == [dtype]
    assert len(requests) == 2


def test_kernels_are_tuned_for_the_typical_size():
    def kernels(typical):
        x = T.fvector()
        function = symcl.function([In(x, dynamic={0: Dim("n", typical=typical)})], x.sum(), device=device_for("gpu"))
        assert function(np.ones(3, "float32")) == 3
        return len(function._runner.kernels())

    assert (kernels(100), kernels(10**7)) == (1, 2)  # a long sum is split


def test_a_product_whose_factors_are_unknown(requests):
    x = T.fvector()
    calls = [(numbers(n),) for n in (4, 8, 400, 6)]
    assert compiling_calls([In(x, dynamic={0: 4 * Dim("a") * Dim("b")})], x + 1, calls, requests) == [0, 3]


def test_a_call_that_breaks_the_declaration_only_compiles_again(requests):
    x, y, size = T.fvector(), T.fvector(), Dim("size", min=2, max=9)
    calls = [(numbers(m), numbers(n)) for m, n in [(2, 2), (9, 9), (10, 10), (3, 4), (0, 0), (5, 5)]]
    inputs = [In(x, dynamic={0: size}), In(y, dynamic={0: size})]
    assert compiling_calls(inputs, [x.sum(), y + 1], calls, requests) == [0, 2, 3, 4]


def test_an_extent_that_may_be_empty_gets_a_plan_for_that(requests):
    x = T.fvector()
    calls = [(numbers(n),) for n in (3, 0, 1, 0)]
    assert compiling_calls([In(x, dynamic={0: Dim("n", min=0)})], x.sum(), calls, requests) == [0, 1]


def test_an_undeclared_twin_follows_at_its_first_change(requests):
    x, y = T.fvector(), T.fvector()
    calls = [(numbers(n), numbers(n)) for n in (5, 6, 1, 2000)]
    assert compiling_calls([In(x, dynamic=[0]), y], x + y, calls, requests) == [0, 1]


def test_a_marked_shared_variable_grows_under_one_plan(requests):
    cache, row = symcl.mark_dynamic(symcl.shared(numbers(1, 4)), [0]), T.fvector()
    append = symcl.function([row], (cache @ row).sum(), updates={cache: T.concatenate([cache, row[None]])})
    expected = cache.get_value()
    for new in numbers(40, 4):
        np.testing.assert_allclose(append(new), (expected @ new).sum(), rtol=1e-4, atol=1e-4)
        expected = np.concatenate([expected, new[None]])
    assert len(requests) == 1


def test_an_undeclared_growing_cache_needs_four_plans(requests):
    keys, new, mask = T.fmatrix(), T.fmatrix(), T.fvector()
    joined = T.concatenate([keys, new])
    output = T.nnet.softmax(new @ joined.T + mask) @ joined
    calls = [(numbers(n, 8), numbers(1, 8), numbers(n + 1)) for n in [*range(2, 20), 1023, 1024, 2000, 1]]
    assert compiling_calls([keys, new, mask], output, calls, requests) == [0, 1, 2, 3]
    assert len(requests[-1].symbols) == 1


@pytest.mark.full
@pytest.mark.parametrize("target", ["real", "gpu"])
@pytest.mark.parametrize("seed", [0, 100])
def test_random_graphs_whose_every_axis_is_dynamic(seed, target):
    graphs = graphs_from(seed, "changing", device_for(target))
    for x in (x for graph in graphs for x in graph.inputs):
        symcl.mark_dynamic(x, [axis for axis, is_one in enumerate(x.broadcastable) if not is_one])
    assert not disagreements(graphs, device_for(target))


def test_in_declares_for_its_own_function_alone(requests):
    x = T.fvector()
    symcl.function([In(x, dynamic=[0])], x + 1)
    symcl.function([x], x + 1)(numbers(3))
    assert not requests[0].symbols


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))])
def test_declarations_are_kept(duplicate, requests):
    x, y, size = T.fvector(), T.fvector(), Dim("size", max=99, typical=7)
    function = duplicate(symcl.function([In(x, dynamic={0: size}), In(y, dynamic={0: 2 * size + 1})], [x + 1, y + 1]))
    for n in (1, 99):
        assert function(numbers(n), np.zeros(2 * n + 1, "float32"))[1].tolist() == [1] * (2 * n + 1)
    ((symbol, _),) = requests.pop().symbols.items()
    assert (symbol.low, symbol.high, symbol.typical, requests) == (1, 99, 7, [])
    assert duplicate(In(y, dynamic={0: 2 * size + 1})).dynamic == {0: 1 + size * 2}


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: In(T.fvector(), dynamic=[1]), ValueError, "axis 1 cannot be dynamic"),
        (lambda: In(T.frow(), dynamic=[0]), ValueError, "broadcastable"),
        (lambda: In(T.fvector(), dynamic="n"), TypeError, "To declare an axis"),
        (lambda: In(T.fvector(), dynamic=True), TypeError, "a list of axes"),
        (lambda: In(T.fvector(), dynamic={0: 5}), TypeError, "a Dim or a name"),
        (lambda: symcl.mark_dynamic(T.fvector() + 1, [0]), TypeError, "Only an input or a shared"),
        (lambda: Dim("n", min=3, max=3), ValueError, "min < max"),
        (lambda: Dim("n", max=9, typical=10), ValueError, "from 1 to 9"),
        (lambda: Dim("n") - Dim("n"), ValueError, "always 0"),
    ],
)
def test_mistakes(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_one_name_has_one_range():
    x, y = T.fvector("x"), T.fvector("y")
    with pytest.raises(ValueError, match="Make one Dim"):
        symcl.function([In(x, dynamic={0: "n"}), In(y, dynamic={0: Dim("n", max=9)})], x + y)
