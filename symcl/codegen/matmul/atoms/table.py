"""The table of matrix instructions (atoms). To add one, write a record in `ATOMS` and a template of macros here.

A device uses the first atom that `atoms_for` offers and that passes `linker/autotune/atom_check.py`. The emulation,
`emulation.cl.j2`, is all the macros in plain OpenCL C: the reference for a new atom, and what tests run on any device.

All atoms share one lane layout. A warpgroup of 128 work-items owns 64 rows of results, and each sub-group of 32 owns
16 of them. Lane `4 * g + t` holds row `g + 8 * i`, column `8 * j + 2 * t + c` in accumulator `4 * j + 2 * i + c`. A row
of a local tile is 128 bytes, whose 16-byte pieces are swizzled: piece `p` of row `r` lies at `p ^ r % 8`.

The template sees `tiling` and `mainloop`, and defines these macros, which may be empty. A step is four instructions.

For both kernels:
    alignment_offset(pointer)   The bytes to skip, so that the tiles are aligned as the instructions need.
    declare_scratch()           Any local memory that `mma_from_registers` needs.
    mma_from_registers(b, acc, terms, accumulates, first=0, end=4)
                                Start instructions `first` to `end` of a TF32 step into `acc`, from zero unless it
                                `accumulates`. Each term is an array of A's fragments with an offset into the tile `b`.
    wait_mma(acc, pending)      Wait until at most `pending` of the multiplications that were started are unfinished.

For the register-staged kernel:
    declare_barriers(), init_barriers()
    arrive(count)               Signal that this work-item has stored its part of the `count`th tile of B.
    wait(count)                 Wait until all work-items have.

For the async-copy kernel:
    copy_async(target, buffer, address, is_valid)
                                Start a copy of 16 bytes to local memory, or of zeros where it is not valid.
    commit_copies()             Close a batch of copies.
    wait_copies(pending)        Wait until at most `pending` batches are unfinished.
    mma_from_local(a, b)        Start a step on two local tiles of `tiling.format`, into the array `acc`.
"""

from dataclasses import dataclass

from symcl.opt.ir.matmul import BFLOAT16_BITS
from symcl.opt.target import RETARGET_OPTION, Target

WARPGROUP_SIZE, WARPGROUP_M = 128, 64
BLOCK_K_BYTES = 128  # a row of a local tile
# PTX's name for the operands' type, by their dtype in memory. The lowering passes bfloat16 as its bits.
OPERAND_FORMATS = {"float32": "tf32", "float16": "f16", BFLOAT16_BITS: "bf16"}
_REGISTERS = 65536  # in a compute unit


@dataclass(frozen=True)
class Atom:
    """One family of matrix instructions."""

    name: str  # `Target.matrix_atom`; tuning results store it
    template: str  # the file of its macros, in this folder
    capabilities: tuple[tuple[int, int], tuple[int, int]] | None  # the first and last NVIDIA generations that have it
    fmas_per_clock: int  # of a compute unit, in TF32
    is_asynchronous: bool = False  # warpgroups then drift apart, and one's staging hides behind another's MMAs
    local_memory: int | None = None  # what the hardware has, where the driver reports less
    options: tuple[str, ...] = ()  # for the driver's compiler

    def occupancy(self, group_size: int, registers: int, local_memory: int) -> int:
        """How many work-groups with these needs a compute unit runs at once."""
        return max(min((self.local_memory or 65536) // local_memory, _REGISTERS // (group_size * registers)), 1)

    def local_memory_limit(self, target: Target) -> int:
        """The bytes of local memory that a work-group may take."""
        return self.local_memory or target.local_memory

    def gains_from_3xtf32(self, target: Target) -> bool:
        """Whether 3xTF32 beats plain float32. Consumer cards run TF32 no faster than float32."""
        return target.nvidia_capability in (None, (8, 0), (9, 0), (10, 0))


ATOMS = {
    atom.name: atom
    for atom in (
        Atom(
            "wgmma",
            "wgmma.cl.j2",
            capabilities=((9, 0), (9, 0)),
            fmas_per_clock=1024,
            is_asynchronous=True,
            local_memory=227 * 1024,
            options=(RETARGET_OPTION,),
        ),
        Atom("mma", "mma.cl.j2", capabilities=((8, 0), (99, 0)), fmas_per_clock=400),
        Atom("stand_in", "emulation.cl.j2", capabilities=None, fmas_per_clock=10**6),
    )
}


def atoms_for(target: Target) -> list[Atom]:
    """The instructions that the device should have, best first."""
    generation = target.nvidia_capability
    return [
        a
        for a in ATOMS.values()
        if generation and a.capabilities and a.capabilities[0] <= generation <= a.capabilities[1]
    ]
