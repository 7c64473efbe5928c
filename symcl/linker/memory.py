"""Lets temporaries that are never alive together share a buffer."""

from collections.abc import Collection, Sequence

from symcl.codegen.kernel import Kernel
from symcl.opt.tensors import Setting, Tensor


def assign_buffers(kernels: Sequence[Kernel], results: Collection[Tensor], setting: Setting) -> list[list[Tensor]]:
    """For each buffer, the temporaries that take turns in it. No kernel writes a buffer that it also reads."""
    last_use = {x: kernel for kernel in kernels for x in kernel.arguments if isinstance(x, Tensor)}
    buffers: list[list[Tensor]] = []
    sizes: list[int] = []
    home: dict[Tensor, int] = {}
    free: list[int] = []
    for kernel in kernels:
        for tensor in kernel.written:
            if tensor in results:
                continue
            size = setting.estimate(tensor.nbytes)
            # A buffer far too large would be missed by the large tensor that comes next.
            fitting = [number for number in free if size <= sizes[number] <= 4 * size + 4096]
            nearly = [number for number in free if size // 2 <= sizes[number] < size]
            number = min(fitting, key=sizes.__getitem__) if fitting else max(nearly, key=sizes.__getitem__, default=-1)
            if number < 0:
                number = len(buffers)
                buffers.append([])
                sizes.append(0)
            else:
                free.remove(number)
            buffers[number].append(tensor)
            sizes[number], home[tensor] = max(sizes[number], size), number
        free += [home[x] for x in kernel.arguments if isinstance(x, Tensor) and x in home and last_use[x] is kernel]
    return buffers
