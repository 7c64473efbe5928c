"""Each network with its PyTorch twin, its initial parameters and a batch of data."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.models import architectures

MODELS = ("resnet18", "resnet50", "mobilenetv2", "gpt2-block", "lstm", "mlp", "lenet")


@dataclass
class Problem:
    """Integer targets are classes, for a cross-entropy; float ones are for a mean squared error."""

    forward: Callable[..., Any]  # takes a `Layers` and the input
    twin: Any
    inputs: np.ndarray
    targets: np.ndarray

    def in_torch(self, device: str, dtype: str) -> tuple[Any, Any, Any]:
        """A fresh copy of the twin, the inputs and the targets."""
        import torch

        floats = getattr(torch, dtype)
        targets = torch.from_numpy(self.targets).to(device, floats if self.targets.dtype.kind == "f" else torch.int64)
        return copy.deepcopy(self.twin).to(device, floats), torch.from_numpy(self.inputs).to(device, floats), targets

    def torch_loss(self, outputs: Any, targets: Any) -> Any:
        """The twin's loss."""
        from torch.nn import functional

        return (functional.mse_loss if targets.is_floating_point() else functional.cross_entropy)(outputs, targets)


def make_problem(name: str, small: bool = False, batch: int | None = None) -> Problem:
    """The problem for one of `MODELS`. A small one has every kind of layer, but few and narrow ones."""
    import torch

    from benchmarks.models import twins

    torch.manual_seed(0)
    images, classes = ((4, 3, 40, 40), 10) if small else ((batch or 64, 3, 224, 224), 1000)
    if name in ("resnet18", "resnet50"):
        depths, bottleneck = (2, 1) if small else (3, 4, 6, 3) if name == "resnet50" else (2,) * 4, name == "resnet50"
        forward = partial(architectures.resnet, depths=depths, bottleneck=bottleneck)
        twin, shape = twins.ResNet(depths, bottleneck, 8 if small else 64, classes), images
    elif name == "mobilenetv2":
        stages = architectures.MOBILENET_STAGES[: 2 if small else None]
        forward = partial(architectures.mobilenet, stages=stages)
        twin, shape = twins.MobileNet(stages, 32 if small else 1280, classes), images
    elif name == "gpt2-block":
        shape, heads, classes = ((2, 8, 24), 3, 0) if small else ((batch or 8, 512, 768), 12, 0)
        forward, twin = partial(architectures.transformer_block, heads=heads), twins.TransformerBlock(shape[2], heads)
    elif name == "lstm":
        shape, classes = (5, 3, 8) if small else (100, batch or 64, 512), 0
        forward, twin = partial(architectures.lstm, layers=2), twins.LSTM(shape[2], layers=2)
    elif name == "mlp":
        shape, width, classes = ((8, 20), 16, 10) if small else ((batch or 128, 784), 512, 10)
        forward, twin = architectures.mlp, twins.mlp(shape[1], width, classes)
    elif name == "lenet":
        shape, classes = (2 if small else batch or 64, 1, 28, 28), 10
        forward, twin = architectures.lenet, twins.lenet()
    else:
        raise ValueError(f"No model is called {name!r}. Choose from {', '.join(MODELS)}.")
    twins.vary_norms(twin)
    generator = np.random.default_rng(0)
    inputs = generator.standard_normal(shape, "float32")
    if classes:
        return Problem(forward, twin, inputs, generator.integers(classes, size=shape[0], dtype="int32"))
    return Problem(forward, twin, inputs, generator.standard_normal(shape, "float32"))
