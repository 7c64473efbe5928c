"""The table of `theano` modules, each with the symcl objects that its names stand for."""

from collections import OrderedDict
from types import ModuleType

import numpy as np

import symcl
from symcl import gradient, printing, tensor
from symcl.compat import adapters, flags
from symcl.compile.maker import FunctionGraph
from symcl.errors import MissingInputError, UnusedInputError
from symcl.graph.interpreter.test_values import get_test_value
from symcl.tensor import nnet, shared_randomstreams, signal
from symcl.tensor.sharedvar import TensorSharedVariable


def _public(module: ModuleType) -> dict[str, object]:
    """What a module exports, less its submodules, which have rows of their own."""
    exported = {name: getattr(module, name) for name in module.__all__}
    return {name: value for name, value in exported.items() if not isinstance(value, ModuleType)}


def _some(module: ModuleType, names: str) -> dict[str, object]:
    return {name: getattr(module, name) for name in names.split()}


_CONFIG = {"config": flags.config, "change_flags": flags.change_flags}
_GRAPH = _some(symcl, "Apply Constant Variable")
_ERRORS = {"MissingInputError": MissingInputError, "UnusedInputError": UnusedInputError}
_LOOPS = _some(symcl, "foldl foldr map reduce scan scan_checkpoints")
_MODES = _some(adapters, "FAST_COMPILE FAST_RUN Mode get_default_mode get_mode")
_SHARED = _some(symcl, "SharedVariable shared")
_IO = _some(symcl, "In Out") | {"Param": adapters.Param}
_FUNCTION = _some(symcl, "Function function") | {"function_dump": adapters.function_dump}
_TYPES = {"Type": tensor.TensorType, "FunctionGraph": FunctionGraph}
_TENSOR = _public(tensor) | {"config": flags.config, "_shared": symcl.shared, "pprint": printing.pprint}

MODULES: dict[str, dict[str, object]] = {
    "theano": {
        **_CONFIG,
        **_GRAPH,
        **_IO,
        **_LOOPS,
        **_TYPES,
        **_some(symcl, "Lop Op OrderedUpdates Rop as_op clone function grad pp shared"),
        **_some(tensor, "dot get_scalar_constant_value"),
        **_some(adapters, "Mode function_dump"),
        "__version__": "1.0.5",
        "_asarray": np.asarray,
        "pprint": printing.pprint,
        "subgraph_grad": gradient.subgraph_grad,
    },
    "theano.compat": {"OrderedDict": OrderedDict},
    "theano.compile": {**_FUNCTION, **_IO, **_MODES, **_SHARED, **_ERRORS, **_some(adapters, "DebugMode MonitorMode")},
    "theano.compile.debugmode": _some(adapters, "DebugMode"),
    "theano.compile.function_module": _some(symcl, "Function") | _ERRORS,
    "theano.compile.io": _IO,
    "theano.compile.mode": _MODES,
    "theano.compile.monitormode": _some(adapters, "MonitorMode"),
    "theano.compile.nanguardmode": _some(adapters, "NanGuardMode"),
    "theano.compile.ops": _some(symcl, "as_op"),
    "theano.compile.sharedvalue": _SHARED,
    "theano.configparser": _CONFIG,
    "theano.gof": {**_GRAPH, **_ERRORS, **_TYPES, "Op": symcl.Op},
    "theano.gof.fg": _ERRORS | {"FunctionGraph": FunctionGraph},
    "theano.gof.graph": _GRAPH | _some(adapters, "ancestors inputs io_toposort") | _some(symcl, "is_same_graph"),
    "theano.gof.null_type": _some(gradient, "NullType"),
    "theano.gof.op": {"Op": symcl.Op, "get_test_value": get_test_value},
    "theano.gof.type": {"Type": tensor.TensorType},
    "theano.gpuarray": {"pygpu_activated": False, "use": adapters.use},
    "theano.gpuarray.dnn": {"dnn_present": adapters.no_cudnn, "dnn_available": adapters.no_cudnn},
    "theano.gradient": _public(gradient),
    "theano.ifelse": _public(symcl.ifelse),
    "theano.printing": _public(printing),
    "theano.sandbox": {},
    "theano.sandbox.rng_mrg": _some(shared_randomstreams, "MRG_RandomStreams"),
    "theano.sandbox.softsign": _some(nnet, "softsign"),
    "theano.scalar": {"upcast": adapters.upcast},
    "theano.scan_module": _LOOPS | _some(symcl, "clone until"),
    "theano.scan_module.scan_utils": _some(symcl, "clone equal_computations until"),
    "theano.tensor": _TENSOR,
    "theano.tensor.basic": _TENSOR,
    "theano.tensor.extra_ops": _public(tensor.extra_ops),
    "theano.tensor.nnet": _public(nnet),
    "theano.tensor.nnet.abstract_conv": _public(nnet.abstract_conv),
    "theano.tensor.nnet.bn": _public(nnet.bn),
    "theano.tensor.nnet.conv": _public(nnet.conv),
    "theano.tensor.nnet.nnet": _public(nnet.nnet),
    "theano.tensor.nnet.sigm": _some(nnet, "hard_sigmoid sigmoid softplus ultra_fast_sigmoid"),
    "theano.tensor.shared_randomstreams": _some(shared_randomstreams, "RandomStreams"),
    "theano.tensor.sharedvar": _public(tensor.sharedvar) | _SHARED | {"ScalarSharedVariable": TensorSharedVariable},
    "theano.tensor.signal": {},
    "theano.tensor.signal.conv": _public(signal.conv),
    "theano.tensor.signal.downsample": _public(signal.downsample),
    "theano.tensor.signal.pool": _public(signal.pool),
    "theano.tensor.subtensor": _some(tensor, "inc_subtensor set_subtensor take"),
    "theano.tensor.type": _some(tensor, "TensorType"),
    "theano.tensor.xlogx": _public(tensor.xlogx),
    "theano.updates": _some(symcl, "OrderedUpdates"),
}
