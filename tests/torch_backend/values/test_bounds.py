"""The interval arithmetic, against the interpreter."""

import numpy as np
import pytest

import symcl
import symcl.torch
from symcl.graph.interpreter.evaluation import evaluate
from symcl.graph.ops.elementwise import elementwise
from symcl.torch._lowerings.views import placeholder
from symcl.torch._values import bounds


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int64"])
def test_bounds_hold_every_value(dtype):
    generator, (least, most) = np.random.default_rng(0), bounds.limits(dtype)
    corners = sorted({n for n in (least, least + 1, -3, -1, 0, 1, 2, 5, most - 1, most) if least <= n <= most})
    for name in [*bounds._LOGICAL_TRANSFER_FUNCTIONS, "cast_bool", "cast_int8", "cast_uint8"]:
        if dtype == "bool" and name in ("sub", "neg"):
            continue
        arity = symcl.graph.scalar.table.FUNCTIONS[name].arity
        inputs = [placeholder(dtype, [50]) for _ in range(arity)]
        output = elementwise(name, *inputs)
        transfer = bounds.transfer_function(output.owner, [(50,)] * arity)
        for _ in range(30):
            spans = [sorted(generator.integers(len(corners), size=2)) for _ in inputs]
            values = [generator.choice(np.array(corners[a : b + 1], dtype), 50) for a, b in spans]
            low, high = transfer(*map(bounds.measured, values))
            found = bounds.measured(evaluate([output], dict(zip(inputs, values)))[0])
            assert low <= found[0] and found[1] <= high, (name, list(map(bounds.measured, values)))
