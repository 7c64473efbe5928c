"""Random programs and training loops, eager on `ocl` and compiled, against PyTorch on the CPU.

SYMCL_TEST_PROGRAMS=20 runs twenty times as many under --full, and SYMCL_TEST_SEED gives the first seed.
"""

import os
import traceback
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch_backend.random_programs import random_program, shrunk
from torch_backend.random_training import train

SCALE, FIRST = float(os.environ.get("SYMCL_TEST_PROGRAMS", 1)), int(os.environ.get("SYMCL_TEST_SEED", 1000))


def cases(**counts):
    """For each route, how many seeds run on NumPy and on the device by default, and then how many under --full."""
    for route, (*quick, on_numpy, on_device) in counts.items():
        for place, few, many in zip(("numpy", "device"), quick, (on_numpy, on_device)):
            if few:
                yield pytest.param(route, place, range(few), id=f"{route}-{place}")
            if seeds := range(FIRST, FIRST + round(many * SCALE)):
                yield pytest.param(route, place, seeds, id=f"{route}-{place}-long", marks=pytest.mark.full)


@pytest.fixture(autouse=True)
def _place(place, request):
    """Most of what these programs try does not depend on the kernels, which are slow to compile."""
    if place == "numpy":
        request.getfixturevalue("on_numpy")


def compiled(function, backend="symcl"):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True)


def difference(program, function, device, calls):
    """What is wrong, or None. The later calls take the paths of a loop that is under way."""
    expected = program.run(program.function(), "cpu")
    try:
        for _ in range(calls):
            found = program.run(function, device)
            for name in ("log", "strides", "storages"):
                assert found[name] == expected[name], name
            assert_close(found["values"], expected["values"], rtol=0, atol=0)
            if isinstance(found["gradients"], list) and isinstance(expected["gradients"], list):
                for ours, theirs in zip(found["gradients"], expected["gradients"]):  # float16 may round their sums
                    assert_close(
                        ours,
                        theirs,
                        rtol=0,
                        atol=4e-3 * (1 + float(theirs.nan_to_num(0, 0, 0).abs().max())),
                        equal_nan=True,
                    )
            else:
                assert type(found["gradients"]) is type(expected["gradients"])
    except Exception:
        return traceback.format_exc(-3)
    return None


def difference_at_any_size(program, function, device, calls):
    """The same, and then at other sizes, offsets and numbers, which make them arguments, and at the first again."""
    others = filter(None, map(program.shifted, [1, 3, 2, 4]))
    for variant, count in [(program, calls), *((other, 1) for other in others), (program, 1)]:
        if found := difference(variant, function, device, count):
            return f"with the shift {variant.shift}: {found}"
    return None


def fault(route, program):
    if route == "eager":
        return difference_at_any_size(program, program.function(), "ocl", 3)
    device = "cpu" if route == "compiled_for_cpu" else "ocl"
    found = difference_at_any_size(program, compiled(program.function()), device, 2)
    # Capturing a graph has limits of its own, which show with PyTorch's plainest back end too.
    if found and difference_at_any_size(program, compiled(program.function(), "aot_eager"), "cpu", 2):
        return None
    return found


@pytest.mark.parametrize(
    ("route", "place", "seeds"),
    list(cases(eager=(30, 1, 250, 6), compiled=(3, 0, 25, 2), compiled_for_cpu=(2, 0, 15, 1))),
)
def test_programs(route, place, seeds):
    reports = []
    for seed in seeds:
        program = random_program(seed, route == "eager")
        if fault(route, program):
            program = shrunk(program, partial(fault, route))
            reports.append(f"{program}{fault(route, program)}")
    assert not reports, "\n".join(reports)


def training_fault(route, seed):
    dtype, is_compiled = torch.float16 if seed % 4 == 3 else torch.float32, route == "compiled"
    errors, exact = train(seed, "cpu", torch.float64, is_compiled)
    rounded = train(seed, "cpu", dtype, is_compiled)[1]
    try:
        found_errors, found = train(seed, "ocl", dtype, is_compiled, compiled if is_compiled else lambda model: model)
        assert found_errors == errors and found.keys() == exact.keys()
        for name, x in exact.items():
            limit = 10 * (rounded[name] - x).abs().max() + 20 * torch.finfo(dtype).eps * (1 + x.abs().max())
            assert (found[name] - x).abs().max() <= limit, name
    except Exception:
        return f"seed {seed}\n{traceback.format_exc(-3)}"
    return None


@pytest.mark.parametrize(("route", "place", "seeds"), list(cases(eager=(2, 0, 15, 1), compiled=(1, 0, 5, 0.25))))
def test_training_loops(route, place, seeds):
    reports = list(filter(None, map(partial(training_fault, route), seeds)))
    assert not reports, "\n".join(reports)
