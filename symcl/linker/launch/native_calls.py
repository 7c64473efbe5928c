"""Makes a table of calls to C functions in one go, with no Python in between.

That takes a loop in machine code, since users need no C compiler. There is one for Linux on x86-64.
"""

import ctypes
import functools
import mmap
import platform
import sys
from collections.abc import Callable
from typing import NamedTuple

WORDS = 10  # in a row of 64-bit words: a function's address, and nine integer arguments

# int loop(uint64_t *row): stops at a row with no function and returns 0, or at a call that returns anything else.
_X86_64 = bytes.fromhex(
    "f3 0f 1e fa"  #       endbr64
    "53"  #                push rbx
    "48 89 fb"  #          mov  rbx, rdi
    "48 8b 03"  #    next: mov  rax, [rbx]
    "48 85 c0"  #          test rax, rax
    "74 30"  #             jz   done
    "50"  #                push rax          ; keeps the stack aligned
    "ff 73 48"  #          push [rbx + 72]
    "ff 73 40"  #          push [rbx + 64]
    "ff 73 38"  #          push [rbx + 56]
    "48 8b 7b 08"  #       mov  rdi, [rbx + 8]
    "48 8b 73 10"  #       mov  rsi, [rbx + 16]
    "48 8b 53 18"  #       mov  rdx, [rbx + 24]
    "48 8b 4b 20"  #       mov  rcx, [rbx + 32]
    "4c 8b 43 28"  #       mov  r8,  [rbx + 40]
    "4c 8b 4b 30"  #       mov  r9,  [rbx + 48]
    "ff d0"  #             call rax
    "48 83 c4 20"  #       add  rsp, 32
    "48 83 c3 50"  #       add  rbx, 80
    "85 c0"  #             test eax, eax
    "74 c8"  #             jz   next
    "5b"  #          done: pop  rbx
    "c3"  #                ret
)


class Loop(NamedTuple):
    """`run` takes the address of a table's first row, and keeps the GIL."""

    run: Callable[[int], int]
    page: mmap.mmap


@functools.cache
def loop() -> Loop | None:
    """The loop, unless this is another kind of machine or the system forbids making code."""
    if (sys.platform, platform.machine(), ctypes.sizeof(ctypes.c_void_p)) != ("linux", "x86_64", 8):
        return None
    page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
    page.write(_X86_64)
    address = ctypes.addressof(ctypes.c_char.from_buffer(page))
    protect = ctypes.CDLL(None).mprotect
    if protect(ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE), mmap.PROT_READ | mmap.PROT_EXEC):
        return None
    return Loop(ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(address), page)
