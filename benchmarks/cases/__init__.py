"""Every case, by name."""

from . import elastic, goodput, recovery, size, sparse, speed

CASES = {
    case.name: case for module in (recovery, speed, size, sparse, elastic, goodput) for case in module.CASES
}
