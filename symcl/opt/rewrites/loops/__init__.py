"""Loop rewrites. Nothing fuses across a loop's boundary, so their aim is to leave as little as possible inside."""

from collections.abc import Callable
from functools import partial

from symcl.graph.core import Variable
from symcl.opt.rewrites.loops.accumulators import sink_accumulators
from symcl.opt.rewrites.loops.drivers import rewrite_loops, rewrite_loops_to_fixed_point
from symcl.opt.rewrites.loops.hoisting import hoist_invariants, hoist_sequence_work
from symcl.opt.rewrites.loops.matmuls import merge_matmuls
from symcl.opt.rewrites.loops.merging import merge_loops
from symcl.opt.rewrites.loops.pruning import drop_unused, keep_last_rows, shift_histories
from symcl.opt.rewrites.loops.reuse import reuse_forward_values
from symcl.opt.rewrites.loops.rotation import rotate_matmuls
from symcl.opt.rewrites.loops.splitting import split_loop

_MERGE = ("loop_merge", merge_loops)
_PRUNE = ("loop_prune", partial(rewrite_loops_to_fixed_point, rewrite=drop_unused))
_LAST_ROW = ("loop_last_row", partial(rewrite_loops, rewrite=keep_last_rows))

# Each works on a whole graph, and they run in this order.
LOOP_PASSES: list[tuple[str, Callable[[list[Variable]], list[Variable]]]] = [
    _MERGE,
    ("loop_reuse", reuse_forward_values),
    _MERGE,
    _PRUNE,
    _LAST_ROW,
    _PRUNE,
    ("loop_invariants", partial(rewrite_loops, rewrite=hoist_invariants)),
    ("loop_split", partial(rewrite_loops_to_fixed_point, rewrite=split_loop)),
    ("loop_sums", partial(rewrite_loops, rewrite=sink_accumulators)),
    ("loop_sequences", partial(rewrite_loops, rewrite=hoist_sequence_work)),
    ("loop_products", partial(rewrite_loops_to_fixed_point, rewrite=merge_matmuls)),
    ("loop_rotation", partial(rewrite_loops, rewrite=rotate_matmuls)),
    _PRUNE,
    _LAST_ROW,
    ("loop_history", partial(rewrite_loops, rewrite=shift_histories)),
    _PRUNE,
]
