"""A real S3 server on loopback, which a test may kill. `scripts/test` installs it and names it in MINIO."""

import contextlib
import http.client
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests import stores
from tests.waiting import wait_until


class Minio:
    def __init__(self, program, folder):
        self._program, self.folder = program, Path(folder)
        (self.folder / stores.BUCKET).mkdir()
        with socket.socket() as first, socket.socket() as second:
            for each in (first, second):
                each.bind(("127.0.0.1", 0))
            self.address, self._console = (f"127.0.0.1:{each.getsockname()[1]}" for each in (first, second))

    def start(self):
        env = {
            "HOME": str(self.folder),
            "PATH": os.environ["PATH"],
            "MINIO_ROOT_USER": "testing",
            "MINIO_ROOT_PASSWORD": stores.S3_SECRET,
            **dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off"),
        }
        command = [
            self._program,
            "server",
            self.folder,
            "--address",
            self.address,
            "--console-address",
            self._console,
        ]
        self._process = subprocess.Popen(
            command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        wait_until(self._is_ready)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def parts(self):
        """The files of the uploads that are under way, or were left."""
        return [name for _, _, names in os.walk(self.folder / ".minio.sys/multipart") for name in names]

    def _is_ready(self):
        assert self._process.poll() is None, "MinIO has exited."
        with contextlib.closing(http.client.HTTPConnection(self.address, timeout=5)) as connection:
            with contextlib.suppress(OSError, http.client.HTTPException):
                connection.request("GET", "/minio/health/cluster")
                return connection.getresponse().status == 200
        return False


@pytest.fixture
def minio_url(monkeypatch):
    """An `s3://` URL, with the server in `server`."""
    program = os.environ.get("MINIO") or shutil.which("minio")
    if not program:
        pytest.skip("There is no MinIO. Set MINIO to its program, or run scripts/test where micromamba is.")
    with tempfile.TemporaryDirectory(prefix="minio-") as folder:
        server = Minio(program, folder)
        try:
            server.start()
            url = stores.url_at("s3", f"http://{server.address}", monkeypatch)
            url.server = server
            yield url
        finally:
            server.kill()
