"""Strikes jobs with a seeded mix of overlapping faults, and checks the guarantees after each round."""

from __future__ import annotations

import argparse
import shutil
import sys
import tempfile
import time
import traceback

from resilient_tf.log import one_line
from resilient_tf.testing import Cluster

from ..machine import quiet_tensorflow
from .schedule import Blow, Episode, episodes


def _in_words(blows: list[Blow]) -> str:
    return ", ".join(f"+{blow.delay:g} s {blow.kind} {blow.task} ({blow.seconds:g} s)" for blow in blows)


def _play(episode: Episode, verbose: bool) -> bool:
    from .checks import Resources
    from .episode import Player

    directory, started = tempfile.mkdtemp(prefix="resilient-tf-soak-"), time.monotonic()
    resources, story = Resources(), ["the start"]
    with Cluster(
        2, 2, private_disks=True, directory=directory, separate_hosts=episode.separate_hosts
    ) as cluster:
        player = Player(episode, cluster, resources)
        try:
            player.begin()
            for blows in episode.rounds:
                story.append(f"at step {cluster.step}, {time.strftime('%X')}: {_in_words(blows)}")
                if verbose:
                    print(" ", story[-1], flush=True)
                player.play(blows)
            story.append("the end")
            player.end()
        except Exception as error:
            print(traceback.format_exc(), "The schedule, up to the failure:", *story, sep="\n")
            print(f"FAILED: {one_line(error)}\nThe logs are in {directory}/logs.")
            return False
    shutil.rmtree(directory)
    growth = ", ".join(f"{amount:.0f} {what}" for what, amount in resources.growth.items())
    print(f"  passed in {time.monotonic() - started:.0f} s; the most that a process grew: {growth}")
    return True


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--episode", type=int, action="append", help="play only this one; may be repeated")
    parser.add_argument(
        "--separate-hosts", action="store_true", help="strike whole hosts instead of links; needs root"
    )
    parser.add_argument("--verbose", action="store_true", help="print each round")
    args = parser.parse_args(argv)
    if args.faults < 1:
        parser.error("--faults must be 1 or more.")
    planned = dict(enumerate(episodes(args.seed, args.faults, args.separate_hosts), 1))
    if set(args.episode or ()) - set(planned):
        parser.error(f"the episodes are 1 to {len(planned)}.")
    quiet_tensorflow()
    failed, struck = [], 0
    for number in args.episode or planned:
        episode = planned[number]
        count = sum(map(len, episode.rounds))
        print(f"Episode {number}: {episode.wrapper}, coupling {episode.coupling}, {count} faults", flush=True)
        struck += count
        if not _play(episode, args.verbose):
            failed.append(number)
    for number in failed:
        words = f"--seed {args.seed} --faults {args.faults}{' --separate-hosts' * args.separate_hosts}"
        print(f"Failed. To replay: {parser.prog} {words} --episode {number}")
    if not failed:
        print(f"Seed {args.seed} passed {struck} faults.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
