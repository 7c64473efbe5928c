"""Updates in place on `ocl`, which take the buffer of the tensor's old value when nothing else shows that."""

import copy

import pytest
import torch

import symcl.torch  # noqa: F401
from symcl.torch._lazy.memory import buffer_of


def address(x):
    torch.ocl.synchronize()
    return buffer_of(x).array._data.int_ptr


def start():
    return torch.arange(64_000.0).reshape(4, 1000, 16)


ROWS = torch.tensor([3, 999, 3, 20])
UPDATES = {
    "slice": lambda x: x[:, 5:7].add_(1),
    "index_add": lambda x: x.index_add_(1, ROWS.to(x.device), torch.ones(4, 4, 16, device=x.device)),
    "index_copy": lambda x: x.index_copy_(1, ROWS[:2].to(x.device), x[:, 8:10] + 1),
    "index_put": lambda x: x[1].index_put_((ROWS.to(x.device),), torch.ones(4, 16, device=x.device), accumulate=True),
    "pointwise": lambda x: x.mul_(0.5).add_(3),
}


@pytest.mark.parametrize("name", UPDATES)
def test_an_update_keeps_the_buffer_and_spares_copies(name):
    expected, x, update = start(), start().to("ocl"), UPDATES[name]
    addresses = []
    for _ in range(4):
        update(expected), update(x)
        addresses.append(address(x))
    assert len(set(addresses[1:])) == 1
    copies = x.clone(), x.flatten().clone(), torch.empty_like(x).copy_(x), copy.deepcopy(x)
    torch.ocl.synchronize()
    before = expected.clone()
    for _ in range(2):
        late = x.clone()  # on the same trace as the update
        update(x)
        assert torch.equal(late.cpu(), expected)
        update(expected)
    assert torch.equal(x.cpu(), expected)
    assert all(torch.equal(each.cpu().view_as(before), before) for each in copies)


def test_two_tensors_with_one_new_value_part_again():
    a, b = start().to("ocl"), start().to("ocl")
    for step in range(1, 5):
        a[0, 0] += 1
        b.copy_(a)
        torch.ocl.synchronize()
        b[0, 1] += 1
        assert (a[0, :2, 0].tolist(), b[0, :2, 0].tolist()) == ([step, 16], [step, 17])


def test_an_optimiser_reuses_the_buffers_of_its_state():
    torch.manual_seed(0)
    model, x = torch.nn.Linear(256, 128), torch.randn(8, 256)
    ours = copy.deepcopy(model).to("ocl")
    optimisers = [torch.optim.AdamW(each.parameters()) for each in (model, ours)]
    seen = []
    for _ in range(6):
        for each, optimiser in zip((model, ours), optimisers):
            each(x.to(each.weight.device)).square().mean().backward()
            optimiser.step()
            optimiser.zero_grad()
        state = optimisers[1].state[ours.weight]
        seen.append([address(tensor) for tensor in (ours.weight, state["exp_avg"], state["exp_avg_sq"])])
    assert seen[-1] == seen[-2] == seen[-3]
    torch.testing.assert_close(ours.weight.cpu(), model.weight)
