"""Stores to test against, all on loopback. Import the fixtures that you need into your test module.

    from tests.stores import gcs_url  # noqa: F401

    def test_something(gcs_url):
        gcs_url                        # "gs://bucket/<new prefix>"; this process is set up to reach it
        gcs_url.env                    # what a child process needs
        with gcs_url.flaky() as proxy: # proxy.env and proxy.storage_options go through a fault proxy
            proxy.fail("503", times=2)

Each emulator starts on first use and lasts for the test session.
"""

import contextlib
import http.client
import http.server
import io
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import urllib.parse
import urllib.request
import uuid

import fsspec
import pytest

BUCKET = "bucket"
S3_SECRET = "not-a-real-secret-0123456789"

# Each prints its port, and ends when the tests' process closes its standard input or dies.
_PROGRAMS = {
    "gs": f"""
import functools, http.server, sys, threading
from gcp_storage_emulator import server, storage
from gcp_storage_emulator.handlers import buckets
files = storage.Storage(use_memory_fs=True)
buckets.create_bucket({BUCKET!r}, files)
httpd = http.server.HTTPServer(("127.0.0.1", 0), functools.partial(server.RequestHandler, files))
threading.Thread(target=httpd.serve_forever, daemon=True).start()
print(httpd.server_port, flush=True)
sys.stdin.read()
""",
    "s3": """
import sys
from moto.server import ThreadedMotoServer
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
""",
}
_SECTIONS = {"gs": "gcs", "s3": "s3"}

_endpoints = {}
_settings = tempfile.TemporaryDirectory(prefix="fsspec-settings-")


def _start_emulator(scheme, config):
    python = os.environ.get("EMULATOR_PYTHON") or sys.executable
    package = {"gs": "gcp_storage_emulator", "s3": "moto"}[scheme]
    is_installed = f"import importlib.util as u; raise SystemExit(not u.find_spec({package!r}))"
    if subprocess.call([python, "-c", is_installed]):
        pytest.skip(f"{python} lacks {package}. Set EMULATOR_PYTHON to an interpreter that has it.")
    process = subprocess.Popen(
        [python, "-c", _PROGRAMS[scheme]],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )

    def stop():
        process.kill()
        process.communicate()

    config.add_cleanup(stop)
    endpoint = f"http://127.0.0.1:{int(process.stdout.readline())}"
    if scheme == "s3":
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.open(urllib.request.Request(f"{endpoint}/{BUCKET}", method="PUT")).close()
    return endpoint


def _storage_options(scheme, endpoint):
    if scheme == "gs":
        return {"token": "anon", "endpoint_url": endpoint}
    return {"key": "testing", "secret": S3_SECRET, "client_kwargs": {"endpoint_url": endpoint}}


def _environment(scheme, endpoint):
    # A file, because old releases of fsspec take no nested option from a variable.
    folder = os.path.join(_settings.name, endpoint.rpartition(":")[2])
    os.makedirs(folder, exist_ok=True)
    with open(os.path.join(folder, "fsspec.json"), "w") as file:
        json.dump({_SECTIONS[scheme]: _storage_options(scheme, endpoint)}, file)
    if scheme == "s3":
        return {"FSSPEC_CONFIG_DIR": folder, "AWS_EC2_METADATA_DISABLED": "true"}
    return {
        "FSSPEC_CONFIG_DIR": folder,
        "STORAGE_EMULATOR_HOST": endpoint,
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "GCSFS_NO_TELEMETRY": "1",
        "NO_GCE_CHECK": "true",
    }


class BucketUrl(str):
    """A URL on an emulator, with `env` and `storage_options` that lead there."""

    def __reduce__(self):
        return str, (str(self),)

    def flaky(self):
        return FaultProxy(self.partition(":")[0], self.endpoint)


def _bucket_url(scheme, request, monkeypatch):
    if scheme not in _endpoints:
        _endpoints[scheme] = _start_emulator(scheme, request.config)
    return url_at(scheme, _endpoints[scheme], monkeypatch)


def url_at(scheme, endpoint, monkeypatch):
    url = BucketUrl(f"{scheme}://{BUCKET}/{uuid.uuid4().hex[:8]}")
    url.endpoint = endpoint
    url.env = _environment(scheme, url.endpoint)
    url.storage_options = _storage_options(scheme, url.endpoint)
    for name, value in url.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, _SECTIONS[scheme], url.storage_options)
    return url


@pytest.fixture
def gcs_url(request, monkeypatch):
    return _bucket_url("gs", request, monkeypatch)


@pytest.fixture
def s3_url(request, monkeypatch):
    return _bucket_url("s3", request, monkeypatch)


