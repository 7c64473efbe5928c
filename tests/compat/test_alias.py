"""The `theano` alias: its names, its flags and `symcl run`."""

import functools
import importlib
import inspect
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import processes
import pytest

import symcl
import symcl.compat
from symcl.compat import names, removed_names

# What the Theano tutorials, Lasagne and Keras use.
USED = {
    "": "function shared scan In Out Mode pp function_dump Variable clone grad map foldl foldr config",
    "config": "floatX device mode warn.subtensor_merge_bug compute_test_value print_test_value",
    "tensor": """scalar vector matrix tensor3 tensor4 lscalar ivector imatrix fmatrix dmatrix ftensor4 row col iscalar
        dscalar dvector scalars vectors matrices dscalars dmatrices as_tensor_variable add cast clip eq neq lt exp log
        maximum round sqr sqrt switch tanh dot sum mean prod argmax alloc arange zeros ones_like flatten reshape stack
        set_subtensor join specify_shape grad Lop Rop TensorType TensorVariable Variable abs_ ceil expm1 floor ge inv
        isnan minimum mod square addbroadcast patternbroadcast any argsort batched_dot concatenate constant eye
        inc_subtensor max min ones repeat shape_padaxis shape_padleft shape_padright tensordot tile mul TensorConstant
        all argmin std var batched_tensordot cos sin gt le pow sgn sort squeeze transpose unbroadcast zeros_like""",
    "tensor.nnet": """sigmoid softmax categorical_crossentropy conv2d binary_crossentropy relu softplus conv3d elu
        hard_sigmoid conv.conv2d nnet.softsign bn.batch_normalization bn.batch_normalization_train
        bn.batch_normalization_test""",
    "tensor.nnet.abstract_conv": """AbstractConv2d_gradInputs AbstractConv2d_gradWeights AbstractConv3d_gradInputs
        bilinear_upsampling""",
    "tensor.signal": "pool.pool_2d pool.pool_3d downsample.max_pool_2d",
    "tensor.shared_randomstreams": "RandomStreams",
    "tensor.extra_ops": "repeat to_one_hot cumsum cumprod",
    "tensor.sharedvar": "TensorSharedVariable",
    "tensor.xlogx": "xlogy0",
    "sandbox": "rng_mrg.MRG_RandomStreams softsign.softsign",
    "scalar": "upcast",
    "ifelse": "ifelse",
    "compile": "mode.get_default_mode MonitorMode SharedVariable",
    "gpuarray": "use pygpu_activated dnn.dnn_present",
    "printing": "Print debugprint pprint pydotprint",
    "gof": "Variable graph.inputs graph.is_same_graph",
    "gradient": "grad_clip disconnected_grad",
    "scan_module": "until scan_utils.equal_computations",
}
INSTALL = "import symcl.compat\nsymcl.compat.install()\nimport theano\n"


@pytest.fixture
def theano(monkeypatch):
    monkeypatch.setenv("THEANORC", os.devnull)
    monkeypatch.delenv("THEANO_FLAGS", raising=False)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    symcl.compat.install()
    yield importlib.import_module("theano")
    for name in names.MODULES:
        sys.modules.pop(name, None)


def symcl_run(*arguments, cwd=None):
    command = [sys.executable, "-m", "symcl", "run", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | {"THEANORC": os.devnull})


def test_every_name_in_use_is_reached_by_attributes_alone(theano):
    paths = [f"{module}.{name}".strip(".") for module, used in USED.items() for name in used.split()]
    assert [path for path in paths if functools.reduce(getattr, path.split("."), theano) is None] == []


def test_every_module_imports_and_holds_symcl_s_own_objects(theano):
    for name in names.MODULES:
        exec(f"import {name}\nfrom {name} import *", {})
    assert theano.function is symcl.function
    assert theano.tensor.nnet.conv2d is symcl.tensor.nnet.conv2d
    assert inspect.signature(theano.tensor.nnet.conv2d).parameters["num_groups"].default == 1
    assert callable(theano.tensor.var) and callable(theano.tensor.sort)  # no submodule hides them


