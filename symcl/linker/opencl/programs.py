"""OpenCL programs, and their builder with its caches in memory and on disk."""

import contextlib
import hashlib
import logging
import tempfile
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from weakref import WeakValueDictionary

from symcl.configuration import config
from symcl.errors import BuildError, DeviceError
from symcl.linker.cache import ProgramContents, disk_cache
from symcl.linker.opencl import driver, health
from symcl.linker.opencl.bindings import kernels, library
from symcl.linker.opencl.bindings.handles import DeviceEvent, DeviceKernel, Handle, ProgramHandle
from symcl.linker.opencl.driver import DeviceInfo
from symcl.linker.opencl.workarounds import nvidia_sm90a, pocl_programs

_logger = logging.getLogger("symcl.build")
MAX_PROGRAMS_IN_MEMORY = 128
_MAX_SAVED_SOURCES = 20


def save_source(source: str) -> str:
    """Write the source of a failed program to a file, and return a sentence that says where."""
    data = source.encode(errors="replace")
    with contextlib.suppress(OSError):
        folder = Path(config.base_compiledir) / "failed"
        folder.mkdir(parents=True, exist_ok=True)
        for old in sorted(folder.glob("*.cl"), key=lambda file: -file.stat().st_mtime)[_MAX_SAVED_SOURCES - 1 :]:
            old.unlink()
        path = folder / f"{hashlib.sha256(data).hexdigest()[:16]}.cl"
        path.write_bytes(data)
        return f"The source is saved in {path}"
    with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(prefix="symcl-", suffix=".cl", delete=False) as file:
        file.write(data)
        file.flush()
        return f"The source is saved in {file.name}"
    return f"The source could not be saved. It is:\n{source}"


class Program:
    """A built OpenCL program."""

    def __init__(self, builder: "ProgramBuilder", key: str, source: str, handle: ProgramHandle) -> None:
        self.source = source
        self.handle = handle
        self._builder = builder
        self._key = key
        self._folder: Path | None = None  # where PoCL keeps its files

    def new_kernel(self, name: str) -> DeviceKernel:
        """A new kernel object, whose arguments nobody else sets."""
        try:
            return kernels.new_kernel(self.handle, name, self._builder.has_native_kernels)
        except (driver.pyopencl().Error, kernels.StatusError) as error:
            raise BuildError(
                f"{self._builder.info} cannot load the kernel {name}: {error}\n{save_source(self.source)}"
            ) from None

    def launched(self, events: Iterable[DeviceEvent]) -> None:
        """Wait for the first launches of this program's kernels, and raise DeviceError if one failed.

        Some drivers finish compiling at the first launch, and report a failure only on that launch's event.
        """
        for event in events:
            try:
                self._builder.wait(event)
            except DeviceError as error:
                self._builder.forget(self._key)
                raise DeviceError(f"A kernel did not run. {error}\n{save_source(self.source)}") from None


def keep_loaded(kernels: Sequence[tuple[Program, str]]) -> None:
    """Tell the driver's workarounds of kernels, each by its program and name, that will run together many times."""
    pocl_programs.hold([(program._folder, name) for program, name in kernels if program._folder])


