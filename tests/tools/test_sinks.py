"""The run log, TensorBoard scalars and Prometheus metrics."""

import http.client
import os
import re
import socket
import sys
from pathlib import Path

import numpy as np
import pytest

from resilient_tf.events import Event, EventStream
from resilient_tf.options import Options
from resilient_tf.runtime.compat import tf
from resilient_tf.storage.stores import open_store
from resilient_tf.telemetry import log_file, open_sinks

EVENTS = [
    Event("start", "chief", 100.0, "run", 0, "initialise"),
    Event("progress", "chief", 110.0, step=np.int64(100), snapshot_age_secs=np.float32(1.5)),
    Event("recovery", "chief", 120.0, "run", 170, "restore", "é\n<b>", "ps", seconds=2.0, steps_lost=10),
]


def emit(events, directory=None, add_summary=None, **options):
    stream = EventStream(open_sinks(directory and str(directory), Options(**options), add_summary))
    for event in events:
        stream.emit(event)
        stream.flush()
    return stream


def logged(directory):
    return list(log_file.LogReader(open_store(directory)))


def test_the_log_and_the_callback_get_every_event(tmp_path):
    seen = []
    emit(EVENTS, tmp_path / "new", on_event=seen.append)
    assert logged(tmp_path / "new") == seen == EVENTS


def test_a_long_log_is_split_and_read_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(log_file, "_FILE_BYTES", 1000)
    events = [Event("progress", time=float(step), step=step) for step in range(100)]
    emit(events, tmp_path)
    assert len(os.listdir(tmp_path)) > 3
    assert logged(tmp_path) == events


def test_credentials_stay_out_of_the_log(tmp_path):
    emit([Event("save_failed", cause="Cannot write s3://me:hunter2@bucket/run")], tmp_path)
    assert logged(tmp_path)[0].cause == "Cannot write s3://me:***@bucket/run"


def test_a_failing_log_leaves_the_other_sinks_working(tmp_path, caplog):
    (tmp_path / "file").touch()
    seen, summaries = [], []
    emit(EVENTS, tmp_path / "file" / "run", lambda *args: summaries.append(args), on_event=seen.append)
    assert len(seen) == len(summaries) == 3
    assert caplog.text.count("run log in") == 1


def test_scalars_carry_on_after_a_restart_of_the_chief(tmp_path):
    scalars = {}

    def add_summary(data, step):
        scalars[step] = {value.tag: value.simple_value for value in tf.Summary.FromString(data).value}

    emit(EVENTS, tmp_path, add_summary)
    assert scalars[170] == {
        "resilient_tf/recoveries": 1,
        "resilient_tf/steps_lost": 10,
        "resilient_tf/snapshot_age_secs": 1.5,
        "resilient_tf/goodput": pytest.approx(1 - 3 / 20),
    }
    emit([Event("start", "chief", 125.0, step=165, action="restore")], tmp_path, add_summary)
    assert (scalars[165]["resilient_tf/recoveries"], scalars[165]["resilient_tf/steps_lost"]) == (2, 15)


QUEUE = Event(
    "queue", "chief", 121.0, items_done={"/job:a/task:0": 5, "b": 2}, items_leased={"b": 1}, items_left=9
)


def test_the_items_of_a_queue_reach_the_log_the_scalars_and_the_metrics(tmp_path):
    pytest.importorskip("prometheus_client")
    scalars = {}

    def add_summary(data, step):
        scalars.update({value.tag[13:]: value.simple_value for value in tf.Summary.FromString(data).value})

    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    emit([EVENTS[0], QUEUE], tmp_path, add_summary, prometheus_port=port)
    assert list(log_file.LogReader(open_store(str(tmp_path))))[-1] == QUEUE
    expected = {"items_done": 7, "items_done/job_a/task_0": 5, "items_leased": 1, "items_left": 9}
    assert {name: scalars[name] for name in expected} == expected
    assert 'resilient_tf_items_leased{task="chief",worker="b"} 1.0' in scrape(port)
    assert 'resilient_tf_items_left{task="chief"} 9.0' in scrape(port)


def scrape(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
    connection.request("GET", "/metrics")
    return connection.getresponse().read().decode()


def test_sessions_share_a_port_once_it_is_free(caplog):
    with socket.socket() as other_task:
        other_task.bind(("127.0.0.1", 0))
        other_task.listen()
        port = other_task.getsockname()[1]
        stream = emit(EVENTS[:2], prometheus_port=port)
    assert caplog.text.count(f"Cannot serve metrics on port {port}") == 1
    stream.emit(EVENTS[2])
    emit([Event("start", "worker", action="rejoin")], prometheus_port=port)
    page = scrape(port)
    assert 'resilient_tf_steps_lost_total{task="chief"} 10.0' in page
    assert 'resilient_tf_recoveries_total{task="worker"} 0.0' in page
    rules = (Path(__file__).parents[2] / "examples/alerts.yml").read_text()
    assert set(re.findall(r"resilient_tf_\w+", rules)) <= set(re.findall(r"# TYPE (\w+)", page))


def test_a_missing_client_names_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client.core", None)
    with pytest.raises(ImportError, match="pip install prometheus_client"):
        emit([], prometheus_port=1)
