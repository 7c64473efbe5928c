"""The same networks in plain `torch.nn`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional


def vary_norms(model: nn.Module) -> None:
    """Move the norms' parameters and statistics off 0 and 1, where a check could not tell if they were ignored."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d | nn.LayerNorm):
            for value in module.state_dict().values():
                if value.is_floating_point():
                    value += torch.empty_like(value).uniform_(-0.1, 0.1)


def _conv_norm(channels: int, features: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    convolution = nn.Conv2d(channels, features, size, stride, size // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(convolution, nn.BatchNorm2d(features))


class _Residual(nn.Module):
    def __init__(self, channels: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.features = 4 * width if bottleneck else width
        self.reduce = _conv_norm(channels, width, 1) if bottleneck else None
        self.first = _conv_norm(width if bottleneck else channels, width, 3, stride)
        self.last = _conv_norm(width, self.features, 1 if bottleneck else 3)
        same_shape = stride == 1 and channels == self.features
        self.shortcut = nn.Identity() if same_shape else _conv_norm(channels, self.features, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = x if self.reduce is None else self.reduce(x).relu_()
        return self.last(self.first(y).relu_()).add_(self.shortcut(x)).relu_()


class ResNet(nn.Module):
    """ResNet-18 and, with bottlenecks, ResNet-50."""

    def __init__(self, depths: Sequence[int], bottleneck: bool, width: int, classes: int) -> None:
        super().__init__()
        self.stem, self.blocks, channels = _conv_norm(3, width, 7, 2), nn.Sequential(), width
        for stage, depth in enumerate(depths):
            for block in range(depth):
                self.blocks.append(_Residual(channels, width << stage, 2 if stage and not block else 1, bottleneck))
                channels = self.blocks[-1].features
        self.head = nn.Linear(channels, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(functional.max_pool2d(self.stem(x).relu_(), 3, 2, 1)).mean((2, 3)))


def _relu6(x: Tensor) -> Tensor:
    return functional.relu6(x, inplace=True)


class _InvertedResidual(nn.Module):
    def __init__(self, channels: int, features: int, expansion: int, stride: int) -> None:
        super().__init__()
        inner = channels * expansion
        self.expand = _conv_norm(channels, inner, 1) if expansion > 1 else None
        self.depthwise = _conv_norm(inner, inner, 3, stride, groups=inner)
        self.project = _conv_norm(inner, features, 1)
        self.residual = stride == 1 and channels == features

    def forward(self, x: Tensor) -> Tensor:
        y = self.project(_relu6(self.depthwise(x if self.expand is None else _relu6(self.expand(x)))))
        return x + y if self.residual else y


class MobileNet(nn.Module):
    """MobileNetV2, without dropout."""

    def __init__(self, stages: Sequence[tuple[int, int, int, int]], width: int, classes: int) -> None:
        super().__init__()
        self.stem, self.blocks, channels = _conv_norm(3, 32, 3, 2), nn.Sequential(), 32
        for expansion, features, count, stride in stages:
            for block in range(count):
                self.blocks.append(_InvertedResidual(channels, features, expansion, 1 if block else stride))
                channels = features
        self.last, self.head = _conv_norm(channels, width, 1), nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(_relu6(self.last(self.blocks(_relu6(self.stem(x))))).mean((2, 3)))


class TransformerBlock(nn.Module):
    """One block of GPT-2, with PyTorch's fused attention."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm1, self.norm2 = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norm1(x)).chunk(3, -1)
        query, key, value = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x)), approximate="tanh"))


class LSTM(nn.Module):
    """Stacked LSTM layers, fused or as a Python loop."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.fused = nn.LSTM(width, width, layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.fused(x)[0]

    def unrolled(self, x: Tensor) -> Tensor:
        """The same equations, one operation at a time."""
        rows = x.unbind()
        for w, u, b1, b2 in self.fused.all_weights:
            h = c = torch.zeros_like(rows[0])
            bias, outputs = b1 + b2, []
            for row in rows:
                i, f, g, o = (functional.linear(row, w, bias) + h @ u.T).chunk(4, 1)
                c = f.sigmoid() * c + i.sigmoid() * g.tanh()
                h = o.sigmoid() * c.tanh()
                outputs.append(h)
            rows = outputs
        return torch.stack(rows)


def mlp(features: int, width: int, classes: int) -> nn.Module:
    """Two hidden layers."""
    return nn.Sequential(
        nn.Linear(features, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, classes)
    )


def lenet() -> nn.Module:
    """LeNet as Caffe has it, for 28 x 28 images."""
    features = nn.Conv2d(1, 20, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10))
