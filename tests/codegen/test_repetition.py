"""A repeated layer is generated once. Throughout the tests, each reuse is also compared with a fresh generation."""

from dataclasses import dataclass

import numpy as np
import pytest
from support.targets import TARGETS, checked_function, device_for, numbers

import symcl
import symcl.tensor as T
from symcl.codegen.emit.writer import KernelWriter
from symcl.codegen.generate import generate
from symcl.codegen.structure import structure_of
from symcl.opt import passes
from symcl.opt.ir.tensors import Map, Source, Tensor, axes_of
from symcl.opt.ir.values import ALWAYS, Read, call
from symcl.opt.partition import split_into_stages
from symcl.opt.request import Request
from symcl.opt.scheduling.groups import Group, Member
from symcl.opt.simplify import simplify
from symcl.opt.specialise import specialise


def kernels_written(layers, target, monkeypatch):
    x, weights = T.fmatrix(), [T.fmatrix() for _ in range(layers)]
    y = x
    for weight in weights:
        y = y + T.nnet.softmax(y @ weight)
    (stage,) = split_into_stages([x, *weights], simplify(symcl.grad(y.var(), weights), frozenset()))
    request = Request([(512, 512)] * len(stage.inputs), {}, {}, {}, (), ())
    specialisation, written, finish = specialise(stage, request, target, frozenset()), [], KernelWriter.finish
    with monkeypatch.context() as patch:
        patch.setattr(passes, "verifying", False)
        patch.setattr(KernelWriter, "finish", lambda *args, **options: written.append(1) or finish(*args, **options))
        generate(specialisation.launches, specialisation.setting)
    return len(written)


@pytest.mark.parametrize("target", ["cpu", "large_gpu"])
def test_more_layers_generate_no_more_kernels(target, monkeypatch):
    assert kernels_written(12, TARGETS[target], monkeypatch) == kernels_written(5, TARGETS[target], monkeypatch)


def test_reused_kernels_get_temporaries_of_their_own():
    inputs = [T.fmatrix() for _ in range(3)]
    values = [numbers(2, 70000, seed=n) + np.float32(n) for n in range(3)]
    checked_function(inputs, [x.mean(1).max() for x in inputs], values, device_for("gpu"))


def key_of_sum(first, second):
    (i,) = axes_of((4,))
    body = call("add", *(Read("float32", x, (i,), ALWAYS, ()) for x in (first, second)))
    result = Map((4,), "float32", body)
    structure = structure_of([Group((4,), (), [Member(result, i, body)], stored={result})])
    return structure and structure.key


def test_a_structure_is_blind_to_identity_but_not_to_sharing():
    a, b, c = (Source((4,), "float32") for _ in range(3))
    assert key_of_sum(a, b) == key_of_sum(c, a) != key_of_sum(a, a) == key_of_sum(b, b)


def test_a_new_field_counts_without_being_named():
    @dataclass(eq=False)
    class Later(Tensor):
        extra: object = None

    a, b = Source((4,), "float32"), Source((4,), "float32")
    keys = [key_of_sum(a, Later((4,), "float32", extra)) for extra in (None, 1, 0.0, -0.0, a, b, [a], {"x": a})]
    assert None not in keys and len(set(keys)) == len(keys)
    assert key_of_sum(a, Later((4,), "float32", object())) is None