class FaultProxy(contextlib.AbstractContextManager):
    """An HTTP proxy in front of an emulator. `fired` counts the requests that it has spoilt."""

    def __init__(self, scheme, upstream):
        self.upstream = urllib.parse.urlsplit(upstream).netloc
        self.fired = 0
        self.closing = threading.Event()
        self._lock = threading.Lock()
        self.heal()
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Relay)
        self._server.proxy = self
        endpoint = f"http://127.0.0.1:{self._server.server_port}"
        self.env = _environment(scheme, endpoint)
        self.storage_options = _storage_options(scheme, endpoint)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def fail(self, fault, times=float("inf"), matching=b""):
        """Spoils requests whose path or body holds `matching`, with a status, "reset" or "silence"."""
        with self._lock:
            self._fault, self._times, self._matching = fault, times, matching

    def heal(self):
        self.fail(None, times=0)

    def fault_for(self, request):
        with self._lock:
            if self._times <= 0 or self._matching not in request:
                return None
            self._times -= 1
            self.fired += 1
            return self._fault

    def __exit__(self, *_):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()


class _Relay(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy = self.server.proxy
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        fault = proxy.fault_for(self.path.encode() + body)
        if fault == "silence":
            proxy.closing.wait()
            self.close_connection = True
        elif fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
            self.close_connection = True
        elif fault:
            self._refuse(int(fault))
        else:
            with contextlib.closing(http.client.HTTPConnection(proxy.upstream)) as upstream:
                headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
                upstream.request(self.command, self.path, body, headers)
                response = upstream.getresponse()
                self._answer(response.status, response.getheaders(), response.read())

    do_DELETE = do_GET = do_HEAD = do_PATCH = do_POST = do_PUT = relay

    def _refuse(self, status):
        code = {403: "AccessDenied", 429: "TooManyRequests"}.get(status, "ServiceUnavailable")
        if "/storage/v1/" in self.path:
            body = json.dumps({"error": {"code": status, "message": code}})
        else:
            body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
        self._answer(status, [], body.encode())

    def _answer(self, status, headers, body):
        headers = {name.lower(): value for name, value in headers}
        if self.command != "HEAD":
            headers["content-length"] = str(len(body))
        self.send_response_only(status)
        for name, value in headers.items():
            if name not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class BareFileSystem(fsspec.AbstractFileSystem):
    """The least that a back end can offer. Its URLs have no host, and it writes in place, as a disk does."""

    protocol = "bare"
    root_marker = "/"
    files = {}  # noqa: RUF012
    before = None
    """If set, called with the operation and the path before each, so that a test can make it fail."""

    @classmethod
    def announce(cls, operation, path):
        if cls.before is not None:
            cls.before(operation, path)

    def info(self, path, **_):
        self.announce("info", path)
        return {"name": path, "size": len(self._content(path)), "type": "file"}

    def ls(self, path, detail=True, **_):
        self.announce("ls", path)
        found = {}
        for name, content in list(self.files.items()):
            if name.startswith(path + "/"):
                first, more, _ = name[len(path) + 1 :].partition("/")
                kind = "directory" if more else "file"
                found[first] = {"name": f"{path}/{first}", "size": 0 if more else len(content), "type": kind}
        if not found:
            raise FileNotFoundError(path)
        return list(found.values())

    def open(self, path, mode="rb", **_):
        self.announce("read" if mode == "rb" else "create", path)
        return io.BytesIO(self._content(path)) if mode == "rb" else _InPlaceFile(path)

    def rm_file(self, path):
        self.announce("remove", path)
        self._content(path)
        del self.files[path]

    def _content(self, path):
        if path not in self.files:
            raise FileNotFoundError(path)
        return self.files[path]


class _InPlaceFile(io.RawIOBase):
    def __init__(self, path):
        self._path = path
        BareFileSystem.files[path] = b""

    def write(self, data):
        half = len(data) // 2
        BareFileSystem.files[self._path] += data[:half]
        BareFileSystem.announce("write", self._path)
        BareFileSystem.files[self._path] += data[half:]
        return len(data)


@pytest.fixture
def bare_url():
    fsspec.register_implementation("bare", BareFileSystem, clobber=True)
    yield f"bare:///{uuid.uuid4().hex[:8]}"
    BareFileSystem.before = None
    BareFileSystem.files.clear()


@pytest.fixture(params=["local", "bare", "gcs", pytest.param("s3", marks=pytest.mark.slow)])
def any_url(request, tmp_path, monkeypatch):
    """Each kind of store in turn. Import `bare_url` with it."""
    if request.param in ("gcs", "s3"):
        return _bucket_url({"gcs": "gs", "s3": "s3"}[request.param], request, monkeypatch)
    return str(tmp_path / "record") if request.param == "local" else request.getfixturevalue("bare_url")
