"""Sizes of work-groups, and the share of the work that each takes."""

from symcl.graph.shapes.integers import ceiling_divide
from symcl.opt.ir.tensors import Setting

_SERIAL_ELEMENTS = 8192  # that make a serial work-group's start negligible


def power_of_two_above(number: int) -> int:
    """The smallest power of two that is at least the number."""
    return 1 << max(number - 1, 0).bit_length()


def largest_group(setting: Setting, wanted: int = 256) -> int:
    """The largest power of two up to `wanted` that the device allows as a work-group size."""
    return min(wanted, power_of_two_above(setting.target.max_group_size + 1) // 2)


def serial_steps(steps: int, elements_in_step: int, setting: Setting) -> int:
    """How many steps a serial work-group takes: enough to be worth starting, few enough to share the work evenly."""
    return max(_SERIAL_ELEMENTS // elements_in_step, ceiling_divide(steps, 16 * setting.target.compute_units), 1)
