"""Heuristics: one record for each family of devices, with every choice of method that depends on the family.

`Target` holds what a device reports, and these records what suits it. Passes and generators read a field here, and
never ask what kind of device they have.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from symcl.opt.target import Target


@dataclass(frozen=True)
class Heuristics:
    """The methods and thresholds that suit one family of devices."""

    # How kernels are written
    serial_work_groups: bool  # a work-group is one work-item with a loop, so it needs no barrier or local memory
    explicit_vectors: bool  # arithmetic is on vector types; otherwise only loads and stores are, and they are aligned
    branchless_masks: bool  # tests are joined by &, since && would branch and hold up the loads
    own_transcendentals: bool  # ours serve for exp, log and their kin, being faster than the driver's
    avoids_ptxas_faults: bool  # see `codegen/emit/ptxas.py`
    has_prefetcher: bool  # a transposing map follows a few lines at once; otherwise work-items cover patches
    has_fast_float64: bool  # fast enough to accumulate float32 sums in; most GPUs are 32 or 64 times slower in it

    # Reductions, scans and sorts
    least_elements_to_split: int  # of a reduction, for a second kernel to pay
    fuses_reduction_epilogues: bool
    coarsens_reductions: bool
    scan_lines_per_unit: int  # with fewer lines than this for each compute unit, a prefix scan cuts them into runs
    comparisons_for_launch: int  # of keys, that a compute unit makes in about the time of one more launch

    # Matmuls and convolutions
    packs_matmuls: bool  # the right operand is packed into panels; otherwise tiles go through local memory
    tunes_matmuls: bool  # they have schedules for the autotuner to choose among
    portable_matmul_options: tuple[str, ...]  # for the driver's compiler
    multiplies_narrow_floats: bool  # 16-bit operands are loaded as they are, rather than from a widened copy
    pads_images: bool  # a convolution reads a copy with a border, as a test for each load would be slow
    winograd_least_tiles: int
    winograd_least_channels: int
    transposes_for_3xtf32: bool  # a large left operand that runs across K is copied first

    # Launches and memory
    fuses_horizontally: bool
    packs_temporaries: bool  # small ones lie side by side in a large buffer


CPU = Heuristics(
    serial_work_groups=True,
    explicit_vectors=True,
    branchless_masks=False,
    own_transcendentals=True,
    avoids_ptxas_faults=False,
    has_prefetcher=True,
    has_fast_float64=True,
    least_elements_to_split=2**16,
    fuses_reduction_epilogues=False,
    coarsens_reductions=False,
    scan_lines_per_unit=0,
    comparisons_for_launch=2**16,
    packs_matmuls=True,
    tunes_matmuls=False,
    portable_matmul_options=(),
    multiplies_narrow_floats=False,
    pads_images=True,
    winograd_least_tiles=64,
    winograd_least_channels=32,
    transposes_for_3xtf32=False,
    fuses_horizontally=False,
    packs_temporaries=False,
)
# For a GPU of any vendor, so it keeps clear of all their faults.
GPU = Heuristics(
    serial_work_groups=False,
    explicit_vectors=False,
    branchless_masks=True,
    own_transcendentals=False,
    avoids_ptxas_faults=True,
    has_prefetcher=False,
    has_fast_float64=False,
    least_elements_to_split=2**17,
    fuses_reduction_epilogues=True,
    coarsens_reductions=True,
    scan_lines_per_unit=256,
    comparisons_for_launch=2**17,
    packs_matmuls=False,
    tunes_matmuls=True,
    portable_matmul_options=(),
    multiplies_narrow_floats=True,
    pads_images=False,
    winograd_least_tiles=192,
    winograd_least_channels=32,
    transposes_for_3xtf32=False,
    fuses_horizontally=True,
    packs_temporaries=True,
)
AMD = replace(GPU, avoids_ptxas_faults=False)
# With this many registers each, two of the largest work-groups fit a compute unit.
NVIDIA = replace(GPU, portable_matmul_options=("-cl-nv-maxrregcount=128",))
# Its direct convolutions are so fast that Winograd's transforms pay only for wide layers. Its 3xTF32 matmul is a tenth
# slower if the left operand runs across K. Both come from wgmma, so a stage that does without has NVIDIA's record.
HOPPER = replace(NVIDIA, winograd_least_channels=128, transposes_for_3xtf32=True)


def heuristics_for(target: "Target") -> Heuristics:
    """The record of a device's family."""
    if target.is_cpu:
        return CPU
    if target.nvidia_capability:
        return HOPPER if target.matrix_atom == "wgmma" else NVIDIA
    return AMD if target.amd_architecture else GPU
