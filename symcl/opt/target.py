"""The target: what the optimiser and the code generator may know about a device."""

from dataclasses import dataclass

from symcl.opt.heuristics import Heuristics, heuristics_for

# NVIDIA's driver compiles for sm_90, which lacks wgmma. With this build option, which is ours, the lines that a kernel
# marks //SM90A are uncommented in the driver's PTX, which is then built again for sm_90a.
RETARGET_OPTION = "-symcl-target=sm_90a"


@dataclass(frozen=True)
class Target:
    """A device's limits as plain data, so that code can be generated with no device present."""

    is_cpu: bool = False
    compute_units: int = 16
    max_group_size: int = 256  # along the first axis, the only one that kernels use
    local_memory: int = 32768
    max_argument_bytes: int = 1024
    max_allocation: int = 2**31
    float64: bool = True
    vector_bytes: int = 16  # a CPU's SIMD register, or a GPU's widest load
    nvidia_capability: tuple[int, int] | None = None
    amd_architecture: str = ""  # such as "gfx1100"
    matrix_atom: str = ""  # the matrix instructions that passed their check on the device, if any may be used
    matmul_precision: str = "float32"

    @property
    def heuristics(self) -> Heuristics:
        """The methods and thresholds that suit its family."""
        return heuristics_for(self)

    @property
    def has_wide_vectors(self) -> bool:
        """Whether a CPU has AVX-512, with 32 vector registers where others have 16."""
        return self.vector_bytes >= 64
