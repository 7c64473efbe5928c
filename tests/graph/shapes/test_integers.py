"""The integer algebra against Python's own arithmetic, at every value of its symbols."""

import itertools
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from symcl.graph.shapes import integers
from symcl.graph.shapes.environment import ShapeEnv
from symcl.graph.shapes.integers import index, symbol_of, symbols_of, unknown
from symcl.linker.planning.sizes import calculator
from symcl.linker.planning.sizes import tester as guard_tester

N, M, SHIFT = unknown("n", 1, 4), unknown("m", 2, 3), unknown("shift", -2, 1)
EXTENTS = {"i": 6, "j": N, "k": N * M, "l": (N + 1) // 2}
LEAVES = {"n": N, "m": M, "shift": SHIFT, **{name: index(name, extent) for name, extent in EXTENTS.items()}}
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}
thorough = settings(max_examples=400, deadline=None, derandomize=True, database=None)

divisors = st.sampled_from(
    [1, 2, 3, 4, 6, 8, 12, "n", "m", ("*", "n", "m"), ("*", "n", 2), ("+", "n", 1), ("-", "m", 1), ("+", "n", "m")]
)


def trees(names):
    def grow(parts):
        return st.one_of(
            st.tuples(st.sampled_from("+-*"), parts, parts),
            st.tuples(st.just("+"), st.tuples(st.just("*"), parts, divisors), parts),
            st.tuples(st.sampled_from(["//", "%"]), parts, divisors),
        )

    return st.recursive(st.sampled_from(names) | st.sampled_from(names) | st.integers(-7, 13), grow, max_leaves=6)


def compute(tree, leaves):
    if isinstance(tree, tuple):
        return OPERATORS[tree[0]](compute(tree[1], leaves), compute(tree[2], leaves))
    return leaves.get(tree, tree)


def points(*about):
    """Every value of the sizes, and of the other symbols that the trees name."""
    for n, m in itertools.product(range(1, 5), (2, 3)):
        ranges = {"shift": range(-2, 2), "i": range(6), "j": range(n), "k": range(n * m), "l": range((n + 1) // 2)}
        ranges = {name: values for name, values in ranges.items() if repr(name) in repr(about)}
        for values in itertools.product(*ranges.values()):
            yield {"n": n, "m": m, **dict(zip(ranges, values))}


@thorough
@given(trees(list(LEAVES)))
def test_a_magnitude_bounds_the_value_by_sizes_alone(tree):
    bound = integers.magnitude(compute(tree, LEAVES))
    assert all(symbol.extent is None for symbol in symbols_of(bound))
    calculate = calculator([bound])
    assert all(abs(compute(tree, point)) <= calculate(point)[0] for point in points(tree))


@thorough
@given(trees(list(LEAVES)))
def test_simplified_expressions_keep_their_values_and_their_bounds(tree):
    value = compute(tree, LEAVES)
    least, most = integers.extreme(value, False), integers.extreme(value, True)
    assert all(symbol.extent is None for symbol in symbols_of(least) | symbols_of(most))
    calculate, (low, high) = calculator([value, integers.recombine(value), least, most]), integers.bounds(value)
    for point in points(tree):
        right, (found, recombined, least_here, most_here) = compute(tree, point), calculate(point)
        assert found == recombined == right
        assert max(low, least_here) <= right <= min(high, most_here)
        assert right >= 0 or not integers.surely_nonnegative(value)


@thorough
@given(trees(list(LEAVES)), trees(list(LEAVES)))
def test_substitution_is_composition(outer, inner):
    inner = ("%", inner, 6)
    calculate = calculator(
        [integers.substitute(compute(outer, LEAVES), {symbol_of(LEAVES["i"]): compute(inner, LEAVES)})]
    )
    for point in points(outer, inner):
        assert calculate(point) == [compute(outer, point | {"i": compute(inner, point)})]


@thorough
@given(trees(list(LEAVES)), divisors)
def test_coefficients_and_exact_quotients(tree, divisor):
    value = compute(tree, LEAVES)
    step = integers.coefficient_of(value, symbol_of(LEAVES["i"]))
    quotient = integers.exact_quotient(value, compute(divisor, LEAVES))
    calculate = calculator([step or 0, quotient or 0])
    for point in points(tree):
        step_here, quotient_here = calculate(point)
        right = compute(tree, point)
        assert step is None or right == compute(tree, point | {"i": 0}) + step_here * point.get("i", 0)
        assert quotient is None or quotient_here * compute(divisor, point) == right


@thorough
@given(st.lists(divisors, min_size=1, max_size=3), st.randoms(use_true_random=False))
def test_a_reshape_and_back_leaves_the_offset(extents, random):
    shape = [compute(extent, LEAVES) for extent in extents]
    other = random.sample(shape, len(shape))
    offset = index("offset", integers.product(shape))
    place = integers.unflatten(integers.flatten(integers.unflatten(offset, shape), shape), other)
    calculate = calculator([integers.flatten(place, other), *place])
    for point in points():
        sizes = calculator(other)(point)
        for number, position in itertools.islice(enumerate(itertools.product(*map(range, sizes))), 0, None, 5):
            assert calculate(point | {"offset": number}) == [number, *position]


@thorough
@given(trees(["n", "m", "shift"]), trees(["n", "m", "shift"]), st.sampled_from(["at_least", "equal"]))
def test_guards_hold_exactly_where_the_answer_does(left, right, question):
    everywhere, compare = list(points("shift")), {"at_least": operator.ge, "equal": operator.eq}[question]
    shape_env = ShapeEnv(None, None)
    shape_env.values = {symbol_of(LEAVES[name]): value for name, value in everywhere[13].items()}
    answer = getattr(shape_env, question)(compute(left, LEAVES), compute(right, LEAVES))
    holds = guard_tester(shape_env.guards)
    for point in everywhere:
        assert holds(point) == (compare(compute(left, point), compute(right, point)) == answer)
