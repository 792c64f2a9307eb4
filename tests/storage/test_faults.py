"""Stores that misbehave."""

import errno
import threading
import traceback

import pytest

from resilient_tf.errors import CheckpointDirUnreachableError
from resilient_tf.policy import RetryPolicy
from resilient_tf.storage.patient import OutageError, PatientStore
from resilient_tf.storage.stores import open_store, redact
from tests.stores import BareFileSystem
from tests.waiting import wait_until


def patient(url, options=None, deadline_secs=0.5, give_up_after_secs=60.0, cancelled=None):
    policy = RetryPolicy(give_up_after_secs=give_up_after_secs, initial_wait_secs=0.001, max_wait_secs=0.02)
    return PatientStore(open_store(url, options, deadline_secs), policy, cancelled)


@pytest.fixture(params=["gcs_url", pytest.param("s3_url", marks=pytest.mark.slow)])
def bucket(request):
    url = request.getfixturevalue(request.param)
    with url.flaky() as proxy:
        yield url, proxy


@pytest.mark.parametrize("fault", [pytest.param("429", marks=pytest.mark.slow), "503", "reset", "silence"])
def test_a_passing_fault_is_retried(bucket, fault):
    url, proxy = bucket
    proxy.fail(fault, times=2, matching=b"payload")
    patient(url, proxy.storage_options).write("file", b"payload")
    assert proxy.fired == 2
    assert open_store(url).read("file") == b"payload"


def test_a_403_is_reported_at_once_with_the_url(bucket):
    url, proxy = bucket
    proxy.fail("403")
    store = patient(url, proxy.storage_options, deadline_secs=20)
    for call in (lambda: store.write("file", b"payload"), store.list, lambda: store.read("file")):
        with pytest.raises(CheckpointDirUnreachableError, match="Access is denied") as raised:
            call()
        assert url in str(raised.value) and not isinstance(raised.value, OutageError)
    assert proxy.fired <= 6


def test_an_outage_is_never_taken_for_an_empty_directory(bucket):
    url, proxy = bucket
    proxy.fail("503")
    with pytest.raises(OutageError):
        patient(url, proxy.storage_options, give_up_after_secs=0).list()


def test_a_missing_bucket_is_reported_and_not_created(bucket):
    url = bucket[0].replace("://bucket", "://absent")
    for _ in range(2):
        with pytest.raises(CheckpointDirUnreachableError, match="bucket or disk exists"):
            patient(url, deadline_secs=20).write("file", b"payload")


@pytest.mark.parametrize(
    ("error", "tries", "words"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), 1, "disk is full"),
        (PermissionError("no"), 1, "denied"),
        (OSError("never seen before"), 3, "never seen before"),
    ],
)
def test_errors_that_waiting_will_not_mend(bare_url, error, tries, words):
    calls = []

    def fail(*call):
        calls.append(call)
        raise error

    BareFileSystem.before = fail
    with pytest.raises(CheckpointDirUnreachableError, match=words) as raised:
        patient(bare_url).write("file", b"")
    assert len(calls) == tries and raised.value.__cause__ is error


def test_a_back_end_that_blocks_is_left_behind(bare_url):
    release = threading.Event()
    BareFileSystem.before = lambda *_: release.wait()
    try:
        with pytest.raises(OutageError, match="No answer"):
            patient(bare_url, deadline_secs=0.05, give_up_after_secs=0).list()
    finally:
        release.set()


def test_no_credential_reaches_an_error(bare_url):
    def leak(*_):
        try:
            raise KeyError("hunter2-" + "hunter2")
        except KeyError as error:
            raise PermissionError("refused https://h/o?X-Amz-Signature=" + "5ca1ab1e") from error

    BareFileSystem.before = leak
    with pytest.raises(CheckpointDirUnreachableError) as raised:
        patient(bare_url, {"client": {"password": "hunter2-hunter2"}}).list()
    printed = "".join(traceback.format_exception(raised.type, raised.value, None))
    assert "refused" in printed and "hunter2" not in printed and "5ca1ab1e" not in printed


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("sftp://me:p@ss@host/run", "sftp://me:***@host/run"),
        ("az://c/run?sv=1&sig=abc%3D", "az://c/run?sv=1&sig=***"),
        ("Authorization: Bearer ya29.abc", "Authorization: Bearer ***"),
        ("hdfs://host:8020/me@work/key=1", "hdfs://host:8020/me@work/key=1"),
    ],
)
def test_redact(text, shown):
    assert redact(text) == shown


@pytest.mark.parametrize("late", ["write", "remove"])
def test_an_abandoned_change_that_lands_late_does_not_undo_later_ones(bare_url, late):
    store, release, stalled = patient(bare_url, deadline_secs=0.05), threading.Event(), []
    store.write("file", b"first")
    path = bare_url[len("bare://") :] + "/file"

    def stall_once(operation, _):
        if operation == {"write": "create", "remove": "remove"}[late] and not stalled:
            stalled.append(operation)
            release.wait()
            BareFileSystem.files[path] = b"landed late"

    BareFileSystem.before = stall_once
    store.write("file", b"second") if late == "write" else store.remove("file")
    store.write("file", b"third")
    seen = []
    BareFileSystem.before = lambda operation, _: seen.append(operation)
    release.set()
    wait_until(lambda: "read" in seen)
    assert stalled and store.read("file") == b"third"
