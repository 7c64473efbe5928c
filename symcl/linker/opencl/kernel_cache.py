"""The cache by kernel: each comes from any program that was built with it, and only the rest are compiled."""

import logging
from collections.abc import Mapping, Sequence

from symcl.codegen.emit.sources import KernelSource, joined
from symcl.linker.cache import ProgramContents, disk_cache
from symcl.linker.opencl.device import OpenCLDevice
from symcl.linker.opencl.parallel_builds import build_all, into_programs
from symcl.linker.opencl.programs import Program

_logger = logging.getLogger("symcl.build")
# A driver loads a whole program. PoCL takes about 1 ms and some files for each kernel, where compiling takes 250 ms.
_MOST_LOADED_PER_USED = 64


def _worth_loading(wanted: Mapping[str, KernelSource]) -> list[tuple[ProgramContents, list[str]]]:
    """A few programs on disk that hold many of the kernels and little else, each with the keys that it is for."""
    cache, missing, chosen = disk_cache(), set(wanted), []
    holders = cache.holders(missing)
    while holders := [x for x in holders if len(x.wanted & missing) * _MOST_LOADED_PER_USED >= x.kernels]:
        best = max(holders, key=lambda x: (len(x.wanted & missing), -x.kernels, x.key))
        holders.remove(best)
        # The index has no digest, so it is believed only as far as the program's own list bears it out.
        if (contents := cache.load_contents(best.key)) and (keys := [k for k in contents.kernels if k in missing]):
            chosen.append((contents, keys))
            missing.difference_update(keys)
    return chosen


def programs_for(device: OpenCLDevice, kernels: Sequence[KernelSource]) -> list[Program]:
    """For each kernel, a program that has it. Raises BuildError."""
    device.check_process()
    builder = device._builder
    keys = {kernel.name: builder.key_of(kernel.digest, kernel.options + device._options) for kernel in kernels}
    found = builder.in_memory(keys.values())
    missing = {keys[kernel.name]: kernel for kernel in kernels if keys[kernel.name] not in found}
    stored = _worth_loading(missing) if missing else []
    builds = [(contents.source, missing[used[0]].options, len(contents.kernels)) for contents, used in stored]
    for _, used in stored:
        for key in used:
            del missing[key]
    if len(missing) < len(kernels):
        on_disk = len(kernels) - len(found) - len(missing)
        _logger.info("Kernels: %d in memory, %d on disk, %d new", len(found), on_disk, len(missing))
    new = []
    for batch in into_programs(device, list(missing.values())):
        new.append(ProgramContents(joined(batch), [keys[kernel.name] for kernel in batch]))
        builds.append((new[-1].source, batch[0].options, len(batch)))
    programs = build_all(device, builds)
    for number, (program, contents) in enumerate(zip(programs, [x for x, _ in stored] + new, strict=True)):
        builder.note_kernels(program, contents.kernels, is_new=number >= len(stored))
        found = dict.fromkeys(contents.kernels, program) | found
    return [found[keys[kernel.name]] for kernel in kernels]
