"""The table of matrix instructions (atoms).

To add one, write a record in `ATOMS`, and in `codegen/matmul/atoms/` a file of the macros that `interface.cl.j2`
describes. A device uses the first available atom that passes `linker/autotune/atom_check.py`.

Any atom can run the async-copy kernel on 16-bit operands, and float32 matmuls do without it unless it has TF32. The
TF32 kernels fill the instructions' registers themselves, so those need NVIDIA's layout.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from symcl.graph.shapes.integers import Integer
from symcl.opt.target import RETARGET_OPTION, Target

WARPGROUP_M = 64  # the rows of results that a warpgroup owns. Its sub-groups are stacked along M.


@dataclass(frozen=True)
class AccumulatorLayout:
    """The places of one instruction's M x N results in the registers of a sub-group."""

    m: int
    n: int
    lanes: int  # the work-items of a sub-group
    position: Callable[[Integer, Integer], tuple[Integer, Integer]]  # the row and column in a lane's register

    def __post_init__(self) -> None:
        if WARPGROUP_M % self.m or WARPGROUP_M % self.n or self.warpgroup_size not in (128, 256):
            raise ValueError(f"Instructions must tile {WARPGROUP_M} x {WARPGROUP_M} results with 128 or 256 lanes.")
        held = [self.position(lane, register) for lane in range(self.lanes) for register in range(self.registers)]
        if set(held) != {(row, column) for row in range(self.m) for column in range(self.n)}:
            raise ValueError(f"The registers must hold each of the {self.m} x {self.n} results once.")

    @property
    def registers(self) -> int:
        """The results that each lane holds."""
        return self.m * self.n // self.lanes

    @property
    def warpgroup_size(self) -> int:
        """The work-items of a warpgroup."""
        return WARPGROUP_M // self.m * self.lanes

    def position_in_tile(self, item: Integer, accumulator: Integer) -> tuple[Integer, Integer]:
        """The row and column of a work-item's accumulator. It has `registers` for each instruction along N, in turn."""
        row, column = self.position(item % self.lanes, accumulator % self.registers)
        return item // self.lanes * self.m + row, accumulator // self.registers * self.n + column


NVIDIA_LAYOUT = AccumulatorLayout(16, 8, 32, lambda lane, n: (lane // 4 + n // 2 * 8, lane % 4 * 2 + n % 2))


@dataclass(frozen=True, eq=False)
class Atom:
    """One family of matrix instructions, which accumulate in float32."""

    name: str  # `Target.matrix_atom`; tuning results store it
    template: str  # the file of its macros
    is_available: Callable[[Target], bool]
    formats: Mapping[str, str]  # the macros' name for each dtype that operands may have in memory; float32 is for TF32
    layout: AccumulatorLayout
    fmas_per_clock: int  # of a compute unit, in TF32, or half of those in 16 bits
    unit_registers: int  # of 32 bits, in a compute unit
    unit_local_memory: int  # the bytes in a compute unit
    is_unit_exact: bool = False  # those two hold for every such device, so a kernel may count on its occupancy
    group_local_memory: int | None = None  # what a work-group may take, where the driver reports less
    gains_from_3xtf32: Callable[[Target], bool] = lambda target: False  # whether it beats plain float32
    is_asynchronous: bool = False  # warpgroups then drift apart, and one's staging hides behind another's MMAs
    options: tuple[str, ...] = ()  # for the driver's compiler

    def __post_init__(self) -> None:
        if self.has_tf32 and not self.has_nvidia_layout:
            raise ValueError(f"The TF32 kernels need NVIDIA's layout. Leave float32 out of {self.name}'s formats.")

    @property
    def has_tf32(self) -> bool:
        """Whether it takes float32 operands."""
        return "float32" in self.formats

    @property
    def has_nvidia_layout(self) -> bool:
        """Whether it has the layout for which the kernels have tuned code."""
        return self.layout is NVIDIA_LAYOUT

    def occupancy(self, group_size: int, registers: int, local_memory: int) -> int:
        """How many work-groups with these needs a compute unit runs at once."""
        return max(min(self.unit_local_memory // local_memory, self.unit_registers // (group_size * registers)), 1)

    def local_memory_limit(self, target: Target) -> int:
        """The bytes of local memory that a work-group may take."""
        return self.group_local_memory or target.local_memory


_PTX_FORMATS = {"float32": "tf32", "float16": "f16", "bfloat16": "bf16"}

ATOMS = {
    atom.name: atom
    for atom in (
        Atom(
            "wgmma",
            "wgmma.cl.j2",
            is_available=lambda target: target.nvidia_capability == (9, 0),
            formats=_PTX_FORMATS,
            layout=NVIDIA_LAYOUT,
            fmas_per_clock=1024,
            unit_registers=65536,
            unit_local_memory=227 * 1024,
            is_unit_exact=True,
            group_local_memory=227 * 1024,
            gains_from_3xtf32=lambda target: True,
            is_asynchronous=True,
            options=(RETARGET_OPTION,),
        ),
        Atom(
            "mma",
            "mma.cl.j2",
            is_available=lambda target: (target.nvidia_capability or (0, 0)) >= (8, 0),
            formats=_PTX_FORMATS,
            layout=NVIDIA_LAYOUT,
            fmas_per_clock=400,
            unit_registers=65536,
            unit_local_memory=65536,
            # Consumer cards run TF32 no faster than float32.
            gains_from_3xtf32=lambda target: target.nvidia_capability in ((8, 0), (9, 0), (10, 0)),
        ),
        # NVIDIA's instructions in plain OpenCL C, which tests ask for by name and run on any device.
        Atom(
            "emulation",
            "emulation.cl.j2",
            is_available=lambda target: False,
            formats=_PTX_FORMATS,
            layout=NVIDIA_LAYOUT,
            fmas_per_clock=10**6,
            unit_registers=65536,
            unit_local_memory=65536,
            is_unit_exact=True,
            gains_from_3xtf32=lambda target: True,
        ),
    )
}


def atoms_for(target: Target) -> list[Atom]:
    """The instructions that the device should have, best first."""
    return [atom for atom in ATOMS.values() if atom.is_available(target)]


def has_format(target: Target, dtype: str) -> bool:
    """Whether the target uses matrix instructions that take operands of this dtype."""
    return bool(target.matrix_atom) and dtype in ATOMS[target.matrix_atom].formats
