"""Lets temporaries that are never alive together share a buffer."""

from collections.abc import Collection, Sequence

import numpy as np

from symcl.codegen.kernel import Kernel
from symcl.opt.tensors import Setting, Tensor


def assign_buffers(kernels: Sequence[Kernel], results: Collection[Tensor], setting: Setting) -> list[list[Tensor]]:
    """For each buffer, the temporaries that take turns in it. No kernel writes a buffer that it also reads.

    The largest are placed first, so that no buffer ever has to grow. Each takes the shortest idle spell that it fits.
    """
    last_use = {x: number for number, kernel in enumerate(kernels) for x in kernel.arguments if isinstance(x, Tensor)}
    repeated = {x for kernel in kernels if not kernel.runs_once for x in kernel.arguments}
    last_use |= {x: len(kernels) - 1 for kernel in kernels if kernel.runs_once for x in kernel.written if x in repeated}
    lives = [(x, number) for number, kernel in enumerate(kernels) for x in kernel.written if x not in results]
    lives.sort(key=lambda life: -setting.estimate(life[0].nbytes))
    buffers: list[list[Tensor]] = []
    owners: list[list[Tensor]] = []  # the buffer of each spell
    starts, ends = np.zeros((2, 2 * len(lives)), "int32")  # a spell is idle from its start to its end, both included
    for tensor, born in lives:
        count, dies = len(owners), last_use[tensor]
        fitting = np.flatnonzero((starts[:count] <= born) & (dies <= ends[:count]))
        if fitting.size:
            spell = int(fitting[np.argmin(ends[fitting] - starts[fitting])])
        else:
            spell, ends[count] = count, len(kernels)
            buffers.append([])
            owners.append(buffers[-1])
        owners[spell].append(tensor)
        starts[len(owners)], ends[len(owners)], ends[spell] = dies + 1, ends[spell], born - 1
        owners.append(owners[spell])
    return buffers
