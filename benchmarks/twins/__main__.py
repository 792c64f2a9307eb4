"""`python -m benchmarks.twins`: lists the seeded scripts that end otherwise than on stock."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from ..machine import quiet_tensorflow


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.twins", description=__doc__)
    parser.add_argument("--first", type=int, default=0, metavar="SEED", help="the first seed (default 0)")
    parser.add_argument("--count", type=int, default=300, help="how many scripts (default 300)")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep each twin's logs and files there")
    args = parser.parse_args()
    quiet_tensorflow()
    from resilient_tf.runtime.compat import tf

    from .choices import draw
    from .twin import FaultMissed, compare

    disagreeing = in_part = 0
    for seed in range(args.first, args.first + args.count):
        choices = draw(seed, hasattr(tf, "estimator"))
        try:
            differences, allowed = compare(choices, keep=args.keep and args.keep / str(seed))
        except FaultMissed as missed:
            differences, allowed = [f"it never came to the moment {missed}"], []
        disagreeing += bool(differences)
        in_part += bool(allowed and not differences)
        print(f"{seed:4} {'DIFFERS' if differences else 'agrees '} {choices}", flush=True)
        for difference in [*differences, *(f"allowed: {each}" for each in allowed)]:
            print(f"       {difference}", flush=True)
    print(f"{args.count - disagreeing} of {args.count} agree, {in_part} of them within what is allowed.")
    return 1 if disagreeing else 0


if __name__ == "__main__":
    sys.exit(main())
