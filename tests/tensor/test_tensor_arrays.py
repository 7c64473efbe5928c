"""Reductions, shapes, matmuls, sorting and the extra operations: values, gradients and empty arrays."""

import numpy as np
import pytest
from tensor.comparing import agree, array, compare, compiled, gradients_agree, normal, value_of

import symcl.tensor as T

ARRAYS = {
    "x": normal(2, 3, 4),
    "m": normal(3, 4),
    "q": normal(3, 3),
    "v": normal(4),
    "s": np.float64(0.75),
    "i": np.array([2, 0, 3, 2]),
    "n": np.int64(2),
}
GROUPS = {
    "sums": """
        x.sum(), x.sum(1), x.sum((0, -1), keepdims=True), x.sum(()), s.sum(), i.sum(), (x > 0).sum(0)
        x.mean(), x.mean((1, 2)), i.mean(), m.prod(), x.prod((0, 2)), i.prod()
        x.var(), x.var(1, ddof=1), x.std((0, 2), keepdims=True), i.var(), s.var()
        v.norm(2), m.norm(1, 0), m.norm(3, 1, True) ~~ [np.linalg.norm(*a) for a in [(v,), (m, 1, 0), (m, 3, 1, True)]]
        v.norm(np.inf), v.norm(0) ~~ abs(v).max(), 4.0
    """,
    "extremes": """
        x.max(), x.max(1), x.min((0, 2)), x.min(-1, keepdims=True), s.max(), xp.ptp(m, 0), (x > 1).max(1)
        x.argmax(), x.argmax(1), x.argmin(0, keepdims=True), s.argmax(), i.argmin(), (x > 0).argmax(2)
        x.argmax((2, 0)) ~~ x.transpose(1, 0, 2).reshape(3, -1).argmax(1)
        T.max_and_argmax(m, 1) ~~ m.max(1), m.argmax(1)
        (x > 1).any(1), (x > -1).all((0, 1)), i.all(), m.any()
    """,
    "prefix scans": """
        x.cumsum(), x.cumsum(1), m.cumprod(0), v.cumprod(), i.cumsum(), (m > 0).cumsum(-1)
        E.diff(x), E.diff(m, 2, 0), E.diff(m > 0) ~~ np.diff(x), np.diff(m, 2, 0), np.diff(m > 0)
    """,
    "views": """
        x.T, x.transpose(1, -1, 0), x.swapaxes(0, -1), xp.moveaxis(x, 0, -1), xp.moveaxis(x, [0, 1], [2, 0])
        x.reshape((4, -1)), x.reshape((n, -1, n)), m.reshape(m.shape[::-1]), s.reshape((1, 1)), v[:1].reshape(())
        x.ravel(), s.ravel(), xp.flip(x, 1), xp.flip(m), xp.squeeze(m[:1], 0), x.copy()
        x.flatten(2), T.flatten(x, outdim=2), x.reshape(i[::2] + [1, 5], 2) ~~ *[x.reshape(2, 12)] * 2, x.reshape(3, 8)
        m.dimshuffle(1, "x", 0), T.shape_padleft(v, 2), T.shape_padright(v) ~~ m.T[:, None], v[None, None], v[:, None]
        T.shape_padaxis(m, -2), m[None].squeeze(), T.specify_shape(m, (n + 1, None)) ~~ m[:, None], m, m
        x.shape, x.size, x.shape[1:].prod(), x.shape.max(), x.shape[3:].prod() ~~ np.array(x.shape), x.size, 12, 4, 1
        T.addbroadcast(m[:1], 0) + m, T.unbroadcast(v[None], 0) ~~ m[:1] + m, v[None]
    """,
    "joins": """
        xp.concatenate([m, q], 1), xp.concatenate([m, v[None], m]), xp.concatenate([v, i]), xp.concatenate([m, v], None)
        xp.stack([v, v * 2]), xp.stack([m, -m], -1), xp.stack([s, n, 3]), xp.stack([v])
        T.stacklists([[s, 1], [2, s]]), T.horizontal_stack(m, q) ~~ np.array([[s, 1], [2, s]]), np.hstack([m, q])
        T.vertical_stack(m, m), *T.split(m, [1, 0, n + 1], 3, axis=1) ~~ np.vstack([m, m]), *np.split(m, [1, 1], 1)
        xp.roll(x, 1, 1), xp.roll(m, -n), xp.roll(v, 9), xp.roll(m, (1, n), (0, 1))
    """,
    "repeats": """
        xp.tile(v, 2), xp.tile(m, (n, 1)), xp.tile(v, (2, 1, n)), xp.tile(x, [2]), xp.tile(s, 3)
        T.tile(v, i[:1], ndim=2) ~~ np.tile(v, (1, 2))
        m.repeat(2), m.repeat(n, 0), x.repeat(3, -1), m.repeat(i, 1), v.repeat([1, 0, 2, 1]), v.repeat([2])
    """,
    "padding": """
        xp.pad(m, 1), xp.pad(m, ((0, 0), (n, 1)), constant_values=s), xp.pad(m, (1, 2), constant_values=(0.1, 7))
        xp.pad(m, (n, 9), "edge"), xp.pad(m, (7, 1), "reflect"), xp.pad(v, 9, "symmetric"), xp.pad(v, (9, n), "wrap")
        xp.pad(v[:1], 2, "reflect")
    """,
    "creation": """
        xp.zeros((n, 3)), xp.ones(m.shape, "int32"), xp.zeros(n), xp.ones(()), xp.zeros_like(i), xp.ones_like(m, "bool")
        T.alloc(v, n, 3, 4), T.alloc(s, n) ~~ np.broadcast_to(v, (2, 3, 4)), np.full(2, s)
        xp.arange(n), xp.arange(1, 9, n), xp.arange(9, n, -3), xp.arange(5, n), xp.arange(n, 7, dtype="int8")
        xp.arange(s, 3.1), xp.arange(0, 1, 0.1), xp.arange(0.1, 4, s), xp.arange(4, dtype="float32")
        xp.eye(3), xp.eye(n, 4, 1, "int8"), xp.tri(3, n, -1), xp.tril(m), xp.triu(x, 1), xp.triu(m > 0, -n)
        T.identity_like(m), T.bartlett(5), T.bartlett(n - 1) ~~ np.eye(3, 4), np.bartlett(5), np.bartlett(1)
        *xp.mgrid[0:n, 1:6:2], *xp.ogrid[0:n, 1:4]
    """,
    "diagonals": """
        m.diagonal(), m.diagonal(n), m.diagonal(-1), x.diagonal(1, 2, 0), m.diagonal(9), q.trace(), x.trace(0, 1, 2)
        xp.diag(v), xp.diag(v, -n), xp.diag(m, 1)
        T.fill_diagonal(m, s) ~~ np.where(np.eye(3, 4), s, m)
        T.fill_diagonal_offset(m, s, n) ~~ np.where(np.eye(3, 4, 2), s, m)
        T.fill_diagonal(x[:, :2, :2], s) ~~ written(x[:, :2, :2], ([0, 1],) * 3, s)
    """,
    "contractions": """
        xp.dot(q, m), xp.dot(m, v), xp.dot(q[0], m), xp.dot(v, v), xp.dot(s, m), xp.dot(x, m.T), xp.dot(q, x)
        xp.dot(x, x.swapaxes(1, 2)), xp.dot(m, i), xp.dot(i, i), xp.dot(m > 0, m.T > 0), xp.outer(m, v)
        xp.tensordot(x, m), xp.tensordot(v, m, 0), xp.tensordot(x, m.T, [[2, 1], [0, 1]]), xp.tensordot(x, q, [1, 0])
        T.batched_dot(x, x.swapaxes(1, 2)), T.batched_dot(q, q) ~~ x @ x.swapaxes(1, 2), (q * q).sum(1)
        T.batched_dot(x, m[:2]), T.batched_dot(q[0], m) ~~ (x * m[:2, None]).sum(2), q[0, :, None] * m
        T.batched_tensordot(x, x, [[1], [1]]), T.batched_tensordot(x, x) ~~ x.swapaxes(1, 2) @ x, (x * x).sum((1, 2))
        q @ x, x @ v, q[0] @ x, x @ m.T, x[:, None] @ x.swapaxes(1, 2), np.ones(3) @ m
    """,
    "einsum": """
        xp.einsum("ij,jk", q, m), xp.einsum("ii", q), xp.einsum("ii->i", q), xp.einsum("bij->jb", x), xp.einsum("ba", m)
        xp.einsum("bij,ik,j->kb", x, q, v), xp.einsum("...j,j", x, v), xp.einsum("...ij,...kj->...ik", x, m)
        xp.einsum("i,j,->ij", v, i, s), xp.einsum("ij,ij->ij", m, v[None]), xp.einsum("iij,Ak->jA", x[:, :2], q)
    """,
    "covariance": """
        xp.cov(m), xp.cov(v), xp.cov(m, v, bias=True), xp.cov(m, rowvar=False, ddof=2)
        xp.cov(m, fweights=i), xp.cov(m, fweights=i, aweights=v * v)
    """,
    "sorting": """
        xp.sort(x), xp.sort(m, 0), xp.sort(m, None), xp.argsort(x, 1), xp.argsort(i, kind="stable")
        T.topk(m, 2), T.argtopk(m, n, 0), T.topk(v, 0) ~~ -np.sort(-m)[:, :2], np.argsort(-m, 0)[:2], v[:0]
        T.topk(m, -n, None), T.argtopk(i, 3, idx_dtype="int8") ~~ np.sort(m, None)[:2], np.int8([2, 0, 3])
        xp.sort(v).searchsorted(m), v.searchsorted(v, "right", v.argsort()), xp.sort(i).searchsorted(n)
    """,
    "counting": """
        xp.bincount(i), xp.bincount(i, v, 6), xp.bincount(i, minlength=n)
        E.to_one_hot(i, 5), E.to_one_hot(i - 3, n * 2, "int8") ~~ np.eye(5)[i], np.eye(4, dtype="int8")[i - 3]
        *xp.unravel_index(i, (n, 2)), *xp.unravel_index(i, (2, 3), "F"), xp.ravel_multi_index((i, i), (4, 5))
        xp.ravel_multi_index((i, -i), (n, 3), "wrap", "F"), xp.ravel_multi_index((i, -i), (n, 3), "clip")
        E.Unique(True, True, True)(i) ~~ np.unique(i, True, True, True)
        E.unique(m[i % 3], True, True, True, 0) ~~ np.unique(m[i % 3], True, True, True, 0)
        E.unique(m), E.unique(x > 0, axis=2) ~~ np.unique(m), np.unique(x > 0, axis=2)
        E.compress(i, m, 1), i.compress(m) ~~ np.compress(i, m, 1), np.compress(i, m)
        xp.choose(i % 3, m), xp.choose(i, [v, s, m], mode="clip"), xp.choose(i, [v, -v], mode="wrap")
        T.inverse_permutation(v.argsort()) ~~ v.argsort().argsort()
        T.permute_row_elements(m, v.argsort()) ~~ m[:, v.argsort()]
        T.permute_row_elements(v, m.argsort(), True) ~~ v[m.argsort().argsort()]
    """,
}


