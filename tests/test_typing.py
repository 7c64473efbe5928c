"""What a user's type checker and editor see."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import symcl
from symcl.graph.methods import SharedMethods, TensorMethods
from symcl.tensor.sharedvar import TensorSharedVariable
from symcl.tensor.variable import TensorOperators

ROOT = Path(__file__).resolve().parent.parent

# Each `type: ignore` is an error that mypy must report, since an unused one is an error too.
PROGRAM = """
# mypy: warn-unused-ignores
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import symcl
import symcl.tensor as T
from symcl import OrderedUpdates
from symcl.tensor import TensorVariable as V
from symcl.tensor.shared_randomstreams import RandomStreams
from symcl.tensor.sharedvar import TensorSharedVariable
from symcl.tensor.signal.pool import pool_2d
from symcl.tensor.typing import TensorLike

x, y, images = T.matrix("x"), T.ivector("y"), T.TensorType("floatX", [False] * 4)()
w = symcl.shared(np.zeros((3, 2)), "w")
assert_type((x, y, images), tuple[V, V, V])
assert_type(T.dscalars("a", "b"), list[V])
assert_type(w, TensorSharedVariable)
assert_type(w.get_value(), NDArray[Any])
w.default_update = w + 1


def layer(inputs: TensorLike, weights: V) -> V:
    return T.nnet.relu(T.dot(inputs, weights))


assert_type(layer([[1, 2.5, x[0, 0]]], w) + layer(np.ones((1, 3)), T.constant(1.0)), V)
assert_type(-(2 * x @ w - np.ones(2)) ** 2 / w.size > 0, V)
assert_type(x[T.arange(y.shape[0]), y][None, ..., 1:].T.astype(np.float32), V)
assert_type(x.dimshuffle(1, "x", 0).reshape((x.shape[0], -1)).sum(axis=(0, 1), keepdims=True).exp(), V)
assert_type(T.switch(x > 0, T.exp(x), 0), V)
assert_type(T.set_subtensor(x[0], 1), V)
assert_type(pool_2d(T.nnet.conv2d(images, images, (None, 1, 8, 8), border_mode="half"), (2, 2)), V)
assert_type(x.eval({x: [[1.0]]}), NDArray[Any])

assert_type(x.nonzero(), tuple[V, ...])
assert_type(T.nonzero(x, return_matrix=True), V)
assert_type(T.split(x, [1, 2], 2), list[V])
assert_type(T.extra_ops.unique(y), V)
assert_type(T.extra_ops.unique(y, return_counts=True), list[V])
assert_type(T.mgrid[0:2, 0:3], list[V])
assert_type(T.stack([x, x], axis=1), V)

noise = RandomStreams(1).normal(x.shape, std=0.1)
assert_type(noise, V)
noise.rng.set_value(noise.rng.get_value())


def add(row: V, total: V) -> V:
    return total + row


def add_and_square(row: V, total: V) -> tuple[tuple[V, V], symcl.until]:
    return (total + row, row**2), symcl.until(total.sum() > 9)


assert_type(symcl.scan(fn=add, sequences=x, outputs_info=x[0]), tuple[V, OrderedUpdates])
assert_type(symcl.scan(add, x, x[0], return_list=True)[0], list[V])
assert_type(symcl.scan(add_and_square, [dict(input=x, taps=[0])], [x[0], None])[0], list[V])
assert_type(symcl.foldl(add, x, x[0])[0], V)
symcl.map(lambda row: row * 2, x)[0].sum()
symcl.map(lambda row: [row * 2, row], x)[0][1].sum()
symcl.function([x], T.grad(x.sum(), x))

x.summ()  # type: ignore[attr-defined]
x.get_value()  # type: ignore[attr-defined]
T.matrx("x")  # type: ignore[attr-defined]
T.matrix(np.ones((2, 2)))  # type: ignore[arg-type]
T.exp("x")  # type: ignore[arg-type]
T.nnet.softmax(None)  # type: ignore[arg-type]
T.zeros((2.5, 3))  # type: ignore[arg-type]
x.sum(dim=0)  # type: ignore[call-arg]
x.mean(axis="rows")  # type: ignore[arg-type]
x + "1"  # type: ignore[operator]
x[0] = 1  # type: ignore[index]
"""


def test_mypy_accepts_a_program_and_finds_its_mistakes(tmp_path):
    path = tmp_path / "user_program.py"
    path.write_text(PROGRAM, "utf-8")
    # From the root, so that it takes the project's settings and cache. `mypy symcl` reports the package's own errors.
    result = subprocess.run([sys.executable, "-m", "mypy", str(path)], cwd=ROOT, capture_output=True, text=True)
    assert "checked 1 source file" in result.stdout or result.returncode == 0, result.stdout + result.stderr
    assert [line for line in result.stdout.splitlines() if path.name in line] == []


def members(owner):
    return {name: value for name, value in vars(owner).items() if callable(value) or isinstance(value, property)}


def parameters(function):
    return [(p.name, p.default) for p in inspect.signature(function).parameters.values()][1:]


@pytest.mark.parametrize(
    ("interface", "implementation", "undeclared"),
    [
        (TensorMethods, TensorOperators, {"clone", "__bool__", "__setitem__"}),
        (SharedMethods, TensorSharedVariable, {"value"}),
    ],
)
def test_each_method_is_declared_as_it_is_implemented(interface, implementation, undeclared):
    declared, implemented = members(interface), members(implementation)
    assert declared.keys() == implemented.keys() - undeclared
    for name, member in declared.items():
        assert isinstance(member, property) or parameters(member) == parameters(implemented[name]), name
        assert name.startswith("__") or inspect.getdoc(member) == inspect.getdoc(implemented[name]), name


def test_the_declarations_are_no_bases_at_run_time():
    assert symcl.SharedVariable.__mro__ == (symcl.SharedVariable, symcl.Variable, object)
