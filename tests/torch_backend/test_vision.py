"""torchvision's classifiers, forward and backward, against CPU PyTorch in float64."""

import copy

import pytest
import torch

import symcl.torch  # noqa: F401

NAMES = "alexnet vgg16 resnet50 mobilenet_v2 efficientnet_b0 densenet121 convnext_tiny vit_b_16"


def results(model, device, dtype, x, labels):
    model = copy.deepcopy(model).to(device, dtype)
    output = model(x.to(device, dtype))
    torch.nn.functional.cross_entropy(output, labels.to(device)).backward()
    gradients = torch.cat([parameter.grad.cpu().flatten() for parameter in model.parameters()])
    return output.detach().cpu(), gradients


def error(found, exact):
    return float((found - exact).norm() / exact.norm())


@pytest.mark.torchvision
@pytest.mark.parametrize("name", NAMES.split())
def test_a_classifier_matches_the_cpu(name):
    import torchvision

    torch.manual_seed(0)
    model = torchvision.models.get_model(name, num_classes=10).train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout | torchvision.ops.StochasticDepth):
            module.eval()  # the devices draw different numbers
        if hasattr(module, "layer_scale"):
            torch.nn.init.constant_(module.layer_scale, 0.5)  # ConvNeXt's 1e-6 would hide its blocks
    if name == "vit_b_16":
        torch.nn.init.normal_(model.heads.head.weight, std=0.02)  # zeros would hide every other gradient
    x, labels = torch.randn(2, 3, 224, 224), torch.tensor([3, 7])
    found = results(model, "ocl", torch.float32, x, labels)
    rounded, exact = (results(model, "cpu", dtype, x, labels) for dtype in (torch.float32, torch.float64))
    # One ReLU or maximum that rounds the other way moves the gradients far more than the outputs.
    has_kinks = any(isinstance(module, torch.nn.ReLU | torch.nn.ReLU6) for module in model.modules())
    floors = 1e-5, 3e-3 if has_kinks else 1e-4
    for part, floor, ours, theirs, truth in zip(("outputs", "gradients"), floors, found, rounded, exact):
        print(f"{name} {part}: error {error(ours, truth):.1e}, PyTorch's {error(theirs, truth):.1e}")
        assert error(ours, truth) < max(floor, 10 * error(theirs, truth)), part