def groups(*only_in_full):
    """Every group on the interpreter, which checks the formulas, and on the device, where compiling takes time."""
    on_device = [pytest.param(name, None, marks=[pytest.mark.full] * (name in only_in_full)) for name in GROUPS]
    return pytest.mark.parametrize("group, device", [(name, "numpy") for name in GROUPS] + on_device)


@groups("counting", "covariance", "einsum", "padding")
def test_values(group, device):
    agree(GROUPS[group], device=device, **ARRAYS)


@pytest.mark.full
@pytest.mark.parametrize("group", GROUPS)
def test_values_in_float32(group):
    single = {name: a.astype("float32") if a.dtype == "float64" else a for name, a in ARRAYS.items()}
    agree(GROUPS[group], tolerance=2e-5, dtypes=False, **single)


@groups(*GROUPS.keys() - {"extremes"})
def test_gradients(group, device):
    gradients_agree(GROUPS[group], device=device, **ARRAYS)


@pytest.mark.full
@pytest.mark.parametrize("group", GROUPS)
def test_second_derivatives(group):
    gradients_agree(GROUPS[group], second=True, device="numpy", **ARRAYS)


@pytest.mark.full
@pytest.mark.parametrize(
    "cases",
    [
        "xp.tile(m, (n, 2)), m.repeat(n, 0), xp.roll(m, n, 0), xp.pad(m, n), xp.pad(m, n, 'reflect'), xp.tril(m, n)",
        "m[n:], m[::-2, :-n], m[n % m.shape[0]], m.diagonal(n), xp.diag(m[0], n), xp.arange(n, m.size, 3), m @ m.T",
        "m[m > 0], xp.sort(m, 0), m.cumsum(0), m.var(1), m.argmax(0), xp.bincount(m.argmax(1)), m.ravel()[::n + 1]",
    ],
    ids=["growing", "parts", "data"],
)
def test_one_function_serves_changing_extents(cases):
    built = compiled(cases, {"m": ARRAYS["m"], "n": ARRAYS["n"]})
    sizes = [(3, 4, 1), (5, 2, 2), (7, 9, 3), (2, 6, 4), (9, 3, 5), (33, 17, 2), (1, 1, 0), (300, 70, 9), (4, 1, 7)]
    for rows, columns, n in sizes:
        compare(cases, *built, {"m": normal(rows, columns), "n": np.int64(n)})


