"""Snapshots give way to a slow link, and only while it is slow."""

import time
import types

import pytest

import resilient_tf as rtf
from resilient_tf.checkpoint.meter import BULK_BYTES, Link, Meter, SlowLinkError
from resilient_tf.runtime.compat import tf
from resilient_tf.snapshots import link_check
from resilient_tf.snapshots.schedule import Pace

STALL_SECS = 3
"""The default budget takes 100 s to pay for that."""


def test_snapshots_go_on_after_one_has_met_a_silence(graph, server_master, monkeypatch, caplog):
    history, note, record = [], Meter.note, Pace.record

    def stall_once(meter, task, nbytes, began):
        if history == ["taken"] and nbytes >= BULK_BYTES:
            history.append("stalled")
            time.sleep(STALL_SECS)
        note(meter, task, nbytes, began)

    monkeypatch.setattr(Meter, "note", stall_once)
    monkeypatch.setattr(Pace, "record", lambda *args: history.append("taken") or record(*args))
    weights = tf.Variable(tf.zeros([BULK_BYTES]))
    train = tf.group(weights.assign(weights + 1), tf.train.get_or_create_global_step().assign_add(1))
    with rtf.ResilientMonitoredSession(server_master) as sess:
        deadline = time.monotonic() + 60
        while len(history) < 3 and time.monotonic() < deadline:
            sess.run(train)
    assert "snapshots give way to training" in caplog.text
    assert history[:3] == ["taken", "stalled", "taken"]


def test_a_busy_machine_is_not_taken_for_a_slow_link(monkeypatch):
    now, check, last = [0.0], link_check.LinkCheck(), Meter()
    monkeypatch.setattr(link_check, "time", types.SimpleNamespace(monotonic=lambda: now[-1]))
    last.links["/job:ps/task:0"] = Link(nbytes=1 << 30, seconds=1.0)
    check.learn(last)

    def begin(call_secs):
        connection = types.SimpleNamespace(run_side=lambda *_: now.append(now[-1] + call_secs))
        check.meter(connection, saved_secs=0.5, is_warm=True)

    begin(call_secs=0.005)
    with pytest.raises(SlowLinkError, match="5,120 KiB/s"):
        begin(call_secs=0.1)
