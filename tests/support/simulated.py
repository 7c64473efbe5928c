"""The suites for Oclgrind. Given a suite and a target, it checks the results and prints the kinds of kernel used."""

import sys
from dataclasses import replace

import numpy as np
import pytest
from differential.graphs import Graph, Kind
from differential.judging import disagreements
from differential.updates import check_programs

import symcl
import symcl.tensor as T
from support.targets import TARGETS, assert_close, device_for, launches, numbers
from support.updates import CASES, DONATIONS, checked_updates, deep_product, in_place_at_any_size
from symcl.codegen.matmul import cpu
from symcl.codegen.matmul import writer as matmul_writer
from symcl.codegen.matmul.async_copy import AsyncCopyTiling
from symcl.codegen.matmul.register_staged import RegisterStagedTiling
from symcl.codegen.matmul.schedules import MatmulSchedule
from symcl.codegen.matmul.tiling import AtomTiling
from symcl.codegen.reduction import coarsening
from symcl.codegen.reduction import kernels as reduction_kernels
from symcl.linker.opencl.device import OpenCLDevice
from symcl.linker.opencl.pool import BufferPool
from symcl.linker.planning import memory, sizes
from symcl.opt.atoms import Atom
from symcl.opt.lowering import indexing, winograd
from symcl.opt.scheduling import fusion
from symcl.opt.scheduling.groups import Group
from symcl.tensor.nnet.bn import batch_normalization_train
from symcl.tensor.signal.pool import pool_2d

used = set()


def override(owner, **values):
    """Replace attributes for the rest of the process. A name that has gone is an error."""
    for name, value in values.items():
        pytest.MonkeyPatch().setattr(owner, name, value)


def shared(*shape, dtype="float32"):
    return symcl.shared(numbers(*shape, dtype=dtype, seed=len(shape)))


def with_gradients(y, *wrt):
    return [y, *symcl.grad((y * y).sum(), list(wrt))]


def check(outputs, device, choose=None, tolerance=2e-5, fuses_horizontally=False):
    mode = symcl.Mode() if fuses_horizontally or device.target.is_cpu else symcl.Mode().excluding("launch_packing")
    function = symcl.function([], outputs, mode=mode, device=device)
    function._runner._state.choose = choose
    assert_close(function(), symcl.function([], outputs, device="numpy")(), tolerance)
    used.update(launches(function))


def maps(device):
    x, images = shared(13, 27), shared(2, 5, 9, 7)
    outputs = [T.tanh(shared(1003)), x.T * 2, x[::-2, 1:5], T.inc_subtensor(x[1::3], 1), T.concatenate([x, x * x], 1)]
    outputs += [T.pad(x, [(1, 2), (3, 0)]), shared(3, 19, dtype="float16") * 2, shared(5, 12) > 0]
    rows = [shared(count, 8) for count in (3, 5, 33, 2, 1, 13, 2)]
    outputs.append(T.concatenate([*rows[:5], *rows[4:]]))  # wrong if Oclgrind runs optimised code
    outputs += with_gradients(pool_2d(images, (3, 3), True, (2, 2), (1, 1)), images)
    check(outputs + with_gradients(pool_2d(images, (2, 2), False, mode="average_exc_pad"), images), device)


def reductions(device):
    outputs = []
    for x in (shared(7, 67), shared(3, 256), shared(131, 12), shared(70, 3)):
        outputs += [x.sum(), x.max(0), x.argmin(1), x.var(0), *with_gradients(T.nnet.softmax(x), x)]
        outputs.append(T.nnet.logsoftmax(x, axis=0))
    check(outputs, device)


def horizontal_fusion(device):
    x, w, bias = shared(19, 37), shared(37, 21), shared(21)
    check(with_gradients(T.nnet.softmax(T.tanh(x @ w + bias)), x, w, bias), device, fuses_horizontally=True)


def long_reductions(device):
    outputs = [shared(66001).sum(), shared(2, 33001).argmax(1), shared(7301, 9).var(0), shared(5501, 12).max(0)]
    if not device.target.is_cpu:  # a GPU splits only longer ones
        outputs = [shared(131101).sum(), shared(2, 66001).argmax(1), shared(10933, 12).var(0)]
    check(outputs, device)


def library_kernels(device):
    override(indexing, _first_run=lambda *_: 64)  # so that short lines are merged too
    x, long = shared(10, 7), shared(2, 301)
    i = symcl.shared(np.random.default_rng(0).integers(-10, 10, 75))
    outputs = [*with_gradients(x[i], x), T.set_subtensor(x[i], shared(75, 7)), T.sort(long), T.cumsum(long, 1)]
    history, _ = symcl.scan(lambda row, state: T.tanh(row + state), x, x[0])
    check([*outputs, long[long > 0], *with_gradients(x.prod(1), x), *with_gradients(history, x)], device)