EMPTY = """
    e.sum(0), e.sum(1), e.prod(), e.prod(0), e.max(1), e.argmin(1), e.any(0), e.all(), e.cumsum(0), e.cumprod(), 2 * e
    e.T, e.ravel(), e.reshape((3, 0)), xp.concatenate([e, q]), xp.stack([e, e]), xp.roll(e, 1, 0), xp.tile(e, (2, 2))
    e.repeat(2, 0), e.repeat(k, 0), q.repeat(0, 1), xp.pad(e, 1), xp.tril(e), e.diagonal(), xp.diag(e[:, 0]), xp.eye(0)
    e @ q, e.T @ e, xp.einsum("ij,ij->j", e, e), xp.sort(e, 0), e.argsort(), xp.bincount(k), xp.bincount(k, minlength=2)
    q[k], q[[]], q[2:2] * 2, q[q > 9], e[:, 1], e[e > 0], *e.nonzero(), e[:, 0].searchsorted(q), xp.arange(k.shape[0])
    T.inc_subtensor(q[k], e), T.set_subtensor(q[:0], e), E.to_one_hot(k, 3), E.diff(e, axis=0) ~~ q, q, e, e
    e.mean(0), e.var(0), e.flatten(2) ~~ np.full(3, np.nan), np.full(3, np.nan), e
    E.unique(k, True, True, True) ~~ k, k, k, k
"""
NOTHING = {"e": np.zeros((0, 3)), "k": np.zeros(0, "int64"), "q": ARRAYS["q"]}


