"""Rewrites of loops. Nothing fuses across a loop's boundary, so their aim is to leave as little as possible inside."""

from collections.abc import Callable
from functools import partial

from symcl.graph.core import Variable
from symcl.opt.rewrites.loops.hoisting import hoist_invariants, hoist_sequence_work
from symcl.opt.rewrites.loops.matmuls import join_products
from symcl.opt.rewrites.loops.merging import merge_loops
from symcl.opt.rewrites.loops.pruning import drop_unused, keep_last_rows, shift_histories
from symcl.opt.rewrites.loops.reuse import reuse_forward_values
from symcl.opt.rewrites.loops.rotation import rotate_products
from symcl.opt.rewrites.loops.splitting import split_loop
from symcl.opt.rewrites.loops.sums import sum_after_loop
from symcl.opt.rewrites.loops.sweeping import exhaust, sweep

_MERGE = ("loop_merge", merge_loops)
_PRUNE = ("loop_prune", partial(exhaust, rewrite=drop_unused))
_LAST_ROW = ("loop_last_row", partial(sweep, rewrite=keep_last_rows))

# Each works on a whole graph, and they run in this order.
LOOP_PASSES: list[tuple[str, Callable[[list[Variable]], list[Variable]]]] = [
    _MERGE,
    ("loop_reuse", reuse_forward_values),
    _MERGE,
    _PRUNE,
    _LAST_ROW,
    _PRUNE,
    ("loop_invariants", partial(sweep, rewrite=hoist_invariants)),
    ("loop_split", partial(exhaust, rewrite=split_loop)),
    ("loop_sums", partial(sweep, rewrite=sum_after_loop)),
    ("loop_sequences", partial(sweep, rewrite=hoist_sequence_work)),
    ("loop_products", partial(exhaust, rewrite=join_products)),
    ("loop_rotation", partial(sweep, rewrite=rotate_products)),
    _PRUNE,
    _LAST_ROW,
    ("loop_history", partial(sweep, rewrite=shift_histories)),
    _PRUNE,
]