def wrong_indices(device):
    x, i = shared(5, 3), T.lvector()
    function = symcl.function([i], [x[i], T.inc_subtensor(x[i], 1), T.set_subtensor(x[:, i], 1)], device=device)
    for wrong in (5, -6, 2**31, -(2**40), 2**63 - 1):
        try:
            function([0, wrong, wrong - 1, 2])
        except IndexError:
            continue
        raise AssertionError(f"{wrong} was accepted")


def updates(device):
    in_place_at_any_size(setattr)
    for case in CASES.values():
        used.update(launches(checked_updates(case, device)))


def donations(device):
    """Ragged maps, matmul epilogues and the sum of a split K, each of which overwrites what it reads."""
    in_place_at_any_size(setattr)
    override(cpu, _MOST_CHUNK_TERMS=4, BLOCK_TERMS=4, _LEAST_SPLIT_BYTES=64)
    for case in DONATIONS.values():
        split_k = 2 if case is deep_product else 1

        def choose(writer, ranked, split_k=split_k):
            return MatmulSchedule(ranked[0].tiling, split_k)

        used.update(launches(checked_updates(case, device, choose=choose)))


def random_updates(device):
    in_place_at_any_size(setattr)
    for seed in range(0, 24, 4):
        used.update(launches(check_programs(range(seed, seed + 4), device)))


def convolutions(device):
    x, outputs = shared(2, 4, 7, 6), []
    for w, options in [
        (shared(5, 4, 3, 3), {"border_mode": "half"}),
        (shared(6, 2, 3, 2), {"border_mode": 1, "subsample": (2, 2), "num_groups": 2}),
        (shared(4, 1, 3, 3), {"border_mode": "full", "filter_dilation": (2, 1), "num_groups": 4}),
    ]:
        outputs += with_gradients(T.nnet.conv2d(x, w, **options), x, w)
    check(outputs, device)


def blocked_sums(device):
    """Blocks and chunks of a few terms, where real ones have hundreds."""
    override(reduction_kernels, BLOCK_TERMS=1)
    override(matmul_writer, BLOCK_TERMS=16)
    override(cpu, _MOST_CHUNK_TERMS=4, BLOCK_TERMS=4, _LEAST_SPLIT_BYTES=64)
    x, w, rows = shared(5, 2, 7, 9), shared(3, 2, 3, 3), shared(3, 2077)
    outputs = [*with_gradients(T.nnet.conv2d(x, w, border_mode=1), x, w), shared(9, 300) @ shared(300, 7)]
    check([*outputs, rows.var(1), T.nnet.softmax(rows), rows.T.var(0), T.cumprod(1 + rows / 100, 1)], device)


def winograd_convolutions(device):
    override(winograd, pays=lambda *_: True)  # it otherwise takes sizes that a simulator is too slow for
    x, w = shared(1, 5, 7, 6), shared(3, 5, 3, 3)
    outputs = [with_gradients(T.nnet.conv2d(x, w, border_mode=mode), x, w) for mode in ("half", (0, 3))]
    outputs[0].append(T.nnet.relu(outputs[0][0] + shared(3)[:, None, None]))
    check(outputs[0] + outputs[1], device, tolerance=1e-4)


def matmuls(device):
    outputs = [T.tanh(shared(37, 19) @ shared(19, 21) + shared(21)), shared(2, 5, 9) @ shared(2, 9, 3)]
    if device.target.is_cpu:  # a weight that is read in place, and one that changes sides
        outputs += [shared(3, 37) @ shared(37, 101), shared(2, 257) @ shared(259, 257).T]
    check([*outputs, shared(19, 12).T @ shared(8, 19).T, shared(3, 9001) @ shared(9001, 5)], device)


class Ranked(Exception):
    """Carries a matmul's schedules out, before any is run."""


def tilings_for(output, device):
    """Every portable tiling, or the smallest of each kind for matrix instructions, whose emulation is slow."""

    def stop(writer, ranked):
        raise Ranked(*(schedule.tiling for schedule in ranked))

    try:
        check([output], device, stop)
    except Ranked as ranked:
        found = sorted(ranked.args, key=lambda tiling: -tiling.block_m * tiling.block_n)
    return {type(t): t for t in found if isinstance(t, AtomTiling)}.values() if device.target.matrix_atom else found


