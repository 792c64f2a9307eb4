"""A chief takes over from one of the first release, which left the samples in `fixtures/`."""

import json
import shutil
from pathlib import Path

import pytest

from resilient_tf.runtime.compat import tf

from .programs import finish, spooled, start, wait_for_snapshot

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def abandoned(make_cluster):
    """Servers and a spool that hold the samples, and no chief."""
    cluster = make_cluster(workers=1)
    start(cluster, workers=1, directory=None, until=100)
    wait_for_snapshot(cluster)
    cluster.kill("worker:0")
    spool = spooled(cluster)[0]["folder"].parent
    for folder in spool.iterdir():
        shutil.rmtree(folder)
    shutil.copytree(FIXTURES / "snapshot-1", spool / "snapshot-1")
    for index in range(2):
        server = f"/job:ps/task:{index}"
        target, config = f"grpc://{cluster.address(f'ps:{index}')}", tf.ConfigProto(device_filters=[server])
        with tf.Graph().as_default(), tf.Session(target, config=config) as sess, tf.device(server):
            table = tf.raw_ops.MutableHashTableV2(
                key_dtype=tf.int64, value_dtype=tf.string, container="resilient-tf", shared_name="notes"
            )
            keys, values = tf.constant([0], tf.int64), [(FIXTURES / "marker-1.json").read_text()]
            sess.run(tf.raw_ops.LookupTableImportV2(table_handle=table, keys=keys, values=values))
    return cluster


def test_its_live_state_is_adopted(abandoned):
    reached = abandoned.step
    abandoned.restart("worker:0")
    abandoned.wait_for_step(reached + 5)
    run_id = json.loads((FIXTURES / "marker-1.json").read_text())["run_id"]
    abandoned.wait_until(lambda: any(each["step"] > reached for each in spooled(abandoned)))
    assert {each["run_id"] for each in spooled(abandoned)} == {run_id}
    assert finish(abandoned)["worker:0"].value["first_step"] >= reached


def test_its_snapshot_is_restored(abandoned):
    abandoned.restart("ps:1")
    abandoned.restart("worker:0")
    abandoned.wait_for_log("worker:0", "Resuming from a snapshot")
    step = json.loads((FIXTURES / "snapshot-1" / "snapshot.json").read_text())["step"]
    assert finish(abandoned)["worker:0"].value["first_step"] == step