class ProgramBuilder:
    """The compiler of one device's programs, with an LRU cache in memory over the disk cache."""

    def __init__(self, info: DeviceInfo, context: Handle, wait: Callable[[DeviceEvent], None]) -> None:
        self._cl = cl = driver.pyopencl()
        self.info = info
        self.wait = wait
        self.builds_from_source = 0
        # A simulator may have put a library of its own in place of the ICD loader that the extension calls.
        self.has_native_kernels = info.kind != "simulator" and kernels.extension_problem() is None
        self._context = context
        self._programs: OrderedDict[str, Program] = OrderedDict()
        self._holders: WeakValueDictionary[str, Program] = WeakValueDictionary()  # by the key of each kernel
        self._lock = threading.RLock()
        exact = info.handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = ("-cl-fp32-correctly-rounded-divide-sqrt",) if exact else ()

    def _flags_and_key(self, source: str, options: tuple[str, ...]) -> tuple[str, str]:
        flags = " ".join((*self._options, *options))
        return flags, hashlib.sha256("\0".join((self.info.identity, flags, source)).encode()).hexdigest()

    def key_of(self, source: str, options: tuple[str, ...]) -> str:
        """What identifies the binary of a source, or of its digest, on this device and driver."""
        return self._flags_and_key(source, options)[1]

    def in_memory(self, kernels: Iterable[str]) -> dict[str, Program]:
        """Those of the kernels' keys that a program in memory has, each with that program."""
        with self._lock:
            found = {key: program for key in kernels if (program := self._holders.get(key))}
            for key in self._programs.keys() & {program._key for program in found.values()}:
                self._programs.move_to_end(key)
        return found

    def note_kernels(self, program: Program, kernels: list[str], is_new: bool) -> None:
        """Record the keys of a program's kernels in memory, and on disk if it `is_new` to the index there."""
        with self._lock:
            self._holders.update(dict.fromkeys(kernels, program))
        if is_new:
            disk_cache().store_contents(program._key, ProgramContents(program.source, kernels))

    def has_built(self, source: str, options: tuple[str, ...]) -> bool:
        """Whether a cache has the program."""
        key = self.key_of(source, options)
        return key in self._programs or disk_cache().has(key)

    def build(self, source: str, options: tuple[str, ...], kernel_count: int) -> Program:
        """The program for this source, from the first place that has it."""
        flags, key = self._flags_and_key(source, options)
        with self._lock:
            if key in self._programs:
                self._programs.move_to_end(key)
                _logger.info("Found the program %.12s for %s in memory", key, self.info.name)
                return self._programs[key]
        with pocl_programs.building(source, kernel_count) if self.info.is_pocl else contextlib.nullcontext():
            handle, binary = self._load(key, flags) or self._compile(key, source, flags)  # threads may build at once
            program = Program(self, key, source, handle)
            if self.info.is_pocl:
                program._folder = pocl_programs.adopt(program, handle, binary)
        with self._lock:
            self._programs[key] = program
            if len(self._programs) > MAX_PROGRAMS_IN_MEMORY:
                self._programs.popitem(last=False)
            return program

    def forget(self, key: str) -> None:
        """Drop a program from both caches."""
        with self._lock:
            self._programs.pop(key, None)
            for kernel in [kernel for kernel, program in self._holders.items() if program._key == key]:
                del self._holders[kernel]
        disk_cache().discard(key)

    def _from_binary(self, binary: bytes) -> ProgramHandle:
        return library.private_api().new_program(self._context, [self.info.handle], [binary])

    def _build(self, handle: ProgramHandle, flags: str) -> None:
        library.private_api().build_program(handle, nvidia_sm90a.driver_options(flags), [self.info.handle])

    def _binary_of(self, handle: ProgramHandle) -> bytes:
        if self.info.is_pocl and pocl_programs.leaks_kernels(self.info.handle.driver_version):
            return pocl_programs.binary_of(handle, self._context, self.info.handle, self.has_native_kernels)
        return bytes(handle.get_info(self._cl.program_info.BINARIES)[0])

    def _load(self, key: str, flags: str) -> tuple[ProgramHandle, bytes] | None:
        binary = disk_cache().load(key)
        if binary is None:
            return None
        try:
            handle = self._from_binary(binary)
            self._build(handle, flags)
        except self._cl.Error as error:
            _logger.info("%s refused the cached program %.12s: %s", self.info.name, key, error)
            return None
        _logger.info("Loaded the program %.12s for %s from the cache", key, self.info.name)
        return handle, binary

    def _compile(self, key: str, source: str, flags: str) -> tuple[ProgramHandle, bytes]:
        cl, info, start = self._cl, self.info, time.perf_counter()
        handle = None
        try:
            handle = library.private_api().new_program(self._context, source)
            self._build(handle, flags)
            if nvidia_sm90a.is_requested(flags):
                handle = self._from_binary(nvidia_sm90a.retargeted(self._binary_of(handle)))
                self._build(handle, flags)
        except cl.Error as error:
            log = ""
            with contextlib.suppress(cl.Error, UnicodeDecodeError):
                log = handle.get_build_info(info.handle, cl.program_build_info.LOG).strip() if handle else ""
            lines = [f"{info} could not build a program with the options {flags!r}: {error}", health.remedy(log)]
            lines += [f"The driver's log:\n{log or '(empty)'}", save_source(source)]
            raise BuildError("\n".join(filter(None, lines))) from None
        self.builds_from_source += 1
        binary = b""
        with contextlib.suppress(cl.Error, kernels.StatusError):
            if binary := self._binary_of(handle):
                disk_cache().store(key, info.identity, info.model, binary)
        _logger.info("Built the program %.12s for %s in %.2f s", key, info.name, time.perf_counter() - start)
        return handle, binary
