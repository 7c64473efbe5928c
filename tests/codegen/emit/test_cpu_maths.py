"""The float32 exponentials and logarithms that CPUs get in place of the driver's."""

import numpy as np
import pytest
from support.targets import TARGETS

import symcl
import symcl.tensor as T
from symcl.linker.opencl.device import OpenCLDevice

pytestmark = pytest.mark.pocl  # they need a real CPU: a GPU's division is less exact

FUNCTIONS = {
    "exp": (T.exp, np.exp),
    "log": (T.log, np.log),
    "tanh": (T.tanh, np.tanh),
    "log1p": (T.log1p, np.log1p),
    "sigmoid": (T.nnet.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    "softplus": (T.nnet.softplus, lambda x: np.logaddexp(0, x)),
}
LIMITS = np.finfo("float32")


def edges():
    """Special values, and the neighbours of each place where a result or a method changes."""
    places = [0, 1, 0.5**0.5, 2**0.5, 2**-24, 2**24, 10, 32, 89, 104, LIMITS.smallest_subnormal, LIMITS.tiny]
    places += [LIMITS.max, np.inf]
    places += [*np.abs(np.log([LIMITS.max, LIMITS.tiny, 2.0**-150])), *np.log(2) / 4 * np.arange(1, 9)]
    bits = (np.float32(places).view("uint32")[:, None] + np.arange(-8, 8)).astype("uint32").ravel()
    return np.concatenate([bits, bits ^ np.uint32(2**31)]).view("float32")


def compiled(target, x):
    device = OpenCLDevice(symcl.get_device("cpu").info, TARGETS[target])
    return symcl.function([x], [ours(x) for ours, _ in FUNCTIONS.values()], device=device)


def assert_within_four_ulp(values, results):
    for (name, (_, reference)), got in zip(FUNCTIONS.items(), results, strict=True):
        with np.errstate(all="ignore"):
            exact = reference(values.astype("float64"))
            rounded = exact.astype("float32")
            # exp(-x) overflows where the sigmoid is subnormal.
            floor = LIMITS.tiny if name == "sigmoid" else 0
            ulp = np.spacing(np.minimum(np.abs(rounded), np.nextafter(LIMITS.max, np.float32(0)))).astype("float64")
            close = (np.abs(got - exact) <= 4 * ulp) | (np.abs(exact) + np.abs(got) < floor)
        right = np.where(np.isnan(exact), np.isnan(got), close | (got == rounded))
        right &= np.isnan(exact) | (np.signbit(got) == np.signbit(exact))
        assert right.all(), f"{name}({values[~right][:4]}) gave {got[~right][:4]}, not {exact[~right][:4]}"


@pytest.mark.parametrize("stride", [4099, pytest.param(61, marks=pytest.mark.full)])
def test_every_magnitude_is_within_four_ulp(stride):
    function = compiled("cpu", T.fvector())
    sweep = np.concatenate([edges(), np.arange(0, 2**32, stride, "uint32").view("float32")])
    for values in np.split(np.resize(sweep, -(-sweep.size // 2**20) * 2**20), -(-sweep.size // 2**20)):
        assert_within_four_ulp(values, function(values))


def test_every_width_rounds_alike():
    values = np.concatenate([edges(), np.random.default_rng(0).standard_normal(1000, "float32") * 8])
    scalar = compiled("cpu", T.fscalar())
    one_by_one = np.array([scalar(value) for value in values]).T
    assert_within_four_ulp(values, one_by_one)
    for target in ("narrow_cpu", "cpu", "wide_cpu"):
        np.testing.assert_array_equal(compiled(target, T.fvector())(values), one_by_one, err_msg=target)
