"""The form of the scalar table."""

import re

from symcl.graph.dtypes import DTYPES
from symcl.graph.scalar import discrete_draws, elementary, philox, rectifiers, special
from symcl.graph.scalar.table import FUNCTIONS


def with_callees(helpers):
    return [each for helper in helpers for each in (*with_callees(helper.calls), helper)]


def test_no_two_rows_share_a_name():
    assert len(FUNCTIONS) == sum(len(part.ROWS) for part in (discrete_draws, elementary, philox, rectifiers, special))


def test_each_helper_is_one_function_and_declares_what_it_calls():
    expressions = [row.expression(dtype, vector) for row in FUNCTIONS.values() for dtype in DTYPES for vector in (0, 1)]
    callers = {
        (
            expression.text.replace("{T}", "ulong"),
            tuple(h.instantiated(T="ulong", W="ulong") for h in expression.helpers),
        )
        for expression in filter(None, expressions)
    }
    helpers = {helper for _, called in callers for helper in with_callees(called)}
    names = {helper: re.match(r"\w+ (\w+)\(", helper.source)[1] for helper in helpers}
    assert len(set(names.values())) == len(helpers)
    for helper in helpers:
        assert helper.source.count("\n}") == 1 and "$" not in helper.source
        callers.add((helper.source.partition("{")[2], helper.calls))
    for text, called in callers:
        assert set(re.findall(r"(\w+)\(", text)) & set(names.values()) == {names[helper] for helper in called}, text


def test_generic_helpers_have_no_bare_double_literal():
    """One would make a float32 kernel compute in double, or fail to build on a device without it."""
    for row in special.ROWS:
        for helper in with_callees(row.expression("float32").helpers):
            assert not re.search(r"(?<![\w.])(\d+\.|\d+e)", re.sub(r"\(\$T\)-?[\d.e+-]+", "", helper.source)), row
