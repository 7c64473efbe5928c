"""The descriptions of matmuls and of their schedules that the autotune database stores.

Every key and every `kind` here is part of the stored format, and must stay, whatever the code calls the thing.
"""

from typing import NamedTuple, TypeAlias, TypedDict

from symcl.codegen.matmul.async_copy import AsyncCopyTiling, SwappedAsyncCopyTiling
from symcl.codegen.matmul.portable import PortableTiling
from symcl.codegen.matmul.register_staged import RegisterStagedTiling
from symcl.codegen.matmul.schedules import MatmulSchedule
from symcl.codegen.matmul.tiling import Tiling
from symcl.codegen.matmul.writer import MatmulWriter
from symcl.graph.shapes.integers import Integer, Shape
from symcl.opt.ir.strides import stride_estimate
from symcl.opt.ir.tensors import address_of, reduction_axes
from symcl.opt.ir.values import Value, reads


class StoredTiling(NamedTuple):
    """The stored names of one kind of tiling. They cover whatever changes its kernel, and not its cost model."""

    kind: str
    attributes: dict[str, str]  # by stored key


STORED_TILINGS: dict[type[Tiling], StoredTiling] = {
    PortableTiling: StoredTiling(
        "Tiling",
        {
            "rows": "block_m",
            "columns": "block_n",
            "depth": "block_k",
            "item_rows": "item_m",
            "item_columns": "item_n",
            "slices": "k_slices",
        },
    ),
    RegisterStagedTiling: StoredTiling(
        "FragmentTiling",
        {"atom": "atom_name", "teams": "warpgroups", "columns": "block_n", "splits": "is_3xtf32"},
    ),
    AsyncCopyTiling: StoredTiling(
        "CopiedTiling",
        {"atom": "atom_name", "teams": "warpgroups", "columns": "block_n", "buffers": "stages", "dtype": "dtype"},
    ),
    SwappedAsyncCopyTiling: StoredTiling(
        "TurnedTiling",
        {"atom": "atom_name", "teams": "warpgroups", "rows": "block_m", "buffers": "stages", "dtype": "dtype"},
    ),
}
SPLIT_K_KEY = "parts"
# The stored names of atoms and dtypes, where they differ from the code's.
STORED_VALUES = {"emulation": "stand_in", "bfloat16": "uint16"}

ScheduleDescription: TypeAlias = dict[str, str | int]


class ArrayDescription(TypedDict):
    """An array's dtype, and its stride along each axis of the batch, M, N and K."""

    dtype: str
    strides: list[int]


class ReadDescription(ArrayDescription):
    """An array that an operand reads."""

    padded: bool


class ProblemDescription(TypedDict):
    """A matmul's key in the autotune database: all that its speed depends on, apart from its epilogue.

    The extents leave out axes of length 1.
    """

    batch: list[int]
    rows: list[int]  # M
    columns: list[int]  # N
    depth: list[int]  # K
    fixed: bool  # no extent is symbolic
    left: list[ReadDescription]
    right: list[ReadDescription]
    result: ArrayDescription
    precision: str
    atom: str


def _stored(name: str) -> str:
    return STORED_VALUES.get(name, name)


def describe_problem(writer: MatmulWriter) -> ProblemDescription:
    """A matmul as it is stored."""
    matmul, setting = writer.matmul, writer.setting
    axes = (*matmul.batch_axes, *matmul.m_axes, *matmul.n_axes)
    indices = [*(matmul.axes[axis] for axis in axes), *reduction_axes(matmul.reduction_shape)]

    def estimates(extents: Shape) -> list[int]:
        return [setting.estimate(n) for n in extents if n != 1]

    def strides(address: Integer) -> list[int]:
        return [stride_estimate(address, index, setting) for index in indices if index != 0]

    def operand(value: Value) -> list[ReadDescription]:
        return [
            {"dtype": _stored(r.dtype), "strides": strides(address_of(r)), "padded": bool(r.mask)}
            for r in reads([value])
        ]

    return {
        "batch": estimates(matmul.extents(matmul.batch_axes)),
        "rows": estimates(matmul.extents(matmul.m_axes)),
        "columns": estimates(matmul.extents(matmul.n_axes)),
        "depth": estimates(matmul.reduction_shape),
        "fixed": all(isinstance(n, int) for n in (*matmul.extents(axes), *matmul.reduction_shape)),
        "left": operand(matmul.left),
        "right": operand(matmul.right),
        "result": {"dtype": matmul.dtype, "strides": strides(matmul.address(matmul.axes))},
        "precision": setting.target.matmul_precision,
        "atom": _stored(setting.target.matrix_atom),
    }


def describe_schedule(schedule: MatmulSchedule) -> ScheduleDescription:
    """A schedule as it is stored."""
    kind, attributes = STORED_TILINGS[type(schedule.tiling)]
    values = {key: getattr(schedule.tiling, attribute) for key, attribute in attributes.items()}
    values = {key: STORED_VALUES.get(value, value) for key, value in values.items()}
    return {"kind": kind, **values, SPLIT_K_KEY: schedule.split_k}
