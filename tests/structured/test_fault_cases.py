"""Kinds of fault that the back ends of similar tools have shipped."""

import numpy as np
import pytest
from support.targets import assert_close, checked_function, device_for, launches, numbers

import symcl
import symcl.tensor as T
from symcl.linker.opencl.device import OpenCLDevice
from symcl.opt.target import Target

NAN = np.nan


@pytest.fixture(params=["real", "small"])
def device(request):
    return device_for(request.param)


def f32(*values):
    return np.array(values, "float32")


def test_awkward_values(device):
    given = {}

    def argument(value):
        value = np.asarray(value) if isinstance(value, np.generic) else value
        given[x := T.TensorType(value.dtype, [False] * value.ndim)()] = value
        return x

    one_zero, two_zeros, zero, minus_three = map(argument, (f32(0, 2, 3), f32(0, 0, 3), np.float32(0), np.float32(-3)))
    dividends, divisors = argument(np.array([-7, 7], "int32")), argument(np.array([2, -2], "int32"))
    square = f32([1, 2], [3, 4])
    cases = [
        (symcl.grad(one_zero.prod(), one_zero), [6, 0, 0]),
        (symcl.grad(two_zeros.prod(), two_zeros), [0, 0, 0]),
        (symcl.grad(T.switch(T.eq(zero, 0), 1, T.sin(zero) / zero), zero), 0),
        (T.sqrt(minus_three**2), 3),
        (T.sqrt(minus_three) ** 2, NAN),
        (T.log(T.nnet.softmax(T.constant(f32([0, 200])))), [[-200, 0]]),
        (argument(f32(1, NAN)).max(), NAN),
        (argument(f32(NAN, 1)).max(), NAN),
        (argument(f32(*range(40), NAN, *range(40))).min(), NAN),
        (argument(f32([NAN, np.inf, 2])).var(0), [NAN, NAN, 0]),
        (argument(f32([NAN, np.inf, 2], [1, 1, 4])).var(0), [NAN, NAN, 1]),
        (dividends // divisors, [-4, -4]),
        (dividends % divisors, [1, -1]),
        ((T.arange(dividends.shape[0] * 2) - 2) // 3, [-1, -1, 0, 0]),
        (T.switch(divisors + 2, dividends // (divisors + 2), 0), [-2, 0]),
        (argument(f32(0.1, 0.3)) > 0.25, [False, True]),
        (argument(f32(0.1, 0.3)) > argument(np.float32(0.25)), [False, True]),
        (argument(square) + argument(np.asfortranarray(square)), [[2, 4], [6, 8]]),
        (argument(f32([3, 4], [5, 6]))[0, 0], 3),
        (argument(np.zeros((0, 3), "float32")).sum(0), [0, 0, 0]),
        (argument(f32()).prod(), 1),
        (argument(np.zeros((2, 0), "float32")) @ argument(np.zeros((0, 2), "float32")), [[0, 0], [0, 0]]),
        (2 * argument(f32(0, 1, 2, 3))[2:2], []),
    ]
    results = symcl.function(list(given), [output for output, _ in cases], device=device)(*given.values())
    assert_close(results, [np.array(wanted, "float64") for _, wanted in cases], 1e-6)


@pytest.mark.parametrize("target", ["real", "numpy"])
def test_a_broadcast_factor_stays_inside_its_sum(target):
    a, row = T.dmatrix(), T.drow()
    device = symcl.get_device("numpy") if target == "numpy" else device_for(target)
    function = symcl.function([a, row], a @ T.alloc(row, 2, 3), device=device)
    assert np.isnan(function([[1.75, -1.0]] * 3, [[np.inf] * 3])).all()


def test_an_axis_that_is_not_marked_does_not_broadcast(device):
    x, y = T.fmatrices("x", "y")
    function = symcl.function([x, y], symcl.grad((x + y).sum(), x), device=device)
    with pytest.raises(ValueError, match=r"(?s)axis 0.*addbroadcast"):
        function(numbers(1, 3), numbers(4, 3))


def test_the_maximum_of_nothing_is_refused(device):
    x = T.fvector()
    with pytest.raises(ValueError, match="no elements"):
        symcl.function([x], x.max(), device=device)(f32())


def test_results_never_alias_shared_state_or_each_other(device):
    s = symcl.shared(f32(1, 2))
    function = symcl.function([], [s + 1, s, symcl.Out(s + 1, on_device=True)], device=device)
    first = function()
    first[1][:] = 9
    s.set_value(s.get_value() * 10)
    assert_close([*function(), first[0], first[2].get()], [f32(11, 21), f32(10, 20), f32(11, 21), f32(2, 3), f32(2, 3)])


def test_a_chain_of_five_thousand_steps():
    y = x = T.fscalar()
    for _ in range(5000):
        y = y + 1
    assert symcl.function([x], [y, symcl.grad(y, x)])(0) == [5000, 1]


def test_three_hundred_inputs_stay_within_the_argument_limit():
    device, inputs = device_for("small"), [T.fvector() for _ in range(300)]
    function = symcl.function(inputs, [T.add(*inputs), T.concatenate(inputs)], device=device)
    total, joined = function(*(f32(n) for n in range(300)))
    assert total.tolist() == [sum(range(300))] and joined.tolist() == list(range(300))
    assert max(8 * len(kernel.arguments) for kernel in function._runner.kernels()) <= device.target.max_argument_bytes


def test_many_changing_sizes_stay_within_the_argument_limit(monkeypatch):
    monkeypatch.setattr("symcl.linker.planning.sizes._STATIC_PLANS", 1)
    device, inputs = device_for("small"), [T.fvector() for _ in range(90)]
    function = symcl.function(inputs, T.add(*(x[-1] for x in inputs)), device=device)
    for start in (16, 17):
        assert function(*(np.arange(start + n, dtype="float32") for n in range(90))) == sum(
            range(start - 1, start + 89)
        )
    assert max(8 * len(kernel.arguments) for kernel in function._runner.kernels()) <= device.target.max_argument_bytes


def test_work_groups_of_one_item():
    device = OpenCLDevice(symcl.get_device().info, Target(compute_units=1, max_group_size=1))
    x = T.fmatrix()
    function = checked_function([x], [x @ x, T.nnet.softmax(x), T.sort(x)], [numbers(9, 9)], device)
    assert {kernel.group_size for kernel in function._runner.kernels()} == {1}


def test_functions_with_nothing_to_compute_build_nothing(device, monkeypatch):
    monkeypatch.setattr(device, "build", lambda *_: pytest.fail("a program was built"))
    x = T.fmatrix()
    function = symcl.function([x], [x, T.constant(f32(1, 2)), x.shape, x.shape[0] * 2, x.flatten()], device=device)
    value = numbers(2, 3)
    assert_close(function(value), [value, f32(1, 2), [2, 3], 4, value.ravel()], 0)
    assert launches(function) == []


def test_names_never_reach_kernel_source():
    name = 'evil"); */ }\n#error {{ 1/0 }} ../../KERNEL_NAME'
    x = T.fvector(name)
    y = T.exp(x) * symcl.shared(f32(0, 0), name=name)
    y.name = name
    function = symcl.function([x], y, name=name)
    assert function(f32(1, 2)).tolist() == [0, 0]
    assert not any("evil" in kernel.text + kernel.name for kernel in function._runner.kernels())


@pytest.mark.parametrize("added", [0, 1], ids=["views", "maps"])
def test_a_long_chain_of_reshapes_does_not_blow_up(added):
    y = x = T.fvector()
    for step in range(100):
        y = y.reshape(([2, 3, 5, 7, 6][step % 5], -1)).T.flatten()
        y = y + 1 if added else y
    checked_function([x], [y], [numbers(210)], device_for("real"))


def test_constants_are_exact_under_any_print_options():
    x, third = T.fvector(), np.float32(1 / 3)
    with np.printoptions(legacy="1.13", precision=2):
        assert symcl.function([x], x + third)([0])[0] == third


@pytest.mark.parametrize("kind", ["gradient", "set"])
def test_a_chain_of_writes_to_single_elements_stays_linear(kind):
    y = x = T.fmatrix()
    if kind == "gradient":
        y = symcl.grad(sum(T.sin(x[n, 1]) for n in range(40)), x)
    else:
        labels = T.cast(x[:, 0] > 0, "int32")
        for n in range(20):
            y = T.set_subtensor(y[T.arange(30), labels[n : n + 30]], n)
    function = checked_function([x], [y], [numbers(50, 2)], device_for("real"))
    assert sum(len(kernel.text) for kernel in function._runner.kernels()) < 400_000


def test_an_increment_keeps_the_sign_of_other_zeros():
    x = T.fvector()
    results = symcl.function([x], [T.inc_subtensor(x[0], 1), T.inc_subtensor(x[:1], 1)])(f32(-0.0, -0.0))
    assert np.signbit(results).tolist() == [[False, True]] * 2
