"""Expressions whose results were observed in Theano 1.0.5.

Each line of `observed.tsv` holds an expression and Theano's result. A third column gives symcl's result where that
differs on purpose; docs/theano.md lists those. Floats have five digits.
"""

import pickle
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from tables import G, V

import symcl
import symcl.tensor as T
from symcl.errors import MissingInputError
from symcl.ifelse import ifelse
from symcl.tensor.shared_randomstreams import MRG_RandomStreams, RandomStreams
from symcl.tensor.signal.pool import pool_2d

ROWS = [line.split("\t") for line in Path(__file__).with_name("observed.tsv").read_text().splitlines()]


def shorthand():
    """The names that the expressions use."""
    vectors = {"f": T.fvector, "d": T.dvector, "i": T.ivector, "l": T.lvector, "b": T.bvector}
    kinds = vectors | {"u": T.TensorType("uint8", [False]), "fs": T.fscalar, "ds": T.dscalar, "m": T.dmatrix}
    return {name: kind(name) for name, kind in kinds.items()} | {
        "theano": SimpleNamespace(**vars(symcl), scan_module=symcl),
        "T": T,
        "nnet": T.nnet,
        "np": np,
        "pickle": pickle,
        "V": V,
        "G": G,
        "S": symcl.shared,
        "F": symcl.function,
        "In": symcl.In,
        "grad": symcl.grad,
        "scan": symcl.scan,
        "ifelse": ifelse,
        "pool_2d": pool_2d,
        "RS": RandomStreams,
        "MRG": MRG_RandomStreams,
        "dt": lambda *variables: [x.dtype for x in variables],
        "X32": lambda function: symcl.change_flags(floatX="float32")(function)(),
        "img": lambda height, width: V(np.arange(height * width).reshape(1, 1, height, width)),
    }


def shown(result):
    if isinstance(result, symcl.Variable):
        result = result.eval()
    if isinstance(result, np.ndarray):
        rounded = np.vectorize(lambda value: float(f"{value:.5g}") + 0, otypes=[float])
        return f"{(rounded(result) if result.dtype.kind == 'f' else result).tolist()} {result.dtype}"
    return f"[{', '.join(map(shown, result))}]" if isinstance(result, list) else str(result)


def outcome(expression):
    """The text of the expression's value. It may follow statements, and be assigned to R."""
    names = shorthand()
    exec(re.sub(r"(^|; )(?:R=)?([^;]*)$", r"\1R=\2", expression), names)
    return shown(names["R"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("row", ROWS, ids=[f"line {number}" for number in range(1, len(ROWS) + 1)])
def test_an_observed_result(row):
    expression, expected = row[0], row[-1]
    with symcl.change_flags(device="numpy", floatX="float64"):
        if expected.startswith("raises "):
            with pytest.raises(Exception) as caught:
                outcome(expression)
            # An expression that is wrongly accepted may still lack an input, which is a ValueError too.
            kinds = [caught.type] if caught.type is MissingInputError else caught.type.__mro__
            assert expected.split()[1] in [kind.__name__ for kind in kinds], caught.value
        else:
            assert outcome(expression) == expected
