"""The graph verifier accepts what the front end and the passes make, and names each kind of broken graph."""

from dataclasses import replace

import numpy as np
import pytest

import symcl
import symcl.tensor as T
from symcl.graph.analysis.verifier import VerificationError, verify_branches_closed, verify_graph, verify_rewrite
from symcl.graph.core import Apply
from symcl.graph.ops.control import Conditional, Loop, Subgraph
from symcl.graph.ops.modifiers import DisconnectedType
from symcl.graph.ops.views import Reshape
from symcl.graph.rewriting.branches import close_branches
from symcl.ifelse import ifelse
from symcl.opt.simplify import simplify


def refused(outputs, message):
    with pytest.raises(VerificationError, match=message):
        verify_graph(outputs)


def running_sum(step=lambda row, state: row + state):
    """The node of a loop with one sequence, one state and one collected value."""
    row, state = T.fvectors("row", "state")
    next_value = step(row, state)
    op = Loop(Subgraph((row, state), (next_value, next_value)), sequences=1, states=1, collected=1)
    return op.make_node(T.lscalar("steps"), T.fmatrix("rows"), T.fvector("initial"))


def test_accepts_a_recurrent_model_before_and_after_the_passes():
    x, w, c = T.fmatrix(), T.fmatrix(), T.iscalar()
    states, _ = symcl.scan(lambda row, h: ifelse(c, T.tanh(h @ w + row), h), x, T.zeros_like(x[0]))
    before = [states[-1], T.grad(states.sum(), w), x.reshape((T.constant(2) - 1, -1))]
    after = simplify(before, frozenset())
    verify_graph(before)
    verify_graph(after)
    verify_rewrite(before, after)
    verify_branches_closed(after)


def test_accepts_a_quotient_made_under_another_floatx(monkeypatch):
    monkeypatch.setattr(symcl.config, "floatX", "float32")
    quotient = T.ivector() / T.ivector()
    monkeypatch.setattr(symcl.config, "floatX", "float64")
    verify_graph([quotient])


def test_broken_links():
    y = T.exp(T.fvector())
    impostor = y.type()
    impostor.owner = y.owner
    refused([impostor], "is not its output 0")
    node = running_sum()
    node.outputs[1].index = 0
    refused(node.outputs[:1], "output 1 does not link back")


def test_cycle():
    first = T.exp(T.fvector())
    second = T.tanh(first)
    first.owner.inputs[0] = second
    refused([second], "cycle")


@pytest.mark.parametrize("wrong", [T.dvector, T.fmatrix, T.TensorType("float32", [True])])
def test_output_type_against_the_type_rule(wrong):
    x = T.fvector()
    refused(Apply(T.exp(x).owner.op, [x], [wrong()]).outputs, r"Elemwise\{exp\}.*its outputs have types")


def test_inputs_that_the_type_rule_refuses():
    x = T.fvector()
    refused(Apply((x + x).owner.op, [x, T.fmatrix()], [x.type()]).outputs, "type rule refuses")
    refused(Apply(Reshape(), [x, T.fscalar()], [x.type()]).outputs, "integer scalars")
    refused(Apply(Reshape(), [x, T.constant(2)], [T.TensorType("float32", [True])()]).outputs, "outputs have types")


@pytest.mark.parametrize("data", [np.ones(1, "float64"), np.ones((1, 1), "float32"), np.ones(2, "float32")])
def test_constant_against_its_type(data):
    constant = T.constant(np.ones(1, "float32"))
    constant.data = data
    refused([constant], "Invalid constant")


def test_gradient_marker():
    refused([DisconnectedType()()], "has no values")


@pytest.mark.parametrize(
    ("position", "wrong", "message"),
    [(0, T.fscalar, "number of steps"), (1, T.fscalar, "is a scalar"), (2, T.dvector, "body's inputs")],
)
def test_loop_inputs(position, wrong, message):
    node = running_sum()
    verify_graph(node.outputs)
    node.inputs[position] = wrong()
    refused(node.outputs, message)


def test_loop_against_its_body():
    node = running_sum()
    op, (row, state), (next_value, _) = node.op, node.op.body.inputs, node.op.body.outputs
    for changes, message in [
        ({"collected": 2}, "counts"),
        ({"collected": 0, "until": True}, "condition must be a scalar"),
        ({"collected": 0, "until": True, "backwards": True}, "backwards"),
        ({"body": Subgraph((row, state), (next_value.sum(), next_value))}, "next states"),
        ({"body": Subgraph((row, state), (next_value, next_value.sum()))}, "its outputs"),
        ({"body": Subgraph((row, row), (row, row))}, "distinct"),
    ]:
        node.op = replace(op, **changes)
        refused(node.outputs, message)


def test_inner_graph_that_is_not_closed():
    refused(running_sum(lambda row, state: row + T.fvector("outer")).outputs, r"not closed: it reads \[outer\]")


def test_broken_node_two_graphs_deep():
    loop = running_sum(lambda row, state: Apply(T.exp(row).owner.op, [row.sum()], [row.type()]).out)
    branch = Subgraph(tuple(loop.inputs), (loop.outputs[0],))
    refused([Conditional(branch, branch)(T.iscalar(), *(x.type() for x in loop.inputs))], "exp")


def test_conditional_against_its_branches():
    x = T.fvector()
    same, summed = Subgraph((x,), (x,)), Subgraph((x,), (x.sum(),))
    for if_false, inputs, message in [
        (summed, [T.iscalar(), T.fvector()], "branch's outputs"),
        (same, [T.iscalar(), T.dvector()], "branch's inputs"),
        (same, [T.ivector(), T.fvector()], "condition"),
    ]:
        refused(Apply(Conditional(same, if_false), inputs, [x.type()]).outputs, message)


def test_rewrites_keep_their_outputs_and_add_no_inputs():
    x, y = T.fvectors("x", "y")
    verify_rewrite([x + y], [x * 2])
    for after, message in [([x, x], "number of outputs"), ([x.sum()], "type of output 0"), ([y], r"inputs: \[y\]")]:
        with pytest.raises(VerificationError, match=message):
            verify_rewrite([x], after)


def test_ifelse_left_in_a_loop():
    outputs = running_sum(lambda row, state: ifelse(row[0] > 0, row, state)).outputs
    verify_graph(outputs)
    with pytest.raises(VerificationError, match="IfElse"):
        verify_branches_closed(outputs)
    verify_branches_closed(close_branches(outputs))