def tilings(device, tolerance=2e-5):
    """Aligned K-major operands, and ragged M- and N-major ones with split-K."""
    problems = [shared(36, 68) @ shared(20, 68).T + shared(20), T.nnet.relu(shared(67, 35).T @ shared(67, 19))]
    for output, split_k in zip(problems, (1, 2)):
        for tiling in tilings_for(output, device):
            check([output], device, lambda *_, schedule=MatmulSchedule(tiling, split_k): schedule, tolerance)  # noqa: B008


def tf32_tilings(device):
    with symcl.change_flags(matmul_precision="tf32"):
        tilings(device, 2e-3)
        for output in (shared(35, 36) @ shared(36, 20), shared(36, 20).T @ shared(35, 36).T):
            schedule = MatmulSchedule(next(t for t in tilings_for(output, device) if isinstance(t, AsyncCopyTiling)), 1)
            check([output], device, lambda *_, schedule=schedule: schedule, 2e-3)


def persistent_kernels(device):
    """Fewer work-groups than tiles."""
    override(Atom, occupancy=lambda *_: 1)
    output = shared(5, 9, 64) @ shared(5, 64, 7) + shared(5, 9, 7)
    for precision in ("float32", "tf32"):
        with symcl.change_flags(matmul_precision=precision):
            schedule = MatmulSchedule(
                next(t for t in tilings_for(output, device) if isinstance(t, RegisterStagedTiling)), 1
            )
            check([output], device, lambda *_, schedule=schedule: schedule, 2e-3)


def reduction_epilogues(device):
    """Statistics fused into a matmul with ragged tiles, and into Winograd's output transform."""
    override(fusion, _LEAST_FOR_EPILOGUE=0)
    override(winograd, pays=lambda *_: True)
    override(Atom, occupancy=lambda *_: 1)
    override(Group, takes_whole_rows=lambda *_: False)
    device = OpenCLDevice(device.info, replace(device.target, compute_units=2))

    y = shared(139 if device.target.matrix_atom else 69, 64) @ shared(20, 64).T
    outputs = batch_normalization_train(y, shared(20), shared(20))
    for precision in ("float32", "tf32") if device.target.matrix_atom else ("float32",):
        with symcl.change_flags(matmul_precision=precision):
            for tiling in tilings_for(outputs[0], device):
                check(outputs, device, lambda *_, schedule=MatmulSchedule(tiling, 1): schedule, 5e-3)  # noqa: B008
    if not device.target.matrix_atom:
        y = T.nnet.conv2d(shared(3, 2, 9, 8), shared(35, 2, 3, 3))
        check(batch_normalization_train(y, shared(35), shared(35), "spatial"), device, tolerance=1e-4)


def thread_coarsening(device):
    """Coarsened reductions, temporaries that lie side by side, and transposes in patches."""
    override(coarsening, _LEAST_ELEMENTS=0, CACHED=0)
    override(memory, _ALIGNMENT=64, _LEAST_REST=64, _MOST_LEFT=2)
    override(Group, takes_whole_rows=lambda *_: False)
    x, w = shared(3, 6, 10, 4).dimshuffle(0, 3, 1, 2), shared(4, 1, 3, 3)
    y, *_ = batch_normalization_train(
        T.nnet.conv2d(x, w, border_mode="half", num_groups=4), shared(4), shared(4), "spatial"
    )
    check(
        with_gradients(pool_2d(y, (3, 3), True, (2, 2), (1, 1)), w) + [shared(8, 12, 3, 3).dimshuffle(2, 3, 1, 0)],
        device,
    )


def random_graphs(device):
    for first, calls, count in ((0, 1, 20), (20, 1, 20), (40, 4, 5), (45, 4, 5)):
        kind = Kind(calls, float64=device.target.float64)
        assert not (found := disagreements([Graph(seed, kind) for seed in range(first, first + count)], device)), found


def overrun(device):
    """A fault on purpose, to show that one would be reported."""
    from symcl.codegen.emit import block

    override(block.Block, _test=lambda *_: "1")
    check([T.pad(shared(5), [(0, 1)])[:-1], T.pad(shared(7), [(1, 0)]) * 0], device)


if __name__ == "__main__":
    assert symcl.get_device().info.kind == "simulator"
    symcl.config.floatX = "float32"
    override(sizes, _STATIC_PLANS=1)
    # The pool rounds sizes up, which would hide a short overrun.
    override(BufferPool, allocate=lambda pool, nbytes, may_reclaim=True: pool.allocate_unpooled(nbytes))
    TARGETS["emulation"] = replace(TARGETS["gpu"], matrix_atom="emulation", max_group_size=512, local_memory=2**18)
    globals()[sys.argv[1]](device_for(sys.argv[2]))
    print(*sorted(used))
