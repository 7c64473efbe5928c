"""Dtypes, broadcast patterns, the Python protocol and indexing, as observed on Theano 1.0.5."""

import numpy as np
import pytest
from tensor.comparing import array as V
from tensor.comparing import value_of

import symcl
import symcl.tensor as T
from symcl import change_flags, grad, shared

f, d, i, l, b, u = (T.vector(dtype=t) for t in ("float32", "float64", "int32", "int64", "int8", "uint8"))
ds, m = T.dscalar("ds"), T.dmatrix()

# Each row: floatX, expressions, and their dtypes in NumPy's codes (f4 is float32, b1 is bool).
DTYPES = [
    ("float64", "map(T.constant, (1, 200, 70000, 2**40, True, 0.5, 0.1, 1e300))", "i1 i2 i4 i8 i1 f4 f8 f8"),
    ("float32", "map(T.constant, (0.5, 0.1, 1e300, np.float64(0.1), [0.5, 0.1], [1, 2]))", "f4 f4 f4 f8 f8 i8"),
    ("float64", "f*2, f*0.5, f*0.1, f*70000, f*np.float64(2), f*np.int64(2), f*ds, f*np.sqrt(2)", "f4 f4" + " f8" * 6),
    ("float32", "f*2, f*0.5, f*0.1, f*70000, f*np.float64(2), f*np.int64(2), f*ds", "f4 f4 f4 f8 f8 f8 f8"),
    ("float32", "f*b, f*i, f*l, f/f.shape[0], i*0.5, b*0.5, f*(f>0), 1-(f>0), 1.0-(f>0)", "f4 f8 f8 f8 f8 f4 f4 i1 f4"),
    ("float64", "u+1, u+b, u*200, b+200, l+u.astype('uint64')", "i2 i2 i2 i2 f8"),
    ("float64", "f>0, (f>0)+(f>0), (f>0)&(f>0), ~(f>0)", "b1 b1 b1 b1"),
    ("float64", "b/b, i/i, l/l, i/2, i//2, f//2, i**2, i**0.5, i%2", "f8 f8 f8 f8 i4 f4 i4 f8 i4"),
    ("float32", "b/b, i/i, l/l, i/2", "f4 f4 f4 f4"),
    ("float64", "T.exp(b), T.exp(i), T.sqrt(l), T.floor(i), T.floor(f), T.nnet.sigmoid(b)", "f4 f8 f8 f8 f4 f4"),
    ("float64", "abs(b), T.sgn(i), T.sqr(b), T.inv(i)", "i1 i4 i1 f8"),
    ("float64", "f.sum(), b.sum(), u.sum(), (f>0).sum(), i.prod(), i.cumsum()", "f4 i8 u8 i8 i8 i4"),
    ("float64", "f.mean(), i.mean(), b.mean(), (f>0).mean(), f.var(), i.max(), f.any()", "f4 f8 f8 f8 f4 i4 b1"),
    ("float32", "i.mean(), (f>0).mean(), f.mean(), f.std()", "f8 f8 f4 f4"),
    ("float32", "T.zeros((2,)), T.eye(2), T.alloc(0., 2), T.alloc(0, 2)", "f4 f4 f4 i1"),
    ("float64", "T.arange(3), T.arange(T.iscalar()), T.arange(0, 1, 0.5), f.shape, f.size", "i8 i8 f4 i8 i8"),
    ("float64", "f.argmax(), f.argsort(), f.nonzero()[0]", "i8 i8 i8"),
    ("float32", "shared(0), shared(0.), shared(np.zeros(2)), shared(np.float32(1))", "i8 f8 f8 f4"),
    ("float64", "T.switch(f>0, f, 0), T.switch(f>0, 1, 0), T.switch(f>0, f, i), T.clip(f, 0, 0.1)", "f4 i1 f8 f8"),
    ("float64", "T.maximum(f, 0), T.dot(f, d), T.concatenate([f, i])", "f4 f8 f8"),
    # Theano gives float64 for all three; here a float's gradient has its dtype.
    ("float64", "grad((f*d).sum(), f), grad((i*f).sum(), i), grad((f*0.1).sum(), f)", "f4 f8 f4"),
]


