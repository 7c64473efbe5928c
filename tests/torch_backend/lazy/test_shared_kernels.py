"""The steps of a training loop share their kernels."""

import copy

import torch

import symcl.torch  # noqa: F401
from symcl.linker.launch import loading


def test_the_second_step_of_adam_needs_few_new_kernels(monkeypatch):
    steps, programs_for = [], loading.programs_for

    def recording(device, kernels):
        steps[-1].update(kernel.digest for kernel in kernels)
        return programs_for(device, kernels)

    monkeypatch.setattr(loading, "programs_for", recording)
    torch.manual_seed(0)
    reference = torch.nn.Sequential(torch.nn.Linear(13, 29), torch.nn.Tanh(), torch.nn.LayerNorm(29))
    reference.append(torch.nn.Linear(29, 7))
    model, x, y = copy.deepcopy(reference).to("ocl"), torch.randn(11, 13), torch.arange(11) % 7
    runs = [(m, torch.optim.Adam(m.parameters()), x.to(d), y.to(d)) for m, d in ((reference, "cpu"), (model, "ocl"))]
    for _ in range(3):
        steps.append(set())
        for network, optimizer, inputs, labels in runs:
            torch.nn.functional.cross_entropy(network(inputs), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.ocl.synchronize()
    first, second, third = steps
    assert 2 * len(second - first) <= len(first) and not third
    for ours, right in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.cpu(), right, rtol=1e-4, atol=1e-5)
