"""The stored form of variables and functions."""

import copy
import dataclasses
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
from tables import V

import symcl
import symcl.tensor as T
from symcl.graph.ops.along_axis import AlongAxis
from symcl.graph.ops.control import Control
from symcl.graph.traversal import leaves, postorder
from symcl.saving import names
from symcl.tensor.shared_randomstreams import RandomStreams
from symcl.tensor.signal.pool import pool_2d

FIXTURES = sorted((Path(__file__).parent / "fixtures").glob("model-*.pkl"))
REFERENCES = FIXTURES[0].with_stem("references-1")  # what pickles store by name, outside `restore`

# Users' files hold these paths. The two under `linker`, which the first release wrote, are private.
STORED_MODULES = {
    "symcl.gradient",
    "symcl.linker.array",
    "symcl.linker.devices",
    "symcl.optim",
    "symcl.printing",
    "symcl.saving",
    "symcl.tensor",
    "symcl.tensor.nnet",
    "symcl.tensor.signal.pool",
}


class Twice(symcl.Op):
    itypes = otypes = [T.fvector]

    def perform(self, node, inputs, output_storage):
        output_storage[0][0] = inputs[0] * 2


@symcl.as_op(T.fvector, T.fvector)
def backwards(values):
    return values[::-1]


def python_pickle(value):
    return pickle._loads(pickle._dumps(value))


@pytest.fixture(params=[lambda value: pickle.loads(pickle.dumps(value)), python_pickle, copy.deepcopy], ids="cpd")
def duplicate(request):
    return request.param


def test_objects_stored_together_keep_their_identity(duplicate):
    x, w = T.fvector("x"), V([1, 2], "float32")
    hidden = x * w
    hidden.name, hidden.tag.note, hidden.partner = "hidden", "kept", x
    step = symcl.function([x], hidden.sum(), updates={w: w + x})
    step([1, 1])
    y, step2, hidden2, x2, w2, node = duplicate([hidden + 1, step, hidden, x, w, hidden.owner])
    assert y.owner.inputs[0] is hidden2 and hidden2.owner is node and node.inputs == [x2, w2]
    assert (hidden2.name, hidden2.tag.note, hidden2.partner) == ("hidden", "kept", x2)
    assert step2([1, 1]) == 5
    assert (w2.get_value().tolist(), w.get_value().tolist()) == ([3, 4], [2, 3])


def test_a_default_update_may_be_reached_before_its_variable(duplicate):
    count = V(0, "int32")
    count.default_update = count + 1
    following, count2 = duplicate([count.default_update, count])
    assert [following.eval(), following.eval(), count2.get_value()] == [1, 2, 2]


def test_a_cloned_shared_variable_still_shares_its_value(duplicate):
    count = V(0, "int32")
    alias = symcl.clone(count, share_inputs=False)
    alias.default_update = alias + 1
    alias2, count2 = duplicate([alias, count])
    alias2.eval()
    assert (count2.eval(), count2.eval(), count.get_value()) == (1, 1, 0)


def test_random_streams_go_on_where_they_were(duplicate):
    streams = RandomStreams(3)
    draw = symcl.function([], streams.uniform((3,), dtype="float32"))
    first = draw()
    streams2, draw2 = duplicate([streams, draw])
    assert draw2().tolist() == draw().tolist() != first.tolist()
    streams2.seed(3)
    assert draw2().tolist() == first.tolist()


def test_users_operations(duplicate, capsys):
    x = T.fvector()
    cube = T.elementwise_op("cube", "x", "x * x * x", numpy=cubed)
    function = symcl.function([x], symcl.printing.Print("now")(backwards(Twice()(cube(x)))))
    assert duplicate(function)([1, 2]).tolist() == [16, 2]
    assert capsys.readouterr().out.startswith("now")


def cubed(x):
    return x**3


def test_deep_graphs_need_no_recursion(duplicate):
    x = y = T.fscalar()
    state = V(0, "float32")
    for _ in range(3000):
        y = y + state
    state.default_update = y
    y2, x2 = duplicate([y, x])
    assert len(leaves([y2])) == 2
    assert symcl.equal_computations([y], [y2], leaves([y]), leaves([y2])) and x2 in leaves([y2])


def test_deeply_nested_loops(duplicate):
    def nested(x, depth):
        return symcl.scan(lambda state: nested(state, depth - 1), outputs_info=x, n_steps=1)[0][-1] if depth else x + 1

    x = T.fscalar()
    y = nested(x, 45)
    x2, y2 = duplicate([x, y])
    assert symcl.equal_computations([y], [y2], [x], [x2])