@pytest.mark.parametrize(
    "statement",
    ["import theano.sparse", "from theano.sandbox import cuda", "from theano.tensor import nlinalg", "theano.d3viz"],
)
def test_an_unsupported_name_points_to_the_docs(theano, statement):
    with pytest.raises(
        ImportError if "import" in statement else AttributeError, match=r"not supported.*docs/theano.md"
    ):
        exec(statement, {"theano": theano})


def test_graph_walks_have_theano_s_order(theano):
    a, b, c = theano.tensor.vectors("abc")
    product = b * a
    total = product + c
    assert theano.gof.graph.inputs([total]) == [b, a, c]
    assert theano.gof.graph.inputs([total], blockers=[product]) == [c]
    assert theano.gof.graph.inputs(reversed([c, product])) == [c, b, a]
    assert theano.gof.graph.ancestors([total]) == [total, product, b, a, c]
    assert theano.gof.graph.io_toposort([product, c], [total]) == [total.owner]
    assert theano.scalar.upcast("int32", "float32") == "float64"


def test_modes_skip_theano_s_own_optimisations(theano):
    mode = theano.compile.mode.get_default_mode().excluding("local_subtensor_merge", "fusion").including("gpu")
    assert mode.excluded == {"fusion"}


def test_checking_modes_skip_them_too(theano):
    kinds = theano.compile
    seen, x = [], theano.tensor.dscalar()
    monitor = kinds.MonitorMode(post_func=lambda i, node, fn: seen.append(fn.outputs[0][0]))
    guard, debug = kinds.nanguardmode.NanGuardMode(big_is_error=False), kinds.DebugMode(check_c_code=False)
    for mode in (monitor, guard, debug, kinds.get_mode("DebugMode"), kinds.get_mode("NanGuardMode")):
        chosen = mode.excluding("local_elemwise_fusion", "algebra").including("inplace").requiring("fast_run")
        assert type(chosen) is type(mode) and chosen.excluded == {"algebra"}
        assert theano.function([x], x * 5, mode=chosen, device="numpy")(3) == 15
    assert seen[-1] == 15
    assert b"compat" not in pickle.dumps(guard) and isinstance(
        pickle.loads(pickle.dumps(debug)), symcl.compile.DebugMode
    )
    with pytest.raises(AssertionError, match="NaN"):
        pickle.loads(pickle.dumps(theano.function([x], x * 5, mode=guard)))(np.nan)


def test_theano_s_rarer_arguments_are_accepted(theano, tmp_path):
    x, w = theano.tensor.TensorType("float64", (), None, False)(), theano.shared(2.0, target="cpu")
    theano.function_dump(tmp_path / "call.pkl", [theano.Param(x, 3.0, "x", False, False)], x * w, None, {w: w + 1})
    step = theano.function(**pickle.loads((tmp_path / "call.pkl").read_bytes()), device="numpy")
    assert [step(), step(x=1)] == [6, 3]
    assert theano.clone(x + 1, copy_inputs=True).owner.inputs[0] is x
    assert theano.clone(x + 1, copy_inputs=False).owner.inputs[0] is not x
    assert theano.config.compiledir == str(symcl.config.base_compiledir)


def test_an_activation_equals_the_op_of_its_results(theano):
    nnet = theano.tensor.nnet
    for activation, other in ((nnet.sigmoid, nnet.softplus), (nnet.softplus, nnet.sigmoid)):
        op = activation(theano.tensor.vector()).owner.op
        assert op == activation and op != other
        assert pickle.loads(pickle.dumps(activation)) is activation


def test_function_dump_stores_the_arguments(theano, tmp_path):
    x = theano.tensor.fvector()
    theano.function_dump(tmp_path / "call.pkl", [x], x + 1, name="next")
    assert theano.function(**pickle.loads((tmp_path / "call.pkl").read_bytes()))([1]) == [2]


