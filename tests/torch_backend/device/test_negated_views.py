"""Views that PyTorch negates lazily, such as `z.conj().imag`, against the same code on the CPU."""

import io

import pytest
import torch
from torch.testing import assert_close

negated = torch._neg_view


# The sign is settled before any kernel is made.
pytestmark = pytest.mark.usefixtures("on_numpy")


def start(device):
    return torch.arange(1.0, 7).reshape(2, 3).to(device)


def after(change):
    """The tensor once `change` has written to it."""
    return lambda x, *rest: (change(x, *rest), x)[1]


def gradient(function, x, weights):
    function(x.requires_grad_()).backward(weights)
    return x.grad


def loaded(x):
    file = io.BytesIO()
    torch.save(negated(x.cpu()), file)
    file.seek(0)
    return torch.load(file, map_location=x.device)


EAGER = {
    "read": negated,
    "operand": lambda x: negated(x) @ x.T,
    "clone": lambda x: negated(x).T.contiguous(),
    "cast": lambda x: negated(x).long(),
    "item": lambda x: torch.tensor(negated(x)[1, 1].item()),
    "loaded": lambda x: loaded(x) + 1,
    "target": after(lambda x: negated(x).copy_(x * 2)),
    "target of unsigned values": after(lambda x: negated(x).copy_(torch.ones(3, dtype=torch.uint8))),
    "source and target": after(lambda x: negated(x).copy_(negated(x + 1))),
    "in place": after(lambda x: negated(x)[0].add_(3)),
    "target on the host": lambda x: negated(torch.empty(2, 3)).copy_(x),
    "source on the host": lambda x: x.copy_(torch.tensor([1j, 2j, 3j]).conj().imag),
}
COMPILED = {
    "input": lambda x, build: build(lambda a: a + 1)(negated(x)),
    "written input": after(lambda x, build: build(lambda a: a.add_(1))(negated(x))),
    "view of an input": lambda x, build: build(lambda a: a[0])(negated(x)),
    "result": lambda x, build: build(lambda a: negated(a * 2))(x),
    "saved": lambda x, build: gradient(build(lambda a: negated(a * 2) * a), x, x + 1),
    "negated gradient": lambda x, build: gradient(build(lambda a: a * a), x, negated(x + 1)),
    "plain gradient of a result": lambda x, build: gradient(build(lambda a: negated(a * a)), x, x + 1),
}


@pytest.mark.parametrize("case", EAGER)
def test_eager(case):
    assert_close(EAGER[case](start("ocl")).cpu(), EAGER[case](start("cpu")))


@pytest.mark.parametrize("device", ["ocl", "cpu"])
@pytest.mark.parametrize("case", COMPILED)
def test_compiled(case, device):
    expected = COMPILED[case](start("cpu"), lambda function: function)
    for _ in range(2):  # the second call reuses the recording
        result = COMPILED[case](start(device), lambda function: torch.compile(function, backend="symcl"))
        assert_close(result.cpu(), expected)
