"""What every store promises."""

import random

import pytest

from resilient_tf.storage.base import BLOCK_BYTES, TransferError
from resilient_tf.storage.stores import open_store
from tests.stores import BareFileSystem


@pytest.fixture(
    params=["local", "bare", "gcs", *(pytest.param(each, marks=pytest.mark.slow) for each in ("s3", "minio"))]
)
def any_url(request, tmp_path):
    return (
        str(tmp_path / "record")
        if request.param == "local"
        else request.getfixturevalue(f"{request.param}_url")
    )


@pytest.fixture
def store(any_url):
    return open_store(any_url)


def listing(store, folder=""):
    return [(entry.name, "folder" if entry.is_folder else entry.size) for entry in store.list(folder)]


def test_what_is_missing_says_so(store, tmp_path):
    (tmp_path / "target").write_text("precious")
    assert store.list() == store.list("nowhere") == []
    for read in (
        store.size,
        store.read,
        store.open,
        lambda name: store.download(name, str(tmp_path / "target")),
    ):
        with pytest.raises(FileNotFoundError):
            read("absent")
    store.remove("absent")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


@pytest.mark.parametrize("content", [b"", b"text", b"ends in\r"])
def test_content_comes_back_unchanged(store, content, tmp_path):
    store.write("file", b"what was there before")
    store.write("file", content)
    store.copy("file", "sub/copy")
    store.download("sub/copy", str(tmp_path / "new" / "copy"))
    assert store.read("file") == (tmp_path / "new" / "copy").read_bytes() == content
    assert listing(store) == [("file", len(content)), ("sub", "folder")]


def test_a_file_of_several_blocks_streams_both_ways(store, tmp_path):
    content = bytes(random.Random(0).choices(range(256), k=4099)) * (2 * BLOCK_BYTES // 4099 + 7)
    (tmp_path / "up").write_bytes(content)
    store.upload(str(tmp_path / "up"), "big")
    store.download("big", str(tmp_path / "down"))
    assert (tmp_path / "down").read_bytes() == content
    with store.open("big") as stream:
        assert stream.read(10) + stream.read(10) == content[:20]


def test_names_are_literal(store):
    for name in ("g1", "g[1]", "run [1] é/a*"):
        store.write(name, name.encode())
    assert store.read("run [1] é/a*").decode() == "run [1] é/a*"
    store.remove("g[1]")
    store.remove_folder("run [1] é")
    assert listing(store) == [("g1", 2)]


def test_another_writer_is_seen_at_once(store, any_url):
    store.write("one", b"1")
    assert listing(store) == [("one", 1)]
    open_store(any_url).write("one", b"11")
    open_store(any_url).write("two", b"2")
    assert store.size("one") == 2
    assert listing(store) == [("one", 2), ("two", 1)]


def test_an_upload_that_arrives_changed_is_an_error(bare_url):
    def spoil(operation, path):
        if operation == "write":
            BareFileSystem.files[path] = b"XX"

    BareFileSystem.before = spoil
    with pytest.raises(TransferError):
        open_store(bare_url).write("file", b"data")


@pytest.mark.parametrize(
    ("url", "words"), [("nosuch://x/y", "nosuch:// is unknown"), ("abfs://container/x", "adlfs")]
)
def test_a_scheme_without_a_back_end_names_the_fix(url, words):
    with pytest.raises(ValueError, match=words):
        open_store(url)
