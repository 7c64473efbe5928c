"""The networks in plain symcl. Parameters have the names and layouts of their PyTorch twins'."""

from collections.abc import Sequence
from typing import Any

import symcl
import symcl.tensor as T
from symcl import Variable
from symcl.tensor.nnet import bn
from symcl.tensor.signal.pool import pool_2d

# The expansion, channels, number of blocks and stride of each stage
MOBILENET_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


class Layers:
    """Shared variables by name, the layers that use them, and the updates that those ask for."""

    def __init__(self, variables: dict[str, Any], training: bool) -> None:
        self.variables, self.training = variables, training
        self.updates: dict[Any, Variable] = {}

    def __getitem__(self, name: str) -> Any:
        return self.variables[name]

    def linear(self, name: str, x: Variable) -> Variable:
        """An affine map of the last axis."""
        return T.dot(x, self[f"{name}.weight"].T) + self[f"{name}.bias"]

    def layer_norm(self, name: str, x: Variable) -> Variable:
        """Normalisation of the last axis."""
        return T.nnet.layer_norm(x, self[f"{name}.weight"], self[f"{name}.bias"])

    def conv_norm(self, name: str, x: Variable, stride: int = 1, groups: int = 1) -> Variable:
        """A convolution that is padded by half its filter, then batch normalisation."""
        filters = self[f"{name}.0.weight"]
        x = T.nnet.conv2d(x, filters, border_mode="half", subsample=stride, filter_flip=False, num_groups=groups)
        gamma, beta, mean, var = (
            self[f"{name}.1.{part}"] for part in ("weight", "bias", "running_mean", "running_var")
        )
        if not self.training:
            return bn.batch_normalization_test(x, gamma, beta, mean, var, "spatial", 1e-5)
        x, _, _, self.updates[mean], self.updates[var] = bn.batch_normalization_train(
            x, gamma, beta, "spatial", 1e-5, 0.1, mean, var
        )
        return x


def _relu(x: Variable) -> Variable:
    return T.nnet.relu(x, grad_at_zero=0)


def _relu6(x: Variable) -> Variable:
    return T.minimum(6, _relu(x))


def resnet(net: Layers, x: Variable, depths: Sequence[int], bottleneck: bool) -> Variable:
    """A residual network with the given number of blocks in each stage."""
    x = pool_2d(_relu(net.conv_norm("stem", x, 2)), (3, 3), True, (2, 2), (1, 1), ties="first")
    strides = [2 if stage and not block else 1 for stage, depth in enumerate(depths) for block in range(depth)]
    for block, stride in enumerate(strides):
        name = f"blocks.{block}"
        y = _relu(net.conv_norm(f"{name}.reduce", x)) if bottleneck else x
        y = net.conv_norm(f"{name}.last", _relu(net.conv_norm(f"{name}.first", y, stride)))
        if f"{name}.shortcut.0.weight" in net.variables:
            x = net.conv_norm(f"{name}.shortcut", x, stride)
        x = _relu(x + y)
    return net.linear("head", x.mean(axis=(2, 3)))


def mobilenet(net: Layers, x: Variable, stages: Sequence[tuple[int, int, int, int]]) -> Variable:
    """MobileNetV2, without dropout."""
    x, channels = _relu6(net.conv_norm("stem", x, 2)), 32
    blocks = [(times, width, 1 if i else stride) for times, width, count, stride in stages for i in range(count)]
    for block, (expansion, width, stride) in enumerate(blocks):
        y = _relu6(net.conv_norm(f"blocks.{block}.expand", x)) if expansion > 1 else x
        y = _relu6(net.conv_norm(f"blocks.{block}.depthwise", y, stride, groups=channels * expansion))
        y = net.conv_norm(f"blocks.{block}.project", y)
        x, channels = x + y if stride == 1 and width == channels else y, width
    return net.linear("head", _relu6(net.conv_norm("last", x)).mean(axis=(2, 3)))


def transformer_block(net: Layers, x: Variable, heads: int) -> Variable:
    """One block of GPT-2 over (batch, tokens, features)."""
    batch, tokens, width = x.shape
    packed = net.linear("qkv", net.layer_norm("norm1", x)).reshape((batch, tokens, 3, heads, width // heads))
    query, key, value = (packed[:, :, part].dimshuffle(0, 2, 1, 3) for part in range(3))
    mixed = T.nnet.attention(query, key, value, causal=True).dimshuffle(0, 2, 1, 3).reshape((batch, tokens, width))
    x = x + net.linear("merge", mixed)
    return x + net.linear("down", T.nnet.gelu(net.linear("up", net.layer_norm("norm2", x)), approximate="tanh"))


def lstm(net: Layers, x: Variable, layers: int) -> Variable:
    """Stacked LSTM layers over (steps, batch, features), written step by step."""

    def step(row: Variable, h: Variable, c: Variable, w: Variable, u: Variable, bias: Variable) -> list[Variable]:
        gates, n = T.dot(row, w.T) + bias + T.dot(h, u.T), u.shape[1]
        i, f, g, o = (gates[:, k * n : (k + 1) * n] for k in range(4))
        c = T.nnet.sigmoid(f) * c + T.nnet.sigmoid(i) * T.tanh(g)
        return [T.nnet.sigmoid(o) * T.tanh(c), c]

    for layer in range(layers):
        w, u, b1, b2 = (net[f"fused.{part}_l{layer}"] for part in ("weight_ih", "weight_hh", "bias_ih", "bias_hh"))
        zeros = T.zeros((x.shape[1], u.shape[1]), x.dtype)
        (x, _), _ = symcl.scan(step, sequences=x, outputs_info=[zeros, zeros], non_sequences=[w, u, b1 + b2])
    return x


def mlp(net: Layers, x: Variable) -> Variable:
    """Two hidden layers."""
    return net.linear("4", _relu(net.linear("2", _relu(net.linear("0", x)))))


def lenet(net: Layers, x: Variable) -> Variable:
    """Two convolutions with pooling, then two dense layers."""
    for name in ("0", "3"):
        x = T.nnet.conv2d(x, net[f"{name}.weight"], filter_flip=False) + net[f"{name}.bias"].dimshuffle(0, "x", "x")
        x = pool_2d(_relu(x), (2, 2), ignore_border=True, ties="first")
    return net.linear("9", _relu(net.linear("7", x.flatten(2))))
