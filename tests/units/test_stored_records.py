"""Markers and snapshots outlive a task, so a later release must read those of each format."""

import os

import pytest

from resilient_tf.cluster.markers import Marker, Slot, decode, encode
from resilient_tf.errors import ResilientError
from resilient_tf.snapshots.spool import Spool

MARKER = (
    b'{"version": 1, "state": "ready", "run_id": "5f0c", "load": 17, "generation": 3, "term": 9, '
    b'"first_generation": 1, "was_ready": true, "loaded_step": 120, "absent": ["/job:worker/task:1"]}'
)
SLOT = b'{"version": 1, "joined": 3, "wants": 4, "left": false}'
SNAPSHOT = (
    '{"version": 1, "run_id": "5f0c", "serial": 7, "signature": "ab12", "step": 120, "finite": true, '
    '"weights_finite": true, "trained": true}'
)
SNAPSHOT_2 = (
    '{"version": 2, "run_id": "5f0c", "serial": 7, "signature": "ab12", "step": 120, "finite": true, '
    '"weights_finite": true, "trained": true, "load": 3, "parent": 5}'
)


def test_a_marker_and_a_slot_of_format_1_are_read():
    marker = decode(Marker, MARKER)
    assert (marker.run_id, marker.generation, marker.absent) == ("5f0c", 3, ("/job:worker/task:1",))
    assert decode(Marker, encode(marker).encode()) == marker
    assert decode(Slot, SLOT) == Slot(joined=3, wants=4)


def test_a_newer_marker_is_refused():
    with pytest.raises(ResilientError, match="same release"):
        decode(Marker, MARKER.replace(b'"version": 1', b'"version": 2'))


def test_a_snapshot_of_format_1_is_read_unless_others_could_have_written_it(tmp_path):
    spool = Spool(str(tmp_path), "run", None)
    (tmp_path / spool.new_folder() / "snapshot.json").write_text(SNAPSHOT)
    (tmp_path / spool.new_folder() / "snapshot.json").write_text(SNAPSHOT[:-9])
    assert [(each.run_id, each.serial, each.step) for each in spool.snapshots()] == [("5f0c", 7, 120)]
    (tmp_path / spool.path).chmod(0o777)
    assert spool.snapshots() == []
    with pytest.raises(PermissionError):
        spool.new_folder()


def test_a_snapshot_of_format_2_is_read(tmp_path):
    spool = Spool(str(tmp_path), "run", None)
    (tmp_path / spool.new_folder() / "snapshot.json").write_text(SNAPSHOT_2)
    assert [(each.serial, each.load, each.parent) for each in spool.snapshots()] == [(7, 3, 5)]


def test_one_session_never_removes_what_another_is_capturing(tmp_path):
    ours, theirs = (Spool(str(tmp_path), "run", None) for _ in range(2))
    folder = ours.new_folder()
    theirs.trim(1)
    theirs.close()
    assert os.path.isdir(folder)
    ours.unpin(folder)
    theirs.close()
    assert os.listdir(tmp_path) == []
