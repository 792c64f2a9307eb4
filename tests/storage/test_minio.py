"""A real S3 server that dies, and an upload that is cut short."""

import os
import threading
from concurrent import futures

import pytest

from resilient_tf.storage.base import BLOCK_BYTES
from resilient_tf.storage.stores import open_store
from tests.waiting import wait_until

from .test_faults import patient

pytestmark = pytest.mark.slow


@pytest.fixture
def large(tmp_path):
    path = tmp_path / "large"
    path.write_bytes(os.urandom(BLOCK_BYTES) * 12)
    return path


def test_an_upload_outlives_its_server_and_leaves_no_parts(minio_url, large, tmp_path):
    server, store = minio_url.server, patient(minio_url, deadline_secs=5)
    with futures.ThreadPoolExecutor() as pool:
        upload = pool.submit(store.upload, str(large), "file")
        wait_until(server.parts)
        server.kill()
        assert not upload.done()
        server.start()
        upload.result()
    store.download("file", str(tmp_path / "back"))
    assert (tmp_path / "back").read_bytes() == large.read_bytes()
    assert server.parts() == []


def test_an_upload_that_is_called_off_leaves_nothing(minio_url, large):
    server, store, was_under_way = minio_url.server, open_store(minio_url), threading.Event()

    def check():
        if server.parts():
            was_under_way.set()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        store.upload(str(large), "file", check)
    assert was_under_way.is_set() and store.list() == []
    assert (
        store._call("call_s3", "list_multipart_uploads", Bucket="bucket", Prefix=store._path("file")[7:]).get(
            "Uploads"
        )
        is None
    )