def test_empty_arrays():
    agree(EMPTY, **NOTHING)


@pytest.mark.full
def test_gradients_through_empty_arrays():
    gradients_agree([line for line in EMPTY.strip().splitlines() if "nan" not in line], **NOTHING)


def test_nan_and_ties():
    cases = """
        x.max(1), x.min(1), x.argmax(1), x.argmin(1), xp.sort(x), xp.argsort(x, kind="stable")
        T.argtopk(x, 2) ~~ np.array([[1, 2], [0, 1], [0, 2]])
    """
    agree(cases, x=[[1, np.nan, 2], [np.nan, 1, 1], [3, -np.inf, 3]])


def test_float32_statistics_are_accurate():
    x = (normal(100_000) + 1000).astype("float32")
    cases = "x.sum(), x.mean(), x.var() ~~ [f(x, dtype='float64') for f in (np.sum, np.mean, np.var)]"
    agree(cases, tolerance=1e-5, dtypes=False, x=x)


def test_reduction_dtypes():
    small, half = array([100, 100], "int8"), array(np.full(4000, 30), "float16")
    results = [small.sum(), small.sum(dtype="int8"), small.prod(), small.mean(dtype="float32"), half.mean()]
    assert [x.dtype for x in results] == ["int64", "int8", "int64", "float32", "float16"]
    assert value_of(*results) == [200, -56, 10000, 100, 30]


