"""symcl: a Theano-style symbolic graph compiler for OpenCL devices."""

from symcl import errors, gradient, ifelse, optim, tensor
from symcl.compile import Function, In, Mode, Out, function
from symcl.compile.substitution import clone
from symcl.configuration import change_flags, config
from symcl.gradient import Lop, Rop, grad
from symcl.graph.core import Apply, Constant, Op, SharedVariable, Variable
from symcl.linker.array import DeviceArray
from symcl.linker.devices import get_device
from symcl.tensor.loops import OrderedUpdates, foldl, foldr, map, reduce, scan, scan_checkpoints, until
from symcl.tensor.sharedvar import shared

__version__ = "0.1.0"

__all__ = [
    "Apply",
    "Constant",
    "DeviceArray",
    "Function",
    "In",
    "Lop",
    "Mode",
    "Op",
    "OrderedUpdates",
    "Out",
    "Rop",
    "SharedVariable",
    "Variable",
    "change_flags",
    "clone",
    "config",
    "errors",
    "foldl",
    "foldr",
    "function",
    "get_device",
    "grad",
    "gradient",
    "ifelse",
    "map",
    "optim",
    "reduce",
    "scan",
    "scan_checkpoints",
    "shared",
    "tensor",
    "until",
]
