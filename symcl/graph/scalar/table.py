"""The table of scalar functions, by name. Pickles store these names.

A new function is one row in the `ROWS` of one of the modules below; `function.py` says what a row holds.
"""

from symcl.graph.scalar import discrete_draws, elementary, philox, rectifiers, special
from symcl.graph.scalar.function import ScalarFunction

FUNCTIONS: dict[str, ScalarFunction] = {
    row.name: row for module in (elementary, rectifiers, special, philox, discrete_draws) for row in module.ROWS
}
