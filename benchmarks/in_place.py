"""Updates that should cost only what they change: rows of a large table, and of a loop's state."""

from collections.abc import Iterator

import numpy as np

import symcl
import symcl.tensor as T
from benchmarks import peers
from benchmarks.harness import Bench, Case, Row, relative_error


def _table_sizes(bench: Bench) -> tuple[int, int, int]:
    """The rows and the columns of the table, and the rows that change."""
    return (3000, 16, 32) if bench.small else (2**20, 512, 4096) if bench.kind == "gpu" else (1_000_000, 128, 256)


def _rows(bench: Bench, name: str, by_gradient: bool) -> Iterator[Row]:
    height, width, count = _table_sizes(bench)
    generator = np.random.default_rng(0)
    rows, values = generator.integers(0, height, count), generator.standard_normal((count, width), "float32")
    rows[1] = rows[0]
    with bench.usage() as usage:
        table, rate = symcl.shared(np.zeros((height, width), "float32")), symcl.shared(np.float32(-1))
        i, x = T.lvector(), T.fmatrix()
        new = table - rate * symcl.grad((table[i] * x).sum(), table) if by_gradient else T.inc_subtensor(table[i], x)
        function = symcl.function([i, x], updates={table: new})
        arguments = bench.upload(rows), bench.upload(values)
        function(*arguments)
    expected = (rows[:, None] == rows) @ values.astype("float64")
    error = relative_error([table[i].eval({i: rows})], [expected])
    ours, checks = bench.time(lambda: function(*arguments)), (error, 2e-7, usage.seconds, usage.memory)

    def with_torch() -> float:
        torch, device = peers.torch_setup(bench, False)
        theirs = torch.zeros((height, width), device=device)
        operands = [torch.from_numpy(array).to(device) for array in (rows, values)]
        return peers.torch_time(bench, lambda: theirs.index_add_(0, *operands))

    if bench.kind == "cpu":
        array = np.zeros((height, width), "float32")
        yield Row(name, ours, "NumPy", bench.time(lambda: np.add.at(array, rows, values)), 1, *checks)
    else:
        yield Row(name, ours, "PyTorch", bench.peer("PyTorch", "index_add", with_torch), 0.12, *checks)


def table_rows(bench: Bench) -> Iterator[Row]:
    """Adding to a few rows of a large table, directly and as a step of gradient descent."""
    yield from _rows(bench, "table-rows", by_gradient=False)
    yield from _rows(bench, "table-descent", by_gradient=True)


def scan_rows(bench: Bench) -> Iterator[Row]:
    """A scan that writes one row of its state at each step. Its peer is itself: eight runs of an eighth the length."""
    x = T.fmatrix()
    states, _ = symcl.scan(
        lambda t, state: T.set_subtensor(state[t], T.tanh(state[t - 1] + state[t])), T.arange(1, x.shape[0]), x
    )
    function = symcl.function([x], symcl.Out(states[-1], on_device=True))
    expected = np.random.default_rng(0).standard_normal((64 if bench.small else 4096, 256), "float32")
    short, long = bench.upload(expected[: len(expected) // 8]), bench.upload(expected)
    with bench.usage() as usage:
        result = function(long).get()
    expected = expected.astype("float64")
    for t in range(1, len(expected)):
        expected[t] = np.tanh(expected[t - 1] + expected[t])
    ours, eighth = bench.time(lambda: function(long)), bench.time(lambda: function(short))
    checks = relative_error([result], [expected]), 1e-6, usage.seconds, usage.memory
    yield Row("scan-rows", ours, "8 short scans", 8 * eighth, 0.8, *checks)


CASES = {
    "table-rows": Case(table_rows, ("cpu", "gpu"), "adding to a few rows of a large table, and descent on them"),
    "scan-rows": Case(scan_rows, ("cpu", "gpu"), "a scan that writes one row of its state at each step"),
}
