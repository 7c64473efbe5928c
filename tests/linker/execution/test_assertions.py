"""Conditions on values fail the call that breaks them: assertions, and integer division by zero."""

import pickle

import numpy as np
import pytest

import symcl
import symcl.tensor as T
from symcl.graph.ops.assertions import Assert, asserted
from symcl.graph.ops.control import Loop
from symcl.graph.ops.reductions import Reduce
from symcl.graph.traversal import toposort
from symcl.ifelse import ifelse
from symcl.opt.simplify import simplify

A, B = np.array([7, -7, 9, 4], "int32"), np.array([2, 0, -4, 3], "int32")
QUOTIENTS = np.array([3, 0, -3, 1])
on_each_device = pytest.mark.parametrize("device", [None, "numpy"])


@on_each_device
def test_a_failed_assertion_applies_no_update_and_the_next_call_works(device):
    x, total = T.fmatrix(), symcl.shared(np.float32(0))
    checked = asserted(x, x >= 0, ValueError, "No negatives, please.")
    function = symcl.function([x], symcl.grad(checked.sum(), x), updates={total: total + checked.sum()}, device=device)
    for _ in range(2):
        with pytest.raises(ValueError, match="(?s)No negatives, please.*checked = asserted"):
            function([[1, 2], [-1, 0]])
        np.testing.assert_array_equal(function([[1, 2], [3, 0]]), np.ones((2, 2)))
    assert total.get_value() == 12
    with pytest.raises(ValueError, match="No negatives, please"):
        pickle.loads(pickle.dumps(function))([[-1]])


@on_each_device
@pytest.mark.parametrize("divide", [T.int_div, T.mod])
def test_a_zero_divisor_raises_wherever_it_comes_from(divide, device):
    a, b, n, x = T.ivector(), T.ivector(), T.iscalar(), T.fvector()
    cases = [
        ([], divide(7, 0), [], None),
        ([a], divide(a, 0), [A], [A[:0]]),
        ([a, b], divide(a, b).sum(), [A, B], [A, B + 5]),
        ([a, n], divide(a, n), [A, 0], [A, 3]),
        ([n], T.zeros((divide(7, n),)), [0], [2]),
        ([x], divide(7, x.shape[0]), [[]], [[1, 2]]),
        ([a, b], divide(a > 0, b > 0), [A, B], [A, B + 5]),
        ([a, b], symcl.map(divide, [a, b])[0], [A, B], [A, B + 5]),
    ]
    for inputs, output, bad, good in cases:
        function = symcl.function(inputs, output, device=device)
        with pytest.raises(ZeroDivisionError, match="(?s)divided by zero.*was made at.*test_assertions.py"):
            function(*bad)
        if good is not None:
            function(*good)


@on_each_device
def test_a_quotient_that_a_switch_discards_raises_nothing(device):
    a, b = T.ivector(), T.ivector()
    quotient, w = a // b, T.constant(np.float32([1, 2, 3, 4])) * T.ones_like(a, "float32")
    kept = {
        T.switch(b, quotient, 0): QUOTIENTS,
        T.switch(T.eq(b, 0), 1, quotient * 2 + 1): 2 * QUOTIENTS + 1,
        T.switch(a > -10, T.switch(b, quotient, 0), quotient): QUOTIENTS,
        T.switch(b[::-1, None], quotient[::-1, None], 0): QUOTIENTS[::-1, None],
        T.switch(b, a[quotient], 0): [4, 0, -7, -7],
        T.switch(b.all(), T.sort(quotient).sum(), -1): -1,
        T.switch(b.reshape((2, 2)).all(1), quotient.reshape((2, 2)).sum(1), 0): [0, -2],
        quotient.shape[0]: 4,
        ifelse(b.all(), a % b, a): A,
        symcl.grad(T.switch(b, w * quotient, 0).sum(), w): QUOTIENTS,
        symcl.grad(T.switch(b, w[a % b], 0).sum(), w): [0, 3, 0, 0],
        symcl.grad(T.switch(b, T.maximum(w, quotient.astype("float32")), 0).sum(), w): [0, 0, 1, 1],
        T.switch(b, ifelse(a[0] > 0, quotient, a), 0): QUOTIENTS,
        T.switch(a, ifelse(a[0] > 0, a, a % b), 0): A,
        symcl.map(lambda p, q: T.switch(q, p // q, 0), [a, b])[0]: QUOTIENTS,
    }
    for got, wanted in zip(symcl.function([a, b], list(kept), device=device)(A, B), kept.values()):
        np.testing.assert_array_equal(got, wanted)


@on_each_device
def test_a_switch_that_keeps_the_quotient_still_raises(device):
    a, b = T.ivector(), T.ivector()
    kept = [T.switch(a < 0, a // b, 0), T.switch(a // b, 1, 2), [T.switch(b, a % b, 0), (a % b)[:2]]]
    for outputs in [*kept, T.inc_subtensor(a[a % b], 1), T.switch(a, ifelse(a[0] > 0, a // b, a), 0)]:
        with pytest.raises(ZeroDivisionError):
            symcl.function([a, b], outputs, device=device)(A, B)


def test_divisors_that_the_host_knows_cost_no_kernel():
    a, n = T.ivector(), T.iscalar()
    function = symcl.function([a, n], [a // n, a % a.shape[0], a // 3])
    np.testing.assert_array_equal(function(A, 2), [A // 2, A % 4, A // 3])
    assert not any(stage.plan.checks for stage in function._runner.stages())


@on_each_device
def test_checked_divisions_still_leave_loops_and_a_loop_of_no_steps_checks_nothing(device):
    a, b, n = T.ivector(), T.ivector(), T.iscalar()
    outputs = [symcl.map(lambda p, q: p % n + p // q + (b.sum() // n), [a, b])[0]]
    outputs.append(symcl.scan(lambda i, total: total + (b[i % b.shape[0]] * b).sum(), a, np.int64(0))[0])
    function = symcl.function([a, b, n], outputs, device=device)
    wanted = A % 3 + A // (B + 5) + (B + 5).sum() // 3, ((B + 5)[A % 4] * (B + 5).sum()).cumsum()
    np.testing.assert_array_equal(function(A, B + 5, 3), wanted)
    assert [x.size for x in function(A[:0], B[:0], 0)] == [0, 0]
    for arguments in ((A, B, 3), (A, B + 5, 0)):
        with pytest.raises(ZeroDivisionError):
            function(*arguments)
    bodies = [node.op.body for node in toposort(simplify(outputs, frozenset())) if isinstance(node.op, Loop)]
    assert len(bodies) <= 1 and not any(isinstance(node.op, Assert | Reduce) for x in bodies for node in x.nodes)


def test_an_empty_axis_is_no_zero_divisor():
    x = T.fvector()
    assert T.roll(x, 3).eval({x: []}).shape == (0,)
    for output in (T.take(x, [1], mode="wrap"), T.pad(x, 1, "wrap"), T.pad(x, 1, "symmetric")):
        with pytest.raises(IndexError):
            output.eval({x: []})
