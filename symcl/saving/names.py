"""The names under which pickles store symcl's operations.

These names, and those of the operations' fields and of the scalar functions, are part of the stored format. A class
may move or be renamed freely. A new field needs a default; any other change needs a new FORMAT, and a conversion of
the old one in `unpickling`.
"""

from symcl.graph.core import Op
from symcl.graph.ops import (
    assertions,
    contractions,
    control,
    elementwise,
    indexing,
    modifiers,
    prefix_scans,
    reductions,
    slicing,
    softmax,
    sorting,
    views,
    windows,
)
from symcl.tensor.shared_randomstreams import MRG_RandomStreams, RandomStreams
from symcl.tensor.shared_randomstreams._random_state import RandomState
from symcl.tensor.sharedvar import TensorSharedVariable

FORMAT = 1

OPERATIONS: dict[str, type[Op]] = {
    "arg_reduce": reductions.ArgReduce,
    "arg_sort": sorting.ArgSort,
    "assert": assertions.Assert,
    "broadcast": views.Broadcast,
    "check": views.ShapeCheck,
    "concatenate": views.Concatenate,
    "conditional": control.Conditional,
    "contraction": contractions.Contraction,
    "convolution": contractions.Convolution,
    "cumulative": prefix_scans.Cumulative,
    "dimshuffle": views.DimShuffle,
    "elementwise": elementwise.Elemwise,
    "extent": views.Extent,
    "first_maximum": reductions.FirstMaximum,
    "gather": indexing.Gather,
    "gradient_rule": modifiers.GradientModifier,
    "if_else": control.IfElse,
    "iota": views.Iota,
    "loop": control.Loop,
    "make_vector": views.MakeVector,
    "moments": reductions.Moments,
    "overlap_add": windows.OverlapAdd,
    "peak_or_nothing": reductions.MaxWithIdentity,
    "rebroadcast": views.Rebroadcast,
    "recurrence": prefix_scans.Recurrence,
    "reduce": reductions.Reduce,
    "reshape": views.Reshape,
    "scatter": indexing.Scatter,
    "search_sorted": sorting.SearchSorted,
    "set_slice": slicing.SetSlice,
    "slice": slicing.Slice,
    "softmax": softmax.Softmax,
    "sum_to_shape": slicing.SumToShape,
    "windows": windows.Windows,
}

SHARED: dict[str, type[TensorSharedVariable]] = {"tensor": TensorSharedVariable, "random_state": RandomState}
STREAMS: dict[str, type[RandomStreams | MRG_RandomStreams]] = {"plain": RandomStreams, "mrg": MRG_RandomStreams}
