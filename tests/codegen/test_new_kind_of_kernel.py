"""A kind of kernel that is added in one place, this file, and composed from the statement IR."""

from dataclasses import dataclass

import numpy as np
import pytest
from support.targets import checked_function, device_for, launches, numbers

import symcl.tensor as T
from symcl.codegen.emit.block import Block, Lanes
from symcl.codegen.emit.generators import generates
from symcl.codegen.emit.statements import Assign, Declare, For, Let
from symcl.codegen.emit.writer import KernelWriter
from symcl.graph.ops.along_axis import AlongAxis
from symcl.graph.shapes.integers import index
from symcl.opt.ir.anchors import Anchor, EpilogueHook
from symcl.opt.ir.expansion import bind
from symcl.opt.ir.values import Value
from symcl.opt.lowering.context import lowers, read


@dataclass(frozen=True)
class RunningMaximum(AlongAxis):
    def compute(self, node, values, shapes):
        return [np.maximum.accumulate(values[0], 1)]


@dataclass(eq=False, repr=False)
class MaximumScan(Anchor):
    body: Value

    @property
    def bodies(self):
        return (self.body,)

    def rewrite(self, function):
        self.body = function(self.body)

    def epilogue_hook(self, target):
        return EpilogueHook(m_axes=(0,), n_axes=(1,))


@lowers(RunningMaximum)
def _lower(lowering, op, node, shape):
    (x,) = lowering.operands(node)
    return MaximumScan(shape, x.dtype, read(x, x.axes), order=(0, 1))


@generates(MaximumScan)
def _generate(scan, group, setting):
    writer, (rows, columns) = KernelWriter(setting), scan.shape
    block = Block(writer, bind(scan.axes, [index("row", rows), index("column", columns)]), 1, group.members)
    element = block.evaluate(scan.body).lane(0)
    block.body.append(Assign("peak", f"fmax(peak, {element})"))
    block.results[scan] = Lanes(scan.dtype, ("peak",))
    block.store_members(member for member in group.members if member.tensor in group.stored)
    body = [Let("row", "group"), Declare("peak", "-INFINITY", "float"), For("column", "0", str(columns), block.take())]
    return [writer.finish("maximum_scan", [group], body, rows, 1)]


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_it_is_scheduled_with_an_epilogue_and_explained(target):
    x, value = T.fmatrix("x"), numbers(7, 33)
    result = T.tanh(RunningMaximum(1)(T.exp(x))) - x
    function = checked_function([x], [result], [value], device_for(target))
    assert launches(function) == ["map", "maximum_scan"]
    assert "maximum_scan" in str(function.explain(value))


def test_a_reduction_that_it_does_not_take_gets_its_own_kernel():
    x, value = T.fmatrix("x"), numbers(2048, 4096)
    function = checked_function([x], [RunningMaximum(1)(x).max(axis=0)], [value], device_for("gpu"))
    assert launches(function)[0] == "maximum_scan" and len(launches(function)) > 1
