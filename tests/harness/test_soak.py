import pytest

from benchmarks.soak.__main__ import main
from benchmarks.soak.schedule import episodes
from resilient_tf.testing import hosts


def test_a_seed_gives_one_schedule_that_covers_everything():
    planned = episodes(seed=1, faults=200)
    assert planned == episodes(1, 200) != episodes(2, 200)
    rounds = [blows for episode in planned for blows in episode.rounds]
    assert sum(map(len, rounds)) == 200
    assert len({blow.kind for blows in rounds for blow in blows}) == 9
    assert len({(episode.wrapper, episode.coupling) for episode in planned}) == 9
    assert any(len(blows) > 1 for blows in rounds)


@pytest.mark.slow
def test_a_short_soak():
    assert main(["--seed", "1", "--faults", "9"]) == 0


@pytest.mark.slow
@pytest.mark.skipif(hosts.why_unavailable() is not None, reason=hosts.why_unavailable() or "")
def test_a_short_soak_on_separate_hosts():
    assert main(["--seed", "1", "--faults", "18", "--episode", "1", "--separate-hosts"]) == 0
