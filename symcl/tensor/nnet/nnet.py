"""Theano's inner module of this name, through which some programs reach the activations and losses."""

from symcl.tensor.nnet.activations import elu, logsoftmax, relu, selu, sigmoid, softmax, softplus, softsign
from symcl.tensor.nnet.losses import binary_crossentropy, categorical_crossentropy, sigmoid_binary_crossentropy

__all__ = [
    "binary_crossentropy",
    "categorical_crossentropy",
    "elu",
    "logsoftmax",
    "relu",
    "selu",
    "sigmoid",
    "sigmoid_binary_crossentropy",
    "softmax",
    "softplus",
    "softsign",
]
