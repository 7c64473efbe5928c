"""Matrix instructions as data. Each record names a template file with the macros that the product templates call.

All share one lane layout. A team of 128 work-items owns 64 rows of results, each run of 32 work-items 16 of them.
Lane `4 * g + t` holds, in sums `4 * j + 2 * i + c`, the instruction's row `g + 8 * i` and column `8 * j + 2 * t + c`.
"""

from dataclasses import dataclass

from symcl.opt.target import RETARGET_OPTION, Target

TEAM, TEAM_ROWS = 128, 64
ROW_BYTES = 128  # of depth in one step; a tile's rows are swizzled in pieces of 16 bytes
_REGISTERS = 65536  # in a compute unit


@dataclass(frozen=True)
class Atom:
    """One family of matrix instructions."""

    name: str
    capabilities: tuple[tuple[int, int], tuple[int, int]] | None  # the first and last NVIDIA generations that have it
    speed: int  # TF32 multiply-adds for each clock of a compute unit
    is_asynchronous: bool = False  # teams then drift apart, and one's arithmetic hides behind another's products
    local_memory: int | None = None  # what the hardware has, where the driver reports less
    options: tuple[str, ...] = ()

    def resident(self, items: int, registers: int, local_memory: int) -> int:
        """How many work-groups with these needs a compute unit runs at once."""
        return max(min((self.local_memory or 65536) // local_memory, _REGISTERS // (items * registers)), 1)

    def room(self, target: Target) -> int:
        """The bytes of local memory that a work-group may take."""
        return self.local_memory or target.local_memory

    def splits_float32(self, target: Target) -> bool:
        """Whether three TF32 products beat one in float32. Consumer cards run TF32 no faster than float32."""
        return target.nvidia_capability in (None, (8, 0), (9, 0), (10, 0))


ATOMS = {
    atom.name: atom
    for atom in (
        Atom("wgmma", ((9, 0), (9, 0)), 1024, True, 227 * 1024, (RETARGET_OPTION,)),
        Atom("mma", ((8, 0), (99, 0)), 400),
        Atom("stand_in", None, 10**6),  # plain OpenCL C, to test the indexing anywhere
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
