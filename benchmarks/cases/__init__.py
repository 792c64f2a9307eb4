"""Every case, by name."""

from . import goodput, recovery, size, speed

CASES = {case.name: case for module in (recovery, speed, size, goodput) for case in module.CASES}
