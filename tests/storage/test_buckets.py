"""What is particular to Google Cloud Storage and to S3."""

import asyncio
import uuid

import fsspec
import pytest

from resilient_tf.storage import buckets
from resilient_tf.storage.stores import open_store
from resilient_tf.storage.verdicts import will_pass
from tests.stores import S3_SECRET

from .test_faults import patient


@pytest.fixture(autouse=True)
def _fresh_clients(monkeypatch):
    kept = buckets._file_systems
    monkeypatch.setattr(buckets, "_file_systems", {})
    yield
    kept[uuid.uuid4()] = buckets._file_systems


def test_a_lost_upload_starts_again(gcs_url):
    with gcs_url.flaky() as proxy:
        proxy.fail("410", times=1, matching=b"payload")
        patient(gcs_url, proxy.storage_options, deadline_secs=20).write("file", b"payload")
    assert proxy.fired == 1 and open_store(gcs_url).read("file") == b"payload"


def test_credentials_that_come_late_are_taken_up(gcs_url, monkeypatch):
    from gcsfs.credentials import GoogleCredentials

    asked = []

    def none(self):
        raise ValueError("There are none.")

    def late(self):
        asked.append(self)
        if len(asked) < 3:
            none(self)
        proxy.heal()
        self._connect_anon()

    # Nothing looks for real ones.
    for name, connect in {"google_default": late, "cache": none, "cloud": none}.items():
        monkeypatch.setattr(GoogleCredentials, f"_connect_{name}", connect)
    with gcs_url.flaky() as proxy:
        proxy.fail("403")
        patient(gcs_url, {**proxy.storage_options, "token": None}, deadline_secs=20).write("file", b"payload")
    assert proxy.fired and len(asked) == 3 and open_store(gcs_url).read("file") == b"payload"


@pytest.fixture
def default_class(gcs_url, monkeypatch):
    """A subclass that stands for the one that gcsfs gives by default."""

    class Default(fsspec.get_filesystem_class("gs")):
        pass

    monkeypatch.setattr(fsspec, "filesystem", lambda _, **options: Default(**options))
    return Default


def test_a_default_class_that_never_answers_gives_way_to_the_plain_one(gcs_url, default_class):
    calls = []

    async def hang(*arguments, **_):
        calls.append(arguments)
        await asyncio.Event().wait()

    default_class._put_file = hang
    patient(gcs_url, deadline_secs=1).write("file", b"payload")
    assert calls and open_store(gcs_url).read("file") == b"payload"


def test_a_bucket_that_cannot_copy_gets_the_file_anew(gcs_url, default_class):
    async def refuse(*_, **__):
        raise NotImplementedError

    default_class._cp_file = refuse
    store = open_store(gcs_url)
    store.write("file", b"payload")
    store.copy("file", "other")
    assert store.read("other") == b"payload"


@pytest.mark.parametrize(
    ("code", "status", "passes"),
    [("BadDigest", 400, True), ("OperationAborted", 409, True), ("InvalidBucketName", 400, False)],
)
def test_s3s_passing_refusals_are_told_from_the_lasting(code, status, passes):
    from botocore.exceptions import ClientError
    from s3fs.errors import translate_boto_error

    answer = {"Error": {"Code": code, "Message": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    assert will_pass(translate_boto_error(ClientError(answer, "PutObject"))) is passes


@pytest.mark.slow
def test_tensorflows_variables_lead_to_the_endpoint(s3_url, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"key": "testing", "secret": S3_SECRET})
    monkeypatch.setenv("S3_ENDPOINT", s3_url.endpoint.partition("://")[2])
    monkeypatch.setenv("S3_USE_HTTPS", "0")
    store = open_store(s3_url)
    # Before any request, which might go elsewhere.
    assert store._connection_options()["client_kwargs"]["endpoint_url"] == s3_url.endpoint
    store.write("file", b"payload")
    assert open_store(s3_url, s3_url.storage_options).read("file") == b"payload"
    told = open_store(s3_url, {"client_kwargs": {"endpoint_url": "http://127.0.0.1:1"}})
    assert told._connection_options()["client_kwargs"]["endpoint_url"] == "http://127.0.0.1:1"
