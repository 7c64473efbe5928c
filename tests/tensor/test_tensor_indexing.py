import random

import numpy as np
import pytest
from tensor.comparing import agree, array, compiled, gradients_agree, normal, value_of

import symcl
import symcl.tensor as T

ARRAYS = {
    "x": normal(3, 4, 5),
    "s": np.float64(0.75),
    "i": np.int32([2, -1, 0, 2]),
    "j": np.uint8([[0], [2]]),
    "n": np.int64(1),
    "mask": normal(3, 4) > 0,
}
KEYS = {
    "basic": "1 | -1, 2, n | n: | ::-1 | :, 1:99, -4::2 | ..., 3:n:-1 | None, n | :, None | ... | 0, ..., ::-n, None",
    "arrays": "i | :, i | i, i | j, i | i, :, i | 1, :, i | 1:, j, i | None, i, None, 0 | ..., [0, 0] | [[1]], ..., i",
    "masks": "mask | mask, 1: | mask, n | :, mask[0] | x > 0 | [True, False, True], :, 0",
}


def keys(kind):
    return KEYS[kind].split(" | ")


def reading(keys):
    return [f"x[{key}]" for key in keys]


def writing(keys):
    return [
        f"T.{name}_subtensor(x[{key}], {values}) ~~ written(x, s_[{key}], {values}, {name == 'inc'})"
        for key in keys
        for name, values in (("set", f"xp.cumsum(x[{key}]).reshape(x[{key}].shape)"), ("inc", "s"))
    ]


@pytest.mark.parametrize("kind", KEYS)
def test_reading(kind):
    agree(reading(keys(kind)), **ARRAYS)


@pytest.mark.parametrize("count", [2, pytest.param(None, marks=pytest.mark.full)])
@pytest.mark.parametrize("kind", KEYS)
def test_writing(kind, count):
    agree(writing(keys(kind)[::-1][:count]), **ARRAYS)


@pytest.mark.full
@pytest.mark.parametrize("second, device", [(False, None), (True, "numpy")])
@pytest.mark.parametrize("kind", KEYS)
def test_gradients(kind, second, device):
    gradients_agree(reading(keys(kind)) + writing(keys(kind)), second=second, device=device, **ARRAYS)


def test_a_sample_of_gradients():
    cases = "x[n, ::-2], x[j, i], x[mask], T.set_subtensor(x[i, 1:], x[0, 1:]), T.inc_subtensor(x[:, ::2], s)"
    gradients_agree(cases, **ARRAYS)


def random_keys(seed, count):
    rng = random.Random(seed)
    bounds = ["", "", "", "0", "1", "-2", "n", "-n", "9", "-9"]
    others = ["0", "-1", "n", "i", "j", "[1]", "None", "...", ":", "mask", "mask[0]"]
    while count:
        parts = [
            rng.choice(others)
            if rng.random() < 0.7
            else ":".join([*rng.choices(bounds, k=2), rng.choice("12") + "*" + rng.choice(["1", "-1"])])
            for _ in range(rng.randint(1, 4))
        ]
        key = ", ".join(parts)
        try:
            eval(f"x[{key}]", dict(ARRAYS))
        except IndexError:
            continue
        count -= 1
        yield key


@pytest.mark.parametrize(
    "device, count", [("numpy", 150), pytest.param(None, 25, marks=pytest.mark.full)], ids=["interpreter", "device"]
)
def test_random_keys(device, count):
    found = list(random_keys(count, count))
    agree(reading(found) + writing(found), device=device, **ARRAYS)


def test_taking():
    cases = """
        x.take(i), x.take(j, 1), x.take(n, -1), x.take(i * 5, 0, mode="wrap"), x.take(i * 5, 2, mode="clip")
        xp.take_along_axis(x, x.argsort(1), 1), *x.nonzero(), *mask.nonzero(), xp.flatnonzero(i)
        mask.nonzero(return_matrix=True), i.nonzero_values() ~~ np.array(mask.nonzero()), i[i != 0]
        x[[n, 0]], x[xp.arange(3), i[:3]], x[range(2)], x[np.int8(1), np.array(2)]
    """
    agree(cases, **ARRAYS)


def test_writing_through_views_and_shapes():
    cases = """
        T.set_subtensor(x[1:][0], s), T.set_subtensor(x[0][:, None], s) ~~ written(x[1:], 0, s), np.full((4, 5), s)
        T.inc_subtensor(x[0].T, x[1].T) ~~ written(x, 0, x[0] + x[1])
        T.set_subtensor(x[1:].ravel(), s) ~~ written(x, s_[1:], s)
        T.inc_subtensor(x.take(i, 1), s) ~~ written(x, s_[:, i], s, True)
        T.set_subtensor(x.shape[1], n), T.inc_subtensor(x.shape[1:], 2) ~~ np.array([3, 1, 5]), np.array([3, 6, 7])
    """
    agree(cases, **ARRAYS)


def test_a_cloned_expression_is_written_through_its_new_array():
    old, new = T.dmatrix(), array(np.zeros((2, 3)))
    assert value_of(T.set_subtensor(symcl.clone(old[0, 1:], {old: new}), 5)) == [[[0, 5, 5], [0, 0, 0]]]


def test_a_stack_of_floats_stays_in_the_graph():
    pair = T.stack([array(1), array(2)])
    assert value_of(symcl.grad(pair[1] * 3, pair)) == [[0, 3]]


def test_patterns():
    row = T.row()
    found = [row[:1], row[0:], row[1:], row[:, None, 0], row[:, [1, 2]], row[..., None]]
    assert [x.broadcastable for x in found] == [(1, 0), (1, 0), (0, 0), (1, 1), (1, 0), (1, 0, 1)]


@pytest.mark.parametrize(
    "case, error, words",
    [
        ("x[0, 0, 0, 0]", IndexError, "Too many indices"),
        ("x[..., ...]", IndexError, "one Ellipsis"),
        ("x.shape[3]", IndexError, "out of range"),
        ("x[0.5]", TypeError, "integer or bool"),
        ("x[:s]", TypeError, "slice bound"),
        ("x[::0]", ValueError, "zero"),
        ("x['a']", TypeError, "Expected"),
        ("x[n > 0]", TypeError, "bool scalar"),
        ("T.set_subtensor(x, 0)", TypeError, "result of indexing"),
        ("T.set_subtensor(x[0], x)", TypeError, "3 axes"),
        ("x.take(i, mode='bounce')", ValueError, "mode"),
        ("x[3]", IndexError, "out of range"),
        ("x[i - 3]", IndexError, "out of range"),
        ("x[i, i[:2]]", IndexError, "broadcast"),
        ("x[mask[0]]", IndexError, "mask"),
        ("x[mask[:2]]", IndexError, "mask"),
        ("T.inc_subtensor(x[i + 1], 1)", IndexError, "out of range"),
        ("T.set_subtensor(x[:2], x)", ValueError, "Cannot write"),
    ],
)
def test_bad_indices(case, error, words):
    with pytest.raises(error, match=words):
        compiled([case], ARRAYS)[1](*ARRAYS.values())
