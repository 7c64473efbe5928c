import pickle

import numpy as np
import pytest
from tensor.comparing import normal

import symcl
import symcl.tensor as T
from symcl.errors import NullTypeGradError
from symcl.gradient import verify_grad


def hypot_partials(a, b):
    return a / hypot(a, b), b / hypot(a, b)


hypot = T.elementwise_op("hypot", "a, b", "hypot(a, b)", hypot_partials, numpy=np.hypot)
# Named like a built-in row, with no NumPy meaning, a helper, and literals that must take the operand's type.
leaky = T.elementwise_op(
    "exp",
    "x",
    "larger_$T(x, 0.25 * x) - -x",
    "x > 0 ? 2 : 1.25",
    support="$T larger_$T($T a, $T b) { return fmax(a, b) + fmax(a * 0, 0.0f); }",
)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_values_and_c_derivative(dtype):
    x, y = T.matrix(dtype=dtype), T.vector(dtype=dtype)
    outputs = [hypot(x, y) + 1, leaky(x), T.log(leaky(abs(x))), leaky(-4) + y, symcl.grad(leaky(x).sum(), x)]
    a, b = normal(3, 20, dtype=dtype), normal(20, dtype=dtype)
    slope = np.where(a > 0, 2, 1.25)
    expected = [np.hypot(a, b) + 1, a * slope, np.log(2 * abs(a)), b - 5, slope]
    for value, wanted in zip(symcl.function([x, y], outputs)(a, b), expected, strict=True):
        assert value.dtype == dtype
        np.testing.assert_allclose(value, wanted, 1e-5, 1e-6)


SQUARE = "$T square_$T($T a) { return a * a; }"
SCALED = """
#define BLOCK(body) { body }
struct pair_$T { $T a, b; };
#if 1
$T unit_$T($T a) { return a; }
#endif
#if 1
$T same_$T($T a) BLOCK(return a;)
#endif
$T scaled_$T($T a) {  // a stray } in a comment
    const struct pair_$T pair = {a, 1.5e0f};
    return square_$T(unit_$T(same_$T(pair.a))) * pair.b * 0x1.0p1f;
}
"""


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ops_in_one_program_share_a_helper(dtype):
    first = T.elementwise_op("first", "x", "scaled_$T(x) // x * 0.5", support=SQUARE + SCALED)
    half = "$T half_$T($T a) { return a * .5; }"
    second = T.elementwise_op(
        "second", "x", "square_$T(half_$T(($T)(($T2)(x, 0)).x))", support=f"{half} /* */ {SQUARE}"
    )
    x, a = T.vector(dtype=dtype), normal(20, dtype=dtype)
    together, apart = symcl.function([x], [first(x) + second(x), second(x[1:]).sum()])(a)
    np.testing.assert_allclose(together, 3.25 * a * a, 1e-6)
    np.testing.assert_allclose(apart, (a[1:] ** 2).sum() / 4, 1e-5)


def test_a_symbolic_derivative_can_be_differentiated_again():
    verify_grad(lambda a, b: [hypot(a, b), *symcl.grad(hypot(a, b).sum(), [a, b])], [normal(2, 3), normal(3)])


def test_missing_derivatives_are_errors():
    x, y = T.dvectors("xy")
    half = T.elementwise_op("half", ["x", "y"], "x * y", ["y", None])
    assert symcl.grad(half(x, y).sum(), x).type == x.type
    for cost, wrt in ((half(x, y), y), (T.elementwise_op("plain", "x", "x")(x), x), (T.grad(leaky(x).sum(), x), x)):
        with pytest.raises(NullTypeGradError, match="no derivative"):
            symcl.grad(cost.sum(), wrt)


def test_the_interpreter_needs_the_numpy_meaning():
    x = T.dvector()
    assert symcl.function([x], hypot(x, 4), device="numpy")([3]) == [5]
    with pytest.raises(ValueError, match="only OpenCL C"):
        symcl.function([x], leaky(x), device="numpy")([3])


def test_ops_and_their_functions_pickle():
    x = T.dvector()
    op, function = pickle.loads(pickle.dumps((leaky, symcl.function([x], hypot(leaky(x), 3)))))
    assert function([2]) == [5]
    assert symcl.grad(op(x).sum(), x).eval({x: [-1]}) == [1.25]


def test_a_stored_op_still_loads():
    stored = b"csymcl.tensor\nelementwise_op\n(Vtwice\n(lVx\naV2 * x\nV2\nNV\ntR."
    x = T.dvector()
    assert pickle.loads(stored)(x).eval({x: [4]}) == [8]


@pytest.mark.parametrize(
    "arguments, words",
    [
        (("two words", "x", "x"), "C identifier"),
        (("f", "x, x", "x"), "distinct"),
        (("f", "x", "return x;"), "one C expression"),
        (("f", "x", "x", 1), "one C expression"),
        (("f", "x, y", "x", "1"), "one derivative for each"),
    ],
)
def test_bad_definitions(arguments, words):
    with pytest.raises(ValueError, match=words):
        T.elementwise_op(*arguments)
