"""Random stacks of convolutions with batch normalisation, fused as if they were large, against float64.

The data drift from the first element to the last, so that a part which is lost or weighed wrongly shows.
"""

import os

import numpy as np
import pytest
from support.targets import checked_in_float64, device_for, numbers

import symcl
import symcl.tensor as T
from symcl.codegen.matmul.schedules import MatmulSchedule
from symcl.codegen.reduction import coarsening, epilogues
from symcl.linker.planning import memory
from symcl.opt.lowering import winograd
from symcl.opt.scheduling import checkpointing, fusion
from symcl.opt.scheduling.groups import Group
from symcl.tensor.nnet.bn import batch_normalization_train
from symcl.tensor.signal.pool import pool_2d

pytestmark = pytest.mark.full


@pytest.mark.parametrize("seed", range(int(os.environ.get("SYMCL_TEST_NETWORKS", 6))))
def test_results_and_gradients(seed, monkeypatch):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    is_winograd = pick(True, False)
    monkeypatch.setattr(winograd, "pays", lambda _, filters, output: is_winograd and filters[2:] == (3, 3))
    monkeypatch.setattr(Group, "takes_whole_rows", lambda *_: False)
    monkeypatch.setattr(epilogues, "_MANY_PARTS", pick(2, 256))
    for module, name in ((fusion, "_LEAST_FOR_EPILOGUE"), (coarsening, "_LEAST_ELEMENTS"), (memory, "_LEAST_REST")):
        monkeypatch.setattr(module, name, 1)
    monkeypatch.setattr(coarsening, "CACHED", 100)
    for name, value in {"_LEAST_TOTAL": 0, "_LEAST_BYTES": 0, "_LEAST_WAIT": 4}.items() if seed % 2 else ():
        monkeypatch.setattr(checkpointing, name, value)

    shape = (pick(3, 4, 9), pick(3, 4, 8), pick(5, 8, 10, 13), pick(6, 7, 12))
    arrays, layers, channels = [numbers(*shape) + np.linspace(0, 3, np.prod(shape)).reshape(shape)], [], shape[1]
    for _ in range(pick(2, 3)):
        groups, size = pick(1, 1, 1, channels), pick(1, 3, 3)
        features = channels if groups > 1 else pick(channels, channels, 6, 8, 36)
        stride, pools = pick((1, False), (1, False), (1, False), (2, False), (1, True))
        layers.append((groups, stride, pools, features == channels and stride == 1))
        arrays += [numbers(features, channels // groups, size, size, seed=len(arrays)), 2 + numbers(features) / 4]
        channels = features

    def network(x, *parameters):
        outputs = []
        for (groups, stride, pools, adds), filters, gamma in zip(layers, parameters[::2], parameters[1::2]):
            y = T.nnet.conv2d(x, filters, border_mode="half", subsample=stride, num_groups=groups)
            y, *statistics = batch_normalization_train(y, gamma, gamma - 2, "spatial", 0.1)
            x = T.nnet.softsign(y + x if adds else y)
            x = pool_2d(x, (3, 3), True, (2, 2), (1, 1), "average_inc_pad") if pools else x
            outputs += statistics
        return [*outputs, *symcl.grad((x**3).sum(), list(parameters))]

    def choose(hooks, ranked):
        return MatmulSchedule(pick(*ranked).tiling, pick(1, 1, 1, 2))

    device = device_for(pick("real", "gpu", "gpu", "large_gpu", "small"))
    checked_in_float64(network, arrays, device, choose, 5e-4)