@pytest.mark.parametrize(
    "case, error, words",
    [
        ("x.sum(3)", ValueError, "axis 3 is out of range"),
        ("x.sum((0, -3))", ValueError, "named once"),
        ("x.sum(n)", TypeError, "constant integer"),
        ("x.sum(acc_dtype='float32')", TypeError, "cannot hold"),
        ("x.var(0, True)", ValueError, "ddof"),
        ("m.reshape(4, 3)", ValueError, "one tuple"),
        ("m.reshape((n / 2, -1))", TypeError, "Divide with //"),
        ("m.flatten(3)", ValueError, "between 1 and 2"),
        ("T.concatenate(m, m)", TypeError, "list of arrays"),
        ("T.concatenate([m, v])", TypeError, "ranks"),
        ("T.stack([m, v])", TypeError, "same rank"),
        ("T.stack([])", ValueError, "at least one"),
        ("T.arange(0, 3, 0)", ValueError, "zero"),
        ("T.alloc(m, 3)", TypeError, "Cannot fill"),
        ("T.tensordot(m, v, [[0, 1], [0]])", ValueError, "equally many"),
        ("T.batched_tensordot(x, x, [0, 0])", ValueError, "batch"),
        ("s @ m", ValueError, "at least one axis"),
        ("T.einsum('ij,jk', m)", ValueError, "names 2 operands"),
        ("T.einsum('ijk', m)", ValueError, "does not fit"),
        ("T.einsum('ij->k', m)", ValueError, "some operand"),
        ("T.pad(m, 1, 'median')", ValueError, "constant, edge"),
        ("T.pad(m, [1, 2, 3])", ValueError, "pad_width"),
        ("T.specify_shape(m, (3,))", ValueError, "2 entries"),
        ("T.matrix(np.ones(2))", TypeError, "name must be a string"),
    ],
)
def test_refused_when_built(case, error, words):
    with pytest.raises(error, match=words):
        compiled([case], ARRAYS)


@pytest.mark.parametrize(
    "case, error, words",
    [
        ("m + q", ValueError, "differ on axis 1"),
        ("m[:1] + m", ValueError, "addbroadcast"),
        ("m @ m", ValueError, "Cannot multiply"),
        ("m.reshape((5, -1))", ValueError, "Cannot reshape"),
        ("m.reshape(i, 2)", ValueError, "2 entries"),
        ("T.concatenate([m, q])", ValueError, "must agree"),
        ("T.split(v, [1, n], 2)", ValueError, "add up"),
        ("T.specify_shape(m, (3, 5))", ValueError, r"\(3, 5\)"),
        ("T.zeros((-n,))", ValueError, "negative"),
        ("T.eye(-n)", ValueError, "negative"),
        ("T.arange(0, 3, n - 2)", ValueError, "zero"),
        ("T.pad(v, -n)", ValueError, "negative"),
        ("v.repeat(-n)", ValueError, "negative"),
        ("v.repeat(i - 1)", ValueError, "negative"),
        ("m.repeat(i, 0)", ValueError, "one count for each"),
        ("T.bincount(i - 1)", ValueError, "negative"),
        ("T.topk(v, 5)", ValueError, "more elements"),
        ("T.einsum('ii', m)", ValueError, "equally long"),
        ("T.unravel_index(i, (n,))", ValueError, "outside"),
        ("T.ravel_multi_index([i], (n,))", ValueError, "outside"),
        ("v[:0].argmax()", ValueError, "no elements"),
        ("E.to_one_hot(i, 3)", IndexError, "out of range"),
        ("T.choose(i - 1, m)", IndexError, "out of range"),
    ],
)
def test_refused_when_called(case, error, words):
    function = compiled([case], ARRAYS)[1]
    with pytest.raises(error, match=words):
        function(*ARRAYS.values())


def test_vector_lengths_follow_shape_arithmetic():
    x, v = T.tensor3(), T.lvector()
    vectors = [x.shape * 2, x.shape[1:], T.concatenate([x.shape[:1], [-1]]), T.set_subtensor(x.shape[0], 1), T.ones(4)]
    vectors += [T.concatenate([x.shape // 2, [1]])[1:], x.shape.astype("int32"), T.stack([v[0], 2])]
    assert [T.get_vector_length(vector) for vector in vectors] == [3, 2, 2, 3, 4, 3, 3, 2]
    with pytest.raises(ValueError, match="not known"):
        T.get_vector_length(v)


def test_scalar_constant_values():
    row = T.row()
    known = [3, T.constant(2) * 4, T.zeros_like(row), row.shape[0], T.constant([4, 5])[1], T.constant([1, 2]).shape[0]]
    assert [T.get_scalar_constant_value(x) for x in known] == [3, 8, 0, 1, 5, 2]
    for unknown in (row, row.shape[1], T.constant([1, 2]), array(1)):
        with pytest.raises(T.NotScalarConstantError):
            T.get_scalar_constant_value(unknown)
