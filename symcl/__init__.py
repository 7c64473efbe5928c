"""symcl: a Theano-style symbolic graph compiler for OpenCL devices."""

from symcl import _hooks  # noqa: F401 (first, because it completes `tensor`)

# isort: split
from symcl import errors, gradient, ifelse, optim, printing, saving, tensor
from symcl.compile import Function, In, Mode, Out, function
from symcl.compile.io import mark_dynamic
from symcl.compile.ops import as_op
from symcl.compile.substitution import clone
from symcl.configuration import change_flags, config
from symcl.gradient import Lop, Rop, grad
from symcl.graph.analysis.comparison import equal_computations, is_same_graph
from symcl.graph.core import Apply, Constant, Op, SharedVariable, Variable
from symcl.graph.shapes.dims import Dim
from symcl.linker.array import DeviceArray
from symcl.linker.devices import get_device
from symcl.printing import debugprint, pp
from symcl.saving import load_parameters, save_parameters
from symcl.tensor.loops import OrderedUpdates, foldl, foldr, map, reduce, scan, scan_checkpoints, until
from symcl.tensor.sharedvar import shared

__version__ = "0.1.0"

__all__ = [
    "Apply",
    "Constant",
    "DeviceArray",
    "Dim",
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
    "as_op",
    "change_flags",
    "clone",
    "config",
    "debugprint",
    "equal_computations",
    "errors",
    "foldl",
    "foldr",
    "function",
    "get_device",
    "grad",
    "gradient",
    "ifelse",
    "is_same_graph",
    "load_parameters",
    "map",
    "mark_dynamic",
    "optim",
    "pp",
    "printing",
    "reduce",
    "save_parameters",
    "saving",
    "scan",
    "scan_checkpoints",
    "shared",
    "tensor",
    "until",
]
