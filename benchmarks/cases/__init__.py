"""Every case, by name."""

from . import goodput, recovery, size, sparse, speed

CASES = {case.name: case for module in (recovery, speed, size, sparse, goodput) for case in module.CASES}