def test_config_forwards_known_flags_and_keeps_the_others(theano):
    with symcl.change_flags(floatX="float64"):
        theano.config.floatX = "float32"
        assert symcl.config.floatX == "float32"
    with theano.change_flags({"warn.round": False}, compute_test_value="pdb", allow_gc=False):
        assert (symcl.config.compute_test_value, theano.config.allow_gc, theano.config.warn.round) == ("raise", 0, 0)
    assert (symcl.config.compute_test_value, theano.config.allow_gc) == ("off", True)
    assert not hasattr(theano.config.warn, "round")


def test_the_alias_is_opt_in_and_leaves_an_imported_theano_alone(tmp_path):
    (tmp_path / "theano.py").write_text("real = True")
    script = f"""
        sys.path.insert(0, {str(tmp_path)!r})
        import symcl.compat, theano
        try:
            symcl.compat.install()
        except RuntimeError as error:
            print(theano.real, error)
    """
    assert processes.run(script).startswith("True Theano has been imported already")


def test_symcl_flags_beat_theano_flags_which_beat_theanorc(tmp_path):
    rc = tmp_path / "rc"
    rc.write_text("[global]\nfloatX=float16\nwarn_float64=warn\non_unused_input=warn\n[nvcc]\nfastmath=True\n")
    script = INSTALL + "c = theano.config; print(c.floatX, c.warn_float64, c.on_unused_input, c.mode, c.nvcc.fastmath)"
    theano_flags = "floatX=float32,on_unused_input=ignore,lib.cnmem=0.8,cxx=,fast,optimizer=fast_compile"
    output = processes.run(script, flags="on_unused_input=raise", THEANORC=rc, THEANO_FLAGS=theano_flags)
    assert output == "float32 warn raise FAST_COMPILE True"


@pytest.mark.parametrize(
    ("flags", "device"), [("device=cuda0", "auto"), ("device=gpu,force_device=True", "gpu"), ("device=cpu", "cpu")]
)
def test_theano_s_device_names(flags, device):
    script = INSTALL + "print(symcl.config.device)"
    assert processes.run(script, SYMCL_FLAGS=None, THEANORC=os.devnull, THEANO_FLAGS=flags) == device


def test_only_legacy_restores_removed_names():
    script = INSTALL + (
        "import collections, inspect\n"
        "print(hasattr(np, 'Inf'), hasattr(collections, 'Iterable'))\n"
        "symcl.compat.install(legacy=True)\n"
        "import pkg_resources\n"
        "print(np.Inf, isinstance([], collections.Iterable), inspect.getargspec(lambda a, **b: 0).keywords,\n"
        "      np.cast['float32'](1).dtype, pkg_resources.get_distribution('numpy').version)"
    )
    assert processes.run(script, THEANORC=os.devnull) == f"False False\ninf True b float32 {np.__version__}"


def test_the_docs_list_every_restored_name():
    words = set(re.findall(r"\w+", (Path(__file__).parents[2] / "docs" / "theano.md").read_text("utf-8")))
    assert {name for table in removed_names.REMOVED.values() for name in table} <= words


def test_run_behaves_like_python(tmp_path):
    (tmp_path / "beside.py").write_text("import theano.tensor as T")
    (tmp_path / "script.py").write_text(
        "import sys, beside\nprint(__name__, sys.argv[1:], beside.T.fvector)\nsys.exit(3)"
    )
    expected = "__main__ ['-m', '--help'] TensorType(float32, vector)\n"
    for process in (
        symcl_run(tmp_path / "script.py", "-m", "--help"),
        symcl_run("-m", "script", "-m", "--help", cwd=tmp_path),
    ):
        assert (process.returncode, process.stdout) == (3, expected), process.stderr


def test_run_shows_where_a_script_failed(tmp_path):
    (tmp_path / "script.py").write_text("import theano\ntheano.function([], theano.tensor.vector('x'))")
    process = symcl_run(tmp_path / "script.py")
    assert process.returncode == 1 and "line 2, in <module>" in process.stderr and "MissingInputError" in process.stderr
    process = symcl_run(tmp_path / "absent.py")
    assert process.returncode == 1 and "There is no script" in process.stderr
