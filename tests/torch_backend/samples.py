"""Runs PyTorch's own operator samples on the CPU and on `ocl`."""

import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree

import symcl.torch  # noqa: F401

INFOS = {info.full_name: info for info in op_db}


def samples_of(name):
    """In float32, or for an operator on bits in int32."""
    torch.manual_seed(0)
    info = INFOS[name]
    differentiable = info.supports_autograd and torch.float32 in info.supported_backward_dtypes("cpu")
    dtype = torch.float32 if torch.float32 in info.supported_dtypes("cpu") else torch.int32
    return list(info.sample_inputs_func(info, "cpu", dtype, differentiable))


def _moved(x, device):
    if not isinstance(x, torch.Tensor):
        return device if isinstance(x, str | torch.device) and str(x) == "cpu" else x
    return x.detach().to(device, copy=True).requires_grad_(x.requires_grad)


def results_of(name, sample, device):
    """The outputs, then the gradients of a weighted sum of them. On `ocl`, nothing has to run yet."""
    arguments = _pytree.tree_map(lambda x: _moved(x, device), (sample.input, sample.args, sample.kwargs))
    with warnings.catch_warnings(action="ignore"):
        outputs = _pytree.tree_leaves(INFOS[name](arguments[0], *arguments[1], **arguments[2]))
    inputs, ends = (
        [x for x in group if isinstance(x, torch.Tensor) and x.requires_grad]
        for group in (_pytree.tree_leaves(arguments), outputs)
    )
    if inputs and ends:
        weights = [torch.arange(y.numel()).cos().reshape(y.shape).to(device, y.dtype) for y in ends]
        outputs += torch.autograd.grad(ends, inputs, weights, allow_unused=True)
    return outputs


def compare(found, expected, label, tolerance=1e-5):
    assert len(found) == len(expected), label
    for ours, theirs in zip(found, expected):
        size = 1.0
        if isinstance(theirs, torch.Tensor):
            ours, theirs = ours.detach().cpu(), theirs.detach()
            if theirs.is_floating_point() and theirs.numel():
                size = max(size, float(theirs.nan_to_num(0, 0, 0).abs().max()))
        torch.testing.assert_close(
            ours, theirs, rtol=1e-4, atol=tolerance * size, equal_nan=True, msg=lambda text: f"{label}\n{text}"
        )