@pytest.mark.parametrize("floatX, expressions, codes", DTYPES)
def test_dtypes(floatX, expressions, codes):
    with change_flags(floatX=floatX):
        assert [x.dtype for x in eval(expressions)] == [np.dtype(code).name for code in codes.split()]


def test_arithmetic():
    sevens, cancelling, halves = V([7, -7], "int32"), V([1e8, 1, -1e8], "float32"), V([0.5, 1.5, 2.5, -0.5])
    rows = [
        (V([100], "int8") + 100, [-56]),
        (sevens // 2, [3, -4]),
        (sevens % 3, [1, 2]),
        (sevens // V([-2, 2], "int32"), [-4, -4]),
        (sevens % V([-2, 2], "int32"), [-1, 1]),
        (V([7.5, -7.5]) % -2, [-0.5, -1.5]),
        (sevens / 2, [3.5, -3.5]),
        (cancelling.sum(), 1),
        (V([1.9, -1.9]).astype("int32"), [1, -1]),
        (T.round(halves), [0, 2, 2, 0]),
        (T.round(halves, mode="half_away_from_zero"), [1, 2, 3, -1]),
        (T.iround(V([2.5])), [2]),
    ]
    assert value_of(*(x for x, _ in rows)) == [expected for _, expected in rows]
    assert cancelling.sum(acc_dtype="float32").eval() in (0, 1)  # the order of the additions is the device's


def test_patterns():
    row = T.row()
    rows = [
        (shared(np.ones((1, 2))), (False, False)),
        (T.constant(np.ones((1, 2))), (True, False)),
        (T.zeros((1, l[0])), (True, False)),
        (m.reshape((1, -1)), (True, False)),
        (m.sum(0, keepdims=True), (True, False)),
        (m[:1], (False, False)),
        (m[None], (True, False, False)),
        (T.arange(1), (False,)),
        (T.stack([d]), (True, False)),
        (d.shape, (False,)),
        (V(np.ones((1, 2))).squeeze(), (False, False)),
        (grad((row + m).sum(), row), (True, False)),
    ]
    assert [x.broadcastable for x, _ in rows] == [expected for _, expected in rows]


def test_shapes():
    rows = [
        (T.flatten(V(np.ones((2, 3, 4))), 2).shape, [2, 12]),
        (T.dot(V(np.ones((2, 3, 4))), V(np.ones((5, 4, 6)))).shape, [2, 3, 5, 6]),
        (T.stack(V([1]), V([2])), [[1], [2]]),
        (T.stack([V([1]), V([2])], axis=1), [[1, 2]]),
        (V(np.zeros((0, 2))).sum(0), [0, 0]),
        (T.isnan(V([]).mean()), True),
        (V([]).prod(), 1),
    ]
    assert value_of(*(x for x, _ in rows)) == [expected for _, expected in rows]


def test_indexing():
    zeros, counting, signed, ones = V([0, 0, 0]), V([1, 2, 3]), V([1, -2, 3]), V(np.ones((2, 3)))
    rows = [
        (T.inc_subtensor(zeros[[0, 0, 2]], counting), [3, 0, 3]),
        (T.set_subtensor(zeros[[0, 0, 2]], counting), [2, 0, 3]),
        (ones[[slice(None), slice(1, None)]].shape, [2, 2]),
        (ones[[1, 1, 0]].shape, [3, 3]),
        (counting[V([-1], "int32")], [3]),
        (counting[1:99], [2, 3]),
        (counting[::-2], [3, 1]),
        (signed[signed > 0], [1, 3]),
        (signed[(signed > 0).nonzero()], [1, 3]),
        (signed[(signed > 0).astype("int8")], [-2, 1, -2]),
        (T.set_subtensor(V([0, 0], "float32")[:1], V([0.5])), [0.5, 0]),
        (T.inc_subtensor(V(np.zeros((2, 2)))[:], V(np.ones((1, 2)))), [[1, 1], [1, 1]]),
        (T.set_subtensor(V(np.zeros((2, 2)))[0][1], 5), [0, 5]),
        (V([[3, 4], [5, 6]])[0, 0], 3),
    ]
    assert value_of(*(x for x, _ in rows)) == [expected for _, expected in rows]


@pytest.mark.parametrize(
    "statement, error",
    [
        ("(f > 0) - (f > 0)", TypeError),
        ("-(f > 0)", TypeError),
        ("symcl.function([m], m + V(np.ones((2, 2))))(np.ones((1, 2)))", ValueError),
        ("(V(np.ones((1, 2))) + V(np.ones((2, 2)))).eval()", ValueError),
        ("r = T.row(); symcl.function([r], r * 2)(np.ones((2, 2)))", TypeError),
        ("(T.addbroadcast(V(np.ones((2, 2))), 0) * 2).eval()", ValueError),
        ("m.dimshuffle(1)", ValueError),
        ("m.reshape(l)", ValueError),
        ("(V(np.ones((2, 3))) + V(np.ones((2, 4)))).shape.eval()", ValueError),
        ("V([]).max().eval()", ValueError),
        ("x = V(np.ones((1, 3))); grad((x + V(np.ones((4, 3)))).sum(), x).eval()", ValueError),
        ("bool(d > 0)", TypeError),
        ("len(d)", TypeError),
        ("list(d)", ValueError),
        ("d[0] = 1", TypeError),
        ("np.prod(m.shape)", TypeError),
        ("V([1, 2, 3])[V([3], 'int32')].eval()", IndexError),
        ("V([1, 2, 3])[V(3, 'int32')].eval()", IndexError),
        ("d[ds]", TypeError),
    ],
)
def test_errors(statement, error):
    with pytest.raises(error):
        exec(statement, dict(globals()))


def test_identity_and_truth():
    assert [d == d, d == d + 0, d == 1, d != 1, len({d: 1, f: 2})] == [True, False, False, True, 2]
    assert all([d, d + 1, T.eq(d, 1), T.constant(0), shared(0)])
    assert [len(list(x)) for x in (m.shape, T.stack([ds, ds, ds]), T.constant([1, 2]))] == [2, 3, 2]
    assert f.astype("float32") is f and T.as_tensor_variable(f) is f
    assert type(f.dtype) is str and f.type == T.fvector and f.type().name is None


def test_a_result_is_a_new_variable_even_if_nothing_changes():
    assert d not in (d.T, d.dimshuffle(0), d[:], d.copy(), d.sum(()), d.max(()))


def test_numpy_defers_to_variables():
    for result in (np.ones(2) * d, np.float32(2) * d, np.ones(2) < d, np.exp(d), np.sqrt(d), np.prod([ds, 2])):
        assert type(result) is T.TensorVariable


def test_classes():
    kinds = (symcl.Variable, symcl.compile.SharedVariable, T.TensorVariable)
    assert [isinstance(shared(np.ones(1)), kind) for kind in kinds] == [True, True, False]
    assert type(shared(1.0).get_value()) is type(symcl.function([ds], ds * 2)(1)) is np.ndarray
    assert str(T.dvector()) == "<TensorType(float64, vector)>"


def test_constructors():
    assert [(x.name, x.type) for x in T.imatrices("ab")] == [("a", T.imatrix), ("b", T.imatrix)]
    assert [x.name for x in T.scalars("rate", "decay")] == ["rate", "decay"]
    assert T.dvectors("a").name == "a" and len(T.tensor3s(3)) == 3
    assert T.col("c", "int8").type == T.bcol and T.tensor("float32", [0] * 7).type == T.ftensor7
    assert T.as_tensor_variable(d, ndim=3).broadcastable == (True, True, False)
    assert T.as_tensor_variable([[1, 2]], ndim=1).data.tolist() == [1, 2]


def test_every_public_name_exists():
    assert all(getattr(T, name) is not None for name in T.__all__)
    assert T.grad is symcl.grad and T.signal.pool.pool_2d and T.nnet.sigmoid
