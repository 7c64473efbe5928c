"""The parts of neural networks: activations, losses, convolutions, normalisation and attention."""

from symcl.tensor.nnet import abstract_conv, bn, conv, nnet
from symcl.tensor.nnet._attention import attention
from symcl.tensor.nnet._convolution import conv2d, conv2d_transpose
from symcl.tensor.nnet.abstract_conv import (
    causal_conv1d,
    conv1d,
    conv2d_grad_wrt_inputs,
    conv3d,
    separable_conv2d,
    separable_conv3d,
)
from symcl.tensor.nnet.activations import (
    elu,
    gelu,
    hard_sigmoid,
    logsoftmax,
    relu,
    selu,
    sigmoid,
    silu,
    softmax,
    softmax_with_bias,
    softplus,
    softsign,
    ultra_fast_sigmoid,
)
from symcl.tensor.nnet.bn import batch_normalization, layer_norm
from symcl.tensor.nnet.losses import (
    binary_crossentropy,
    categorical_crossentropy,
    confusion_matrix,
    crossentropy_categorical_1hot,
    crossentropy_softmax_1hot,
    crossentropy_softmax_1hot_with_bias,
    h_softmax,
    sigmoid_binary_crossentropy,
)
from symcl.tensor.nnet.upsampling import bilinear_upsampling, nearest_upsampling

__all__ = [
    "abstract_conv",
    "attention",
    "batch_normalization",
    "bilinear_upsampling",
    "binary_crossentropy",
    "bn",
    "categorical_crossentropy",
    "causal_conv1d",
    "confusion_matrix",
    "conv",
    "conv1d",
    "conv2d",
    "conv2d_grad_wrt_inputs",
    "conv2d_transpose",
    "conv3d",
    "crossentropy_categorical_1hot",
    "crossentropy_softmax_1hot",
    "crossentropy_softmax_1hot_with_bias",
    "elu",
    "gelu",
    "h_softmax",
    "hard_sigmoid",
    "layer_norm",
    "logsoftmax",
    "nearest_upsampling",
    "nnet",
    "relu",
    "selu",
    "separable_conv2d",
    "separable_conv3d",
    "sigmoid",
    "sigmoid_binary_crossentropy",
    "silu",
    "softmax",
    "softmax_with_bias",
    "softplus",
    "softsign",
    "ultra_fast_sigmoid",
]
