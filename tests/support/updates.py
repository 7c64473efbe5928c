"""Updates of shared variables that can be made in place, and their comparison with the interpreter."""

import numpy as np

import symcl
import symcl.tensor as T
from support.targets import assert_close, numbers
from symcl.opt.lowering import updates
from symcl.opt.scheduling import donation


def in_place_at_any_size(set_attribute):
    """Lift the sizes below which copying is as fast, given a function like `setattr`."""
    set_attribute(updates, "_LEAST_SPARED", 0)
    set_attribute(donation, "_LEAST_BYTES", 0)


def shared(*shape, dtype="float32", seed=0):
    return symcl.shared((4 * numbers(*shape, seed=seed)).astype("int64" if "int" in dtype else dtype).astype(dtype))


def indices(extent, *shape, seed=0):
    """Indices from both ends, with many repeats."""
    random = np.random.default_rng(seed)
    return symcl.shared(random.choice(random.integers(-extent, extent, max(np.prod(shape) // 2, 1).item()), shape))


def scatters():
    tables = [shared(90, 19), shared(90, 8), shared(3, 90, 5), shared(200), shared(30, 4, 20)]
    tables += [shared(60, 12, dtype=dtype) for dtype in ("float16", "int8", "bool")]
    rows, wide, middle, line, grid, *others = tables
    new = [
        T.inc_subtensor(rows[indices(90, 3, 7)], shared(3, 7, 19) * 2),
        T.set_subtensor(wide[indices(90, 21)], shared(21, 8)),
        T.inc_subtensor(middle[:, indices(90, 9)], shared(5)),
        T.inc_subtensor(line[indices(200, 70)], 1),
        T.set_subtensor(grid[indices(30, 11), :, indices(20, 11)], shared(11, 4)),
        *(T.inc_subtensor(x[indices(60, 9)], shared(9, 12, dtype=x.dtype)) for x in others),
    ]
    return [], dict(zip(tables, new))


def slices():
    ragged, strided, picked, flat, turned = tables = [shared(20, 37, seed=seed) for seed in range(5)]
    new = [
        T.set_subtensor(ragged[3:6, 1:], ragged[3:6, 1:] * 2 + 1),
        T.inc_subtensor(strided[::-3, 5:30:2], shared(13)),
        T.inc_subtensor(picked[T.arange(20), indices(37, 20)], 1),
        T.inc_subtensor(flat.reshape((-1,))[50:123], 1).reshape((20, 37)),
        T.set_subtensor(turned.T[4:9], shared(5, 20)).T,
    ]
    return [], dict(zip(tables, new))


def old_values():
    """Each needs old elements that the update overwrites."""
    shifted, swapped, both, gathered = tables = [shared(40, 21, seed=seed) for seed in range(4)]
    i, j, many = symcl.shared(np.int64(3)), symcl.shared(np.int64(-2)), indices(40, 9)
    new = [
        T.set_subtensor(shifted[3:8], shifted[2:7] + shifted[4:9]),
        T.set_subtensor(T.set_subtensor(swapped[i], swapped[j])[j], swapped[i]),
        T.inc_subtensor(both[i], 1),
        T.inc_subtensor(gathered[many], gathered[many[::-1]]),
    ]
    return [both[i] * new[2].sum(0), both.max(1), gathered @ shared(21, 5)], dict(zip(tables, new))


def descent():
    table, sliced, rate = shared(150, 10), shared(90, 10), symcl.shared(np.float32(0.01))
    loss = T.tanh(table[indices(150, 8)] * table[indices(150, 8, seed=1)] / 16 + sliced[5:13]).sum()
    return [loss], {x: x - rate * symcl.grad(loss, x) for x in (table, sliced)}


def rows_in_a_loop():
    def step(t, state):
        return T.set_subtensor(state[t], T.tanh(state[t - 1]) + state[t])

    first = shared(9, 19)
    last = symcl.scan(step, T.arange(1, 9), first)[0][-1]
    return [last, symcl.grad((last * last).sum(), first)], {}


def momentum():
    weight, velocity = shared(7, 19), shared(7, 19, seed=1)
    return [], {velocity: velocity / 2 + T.tanh(weight), weight: weight - velocity}


def layers():
    weights = [shared(21, 37), shared(37, 19)]
    loss = T.tanh(T.tanh(shared(33, 21) @ weights[0] / 64) @ weights[1] / 16).sum()
    return [loss], {w: w - gradient / 64 for w, gradient in zip(weights, symcl.grad(loss, weights))}


def deep_product():
    total = shared(5, 7)
    return [], {total: total + shared(5, 301) @ shared(301, 7)}


CASES = {case.__name__: case for case in (scatters, slices, old_values, descent, rows_in_a_loop)}
DONATIONS = {case.__name__: case for case in (momentum, layers, deep_product)}


def checked_updates(case, device, mode=None, choose=None):
    """The case's function, after calls that left the same outputs and variables as the interpreter's."""
    (outputs, new), (exact_outputs, exact_new) = case(), case()
    function = symcl.function([], outputs, updates=new, device=device, mode=mode)
    function._runner._state.choose = choose
    reference = symcl.function([], exact_outputs, updates=exact_new, device="numpy")
    for _ in range(2):
        assert_close(function(), reference(), 1e-4)
        for got, wanted in zip(new, exact_new):
            values = [[x.get_value().astype("float64")] for x in (got, wanted)]
            assert_close(*values, 2e-3 if got.dtype == "float16" else 1e-4)
    return function
