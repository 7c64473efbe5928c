"""The loop IR's verifier, on stages that a faulty pass has spoilt."""

import pytest
from support.targets import TARGETS

import symcl.tensor as T
from symcl.graph.analysis.verifier import VerificationError
from symcl.graph.shapes.integers import index
from symcl.opt import passes
from symcl.opt.ir.tensors import Map
from symcl.opt.ir.values import ALWAYS, Read, Register, literal
from symcl.opt.partition import split_into_stages
from symcl.opt.request import Request
from symcl.opt.specialise import specialise


def launches():
    x, w = T.fmatrices("x", "w")
    hidden = T.tanh(T.dot(T.exp(x), w))
    (stage,) = split_into_stages([x, w], [hidden - hidden.mean(axis=0), T.sort(hidden)])
    return specialise(stage, Request([(16, 16)] * 2, {}, {}, {}, (), ()), TARGETS["gpu"], frozenset()).launches


def a_map(stage):
    return next(x for x in stage.tensors if isinstance(x, Map) and x.materialised and x not in stage.results)


def with_body(body):
    return lambda stage: setattr(a_map(stage), "body", body(a_map(stage)))


def reading(position):
    return with_body(lambda x: Read(x.dtype, x.sources[0], position, ALWAYS, ()))


def matmul_group(stage):
    return next(group for group in stage.graph.dag if group.anchor and len(group.members) > 1)


FAULTS = [
    ("choose_layouts", with_body(lambda x: literal(1, "int8")), "another dtype"),
    ("choose_layouts", with_body(lambda x: Register(x.dtype, "a")), "registers"),
    ("choose_layouts", with_body(lambda x: Read(x.dtype, x, x.axes, ALWAYS, ())), "on a cycle"),
    ("choose_layouts", reading((index("stray", 16), 0)), "not its own"),
    ("choose_layouts", reading((0,)), "an index for each axis"),
    ("choose_layouts", lambda stage: setattr(a_map(stage), "order", (0, 0)), "permutation"),
    ("choose_layouts", lambda stage: setattr(a_map(stage), "materialised", False), "must be materialised"),
    ("inline", lambda stage: stage.groups.pop(a_map(stage)), "no group has its source"),
    ("inline", lambda stage: setattr(stage.groups[stage.results[0]], "runs_once", True), "runs once"),
    ("fuse", lambda stage: matmul_group(stage).stored.clear(), "must be stored"),
    ("fuse", lambda stage: matmul_group(stage).members.pop(), "exactly one group"),
    ("fuse", lambda stage: matmul_group(stage).members.reverse(), "after the members"),
    ("fuse", lambda stage: stage.graph.dag.clear_edges(), "lacks an edge"),
    ("fuse", lambda stage: stage.graph.dag.add_edges_from([*stage.graph.dag.reverse(False).edges]), "cycle"),
    ("order_launches", lambda stage: stage.launches.reverse(), "must follow"),
    ("order_launches", lambda stage: stage.launches.pop(), "exactly one launch"),
]


def test_a_sound_stage_passes():
    assert passes.verifying and len(launches()) > 3


@pytest.mark.parametrize(("name", "spoil", "complaint"), FAULTS, ids=[f"{name}: {text}" for name, _, text in FAULTS])
def test_a_fault_is_found_after_the_pass_that_made_it(monkeypatch, name, spoil, complaint):
    names = [each.run.__name__ if isinstance(each, passes.SchedulingPass) else "" for each in passes.PIPELINE]
    *earlier, last = passes.PIPELINE[: names.index(name) + 1]
    monkeypatch.setattr(
        passes, "PIPELINE", [*earlier, last._replace(run=lambda stage: (last.run(stage), spoil(stage)))]
    )
    with pytest.raises(VerificationError, match=complaint):
        launches()