def test_size_is_linear_when_every_variable_is_stored():
    def size(count):
        chain = [T.fscalar()]
        for _ in range(count):
            chain.append(-chain[-1])
        return len(pickle.dumps(chain))

    assert size(2000) < 2.3 * size(1000)


def test_a_pickle_loads_on_the_current_device_but_a_copy_stays():
    w = symcl.shared(np.float32([1]), device="numpy")
    function = symcl.function([], w + 1, mode=symcl.Mode().excluding("fusion"), name="next")
    loaded = pickle.loads(pickle.dumps(function))
    assert (loaded.device, loaded.name, loaded.maker.mode.excluded) == (symcl.get_device(), "next", {"fusion"})
    assert loaded() == 2
    assert copy.deepcopy(function).device.name == copy.deepcopy(w).device == "numpy"


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.name)
def test_pickles_of_every_format_still_run(path):
    parts = pickle.loads(path.read_bytes())
    results, final = parts["expected"]
    for expected in results:
        got = parts["step"](parts["argument"])
        np.testing.assert_allclose(got["loss"], expected["loss"], rtol=1e-4)
        np.testing.assert_array_equal(got["place"], expected["place"])
    np.testing.assert_allclose(parts["w"].get_value(), final, rtol=1e-3, atol=1e-4)
    assert parts["convolve"] is T.nnet.conv2d


def modules_named_by(data):
    found = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(module)
            return super().find_class(module, name)

    Recorder(io.BytesIO(data)).load()
    return {module for module in found if module.partition(".")[0] == "symcl"}


def test_the_current_format_has_a_fixture_and_names_no_private_class():
    parts = pickle.loads(FIXTURES[0].with_stem(f"model-{names.FORMAT}").read_bytes())
    assert modules_named_by(pickle.dumps(parts)) == {"symcl.saving", "symcl.tensor.nnet"}


def test_device_arrays_devices_and_functions_that_the_first_release_stored_still_load():
    parts = pickle.loads(REFERENCES.read_bytes())
    assert parts["array"].device is symcl.get_device() and parts["device"] is symcl.get_device("numpy")
    np.testing.assert_array_equal(parts["array"].get(), np.arange(6, dtype="float32").reshape(2, 3), strict=True)
    expected = [T.tanh, T.dot, T.nnet.conv2d, pool_2d, symcl.gradient.disconnected_grad, symcl.optim.adam]
    assert parts["callables"] == [*expected, symcl.printing.Print, symcl.pp]


def test_stored_pickles_name_only_modules_that_never_move():
    stored = [path.read_bytes() for path in (*FIXTURES, REFERENCES)]
    assert set().union(*map(modules_named_by, stored)) == STORED_MODULES
    rewritten = pickle.dumps([pickle.loads(data) for data in stored])
    public = {"symcl", *(module for module in STORED_MODULES if not module.startswith("symcl.linker"))}
    assert modules_named_by(rewritten) == public, "new pickles would tie down another module"


def test_every_operation_has_a_stored_name():
    classes = postorder([symcl.Op], lambda parent: parent.__subclasses__())
    concrete = {
        each
        for each in classes
        if each.__module__.startswith(("symcl.graph", "symcl.tensor")) and dataclasses.is_dataclass(each)
        if not each.__name__.startswith("_") and each not in (AlongAxis, Control)
    }
    assert concrete <= set(names.OPERATIONS.values()), "add the new operation to symcl/saving/names.py"


def test_a_pickle_from_a_later_release_says_so():
    with pytest.raises(pickle.UnpicklingError, match="Upgrade"):
        symcl.saving.restore(names.FORMAT + 1, "nothing")
    with pytest.raises(pickle.UnpicklingError, match="operation 'fourier'"):
        symcl.saving.restore(names.FORMAT, "operation", "fourier", {})


def test_a_public_function_or_class_loads_by_the_path_that_a_release_stored():
    """Each line of a fixture is a module, and the names that `pickle` gave in it."""
    for path in (Path(__file__).parent / "fixtures").glob("function-paths-*.txt"):
        for module, *functions in map(str.split, path.read_text("utf-8").splitlines()):
            for name in functions:
                assert callable(pickle.loads(f"c{module}\n{name}\n.".encode())), (module, name)
    assert pickle.loads(b"csymcl.graph.comparison\nis_same_graph\n.") is symcl.is_same_graph
