"""The checks of `resilient-tf doctor`. They write only trial files with names of their own, and remove them.

TensorFlow is imported late, so that its absence is one finding among the others.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import os
import platform
import socket
import tempfile
import uuid
from typing import TYPE_CHECKING, Iterator, Mapping

import fsspec
import google_crc32c

from .. import __version__, environment
from ..calls import Call, ConnectionLost
from ..errors import CheckpointDirUnreachableError, ResilientError
from ..installation import install_command, pip_command, tensorflow_distributions
from ..log import one_line
from ..options import Options
from ..policy import RetryPolicy
from ..storage import resolver
from ..storage.patient import PatientStore
from ..storage.stores import open_store
from ..telemetry.recent import is_stale, recent_story
from .report_content import alerts
from .wording import moment, size

if TYPE_CHECKING:
    from ..cluster.identity import Topology

OK, SKIPPED, WARNING, PROBLEM = "ok", "skipped", "warning", "problem"

_FEW_INODES = 100
_LITTLE_SPACE = 1 << 30
_KEY_FILES = {
    "gs": ("GOOGLE_APPLICATION_CREDENTIALS",),
    "s3": ("AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
}
_UNSHARED_FIX = (
    "Nothing, if the job uses resilient_tf's sessions and its model fits the spool. For stock sessions or a "
    "larger model, mount one shared disk there on every task."
)


@dataclasses.dataclass(frozen=True)
class Finding:
    check: str
    status: str
    message: str
    fix: str = ""


def _from_error(check: str, error: Exception) -> Finding:
    """The library's errors end with a sentence that says what to do."""
    message, stop, fix = str(error).rpartition(". ")
    return Finding(check, PROBLEM, message + ".", fix) if stop else Finding(check, PROBLEM, str(error))


def examine(directory: str | None, jobs: Mapping[str, list[str]], timeout: float) -> Iterator[Finding]:
    versions = list(_versions())
    yield from versions
    try:
        options = Options(retry=RetryPolicy(give_up_after_secs=timeout))
        yield from _settings(options)
        url = None if directory is None else resolver.resolve(directory, options.root)
    except (ValueError, TypeError) as error:
        yield _from_error("settings", error)
        return
    if url is None:
        storage = [Finding("directory", SKIPPED, "No checkpoint directory was given.")]
    else:
        storage = [*_credentials(url), *_directory(url, options, timeout)]
    yield from storage
    if any(finding.status == PROBLEM for finding in versions):
        return
    usable = url if all(finding.status != PROBLEM for finding in storage) else None
    newest_bytes = 0
    if usable is not None:
        finding, newest_bytes = _newest_checkpoint(usable, options)
        yield finding
        yield from _run(usable, options)
    yield _spool(options, usable or "", newest_bytes)
    yield from _cluster(jobs, usable, timeout)


def _versions() -> Iterator[Finding]:
    ours = f"resilient-tf {__version__}, Python {platform.python_version()}, fsspec {fsspec.__version__}"
    try:
        from ..runtime.compat import tf
    except Exception as error:  # A protobuf of the wrong version raises all sorts.
        fix = "Install TensorFlow 1.15 or later. `pip check` shows the packages that conflict with it."
        yield Finding("versions", PROBLEM, f"{ours}. TensorFlow does not load: {one_line(error)}", fix)
    else:
        yield Finding("versions", OK, f"{ours}, TensorFlow {tf.__version__}.")
    yield from _overlapping_tensorflows()
    if google_crc32c.implementation != "c":
        message = "google-crc32c lacks its C extension, so each save and restore will be very slow."
        yield Finding(
            "versions", WARNING, message, "pip install --force-reinstall --only-binary :all: google-crc32c"
        )


def _overlapping_tensorflows() -> Iterator[Finding]:
    found = tensorflow_distributions()
    if len(found) > 1:
        # The plain one is what a dependency brings in, so the other is likelier to be the user's choice.
        wanted = max(found, key=lambda name: name != "tensorflow")
        listing = " and ".join(f"{name} {version}" for name, version in sorted(found.items()))
        message = f"{listing} are installed on top of each other, so their files are mixed."
        removal = pip_command("uninstall", "-y", *sorted(found))
        fix = f"Keep one. For {wanted}: {removal} && {pip_command('install', f'{wanted}=={found[wanted]}')}"
        yield Finding("versions", PROBLEM, message, fix)


def _settings(options: Options) -> Iterator[Finding]:
    if environment.disabled():
        yield Finding("settings", WARNING, "RESILIENT_TF_DISABLE turns all protection off.", "Unset it.")
    if options.prometheus_port is not None:
        try:
            import prometheus_client  # noqa: F401
        except ImportError:
            message = "RESILIENT_TF_PROMETHEUS_PORT is set, and prometheus_client is not installed."
            yield Finding("settings", PROBLEM, message, install_command("prometheus_client"))


def _credentials(url: str) -> Iterator[Finding]:
    scheme = {"gcs": "gs", "s3a": "s3"}.get(resolver.scheme_of(url), resolver.scheme_of(url))
    for variable in _KEY_FILES.get(scheme, ()) if resolver.is_url(url) else ():
        path = os.environ.get(variable)
        if path and not os.access(path, os.R_OK):
            fix = "Mount the file there, or unset the variable."
            yield Finding("credentials", PROBLEM, f"{variable} names {path}, which cannot be read.", fix)


def _nearest_existing(path: str) -> str:
    """Where a trial file can go without making the directory, whose existence some scripts test."""
    while not os.path.lexists(path) and path not in (".", "/"):
        path = os.path.dirname(path) or "."
    return path


def _directory(url: str, options: Options, timeout: float) -> Iterator[Finding]:
    path = resolver.as_local_path(url)
    name, token = f".resilient_tf-probe-{uuid.uuid4().hex}", uuid.uuid4().hex.encode()
    try:
        direct = open_store(url if path is None else _nearest_existing(path), deadline_secs=timeout)
        store = PatientStore(direct, options.retry)
        store.list()
        store.write(name, token)
        try:
            if store.read(name) != token:
                raise CheckpointDirUnreachableError(
                    f"{url} gave back other bytes than it got. Use another store."
                )
        finally:
            store.remove(name)
    except (ResilientError, ValueError, OSError) as error:
        yield _from_error("credentials" if "Access is denied" in str(error) else "directory", error)
        return
    yield Finding("directory", OK, f"{socket.gethostname()} can list, write, read and delete in {url}.")
    if path is not None and resolver.origin(path) != path:
        fix = "Set RESILIENT_TF_ROOT to a bucket or a durable directory."
        yield Finding("directory", WARNING, f"{url} is temporary: it goes when this machine does.", fix)


def _newest_checkpoint(url: str, options: Options) -> tuple[Finding, int]:
    """With its size. It is not downloaded: `resilient-tf checkpoints` verifies."""
    from ..checkpoint.directory import RunDirectory

    try:
        record = RunDirectory(url, options).record()
        files = PatientStore(open_store(url), options.retry).list()
    except (ResilientError, ValueError) as error:
        return _from_error("checkpoint", error), 0
    if not record.has_checkpoints:
        return Finding("checkpoint", OK, "There is none yet, so a run starts afresh."), 0
    if record.newest is None:
        message = "There are checkpoints, but no readable `checkpoint` file names the newest."
        return Finding("checkpoint", WARNING, message, "See them with `resilient-tf checkpoints`."), 0
    name = os.path.basename(record.newest)
    total = sum(entry.size for entry in files if entry.name.startswith(name + "."))
    return Finding("checkpoint", OK, f"The newest is {name} ({size(total)})."), total


def _run(url: str, options: Options) -> Iterator[Finding]:
    try:
        story = recent_story(PatientStore(open_store(url), options.retry))
    except (ResilientError, ValueError, OSError) as error:
        yield _from_error("run", error)
        return
    if story.first_time is None or story.state != "running":
        return
    if is_stale(story):
        message = (
            f"The run has not ended, and its chief has said nothing since {moment(story.last_time)} UTC."
        )
        yield Finding("run", WARNING, message, "Start the chief again, if the run is to go on.")
        return
    for index, alert in enumerate(alerts(story)):
        status = PROBLEM if story.outage is not None and index == 0 else WARNING
        yield Finding("run", status, alert, "Start that task, or mend the network.")


def _spool(options: Options, key: str, checkpoint_bytes: int) -> Finding:
    from ..snapshots.spool import Spool

    spool = Spool(options.spool_dir, key, options.spool_max_bytes)
    parent = os.path.dirname(spool.path)
    place = _nearest_existing(parent)
    fix = "Make room there, or set RESILIENT_TF_SPOOL_DIR to a larger local disk."
    try:
        disk = os.statvfs(place)
        free = disk.f_bavail * disk.f_frsize
        facts = f"{parent} has {size(free)}" + (
            f" and {disk.f_favail:,} inodes free" if disk.f_files else " free"
        )
        if disk.f_files and disk.f_favail < _FEW_INODES:
            return Finding("spool", PROBLEM, f"{facts}. It is running out of inodes.", fix)
        if not free:
            return Finding("spool", PROBLEM, f"{facts}. It is out of bytes.", fix)
        with tempfile.TemporaryFile(dir=place, buffering=0) as file:
            file.write(b"trial")
    except OSError as error:
        fix = "Set RESILIENT_TF_SPOOL_DIR to a local directory that this user may write to."
        return Finding("spool", PROBLEM, f"Cannot write to {parent} ({error.strerror}).", fix)
    capacity = min(spool.capacity(), free)
    if capacity < 2 * checkpoint_bytes:
        message = f"{facts}. Snapshots may take {size(capacity)}, and two need {size(2 * checkpoint_bytes)}."
        return Finding("spool", WARNING, message, f"{fix[:-1]}, and check RESILIENT_TF_SPOOL_MAX_BYTES.")
    if not checkpoint_bytes and free < _LITTLE_SPACE:
        return Finding("spool", WARNING, f"{facts}, which suits only a small model.", fix)
    return Finding("spool", OK, f"{facts}.")


def _cluster(jobs: Mapping[str, list[str]], url: str | None, timeout: float) -> Iterator[Finding]:
    from ..cluster import identity

    try:
        topology = identity.topology_from(jobs, "The hosts") if jobs else identity.from_tf_config()
    except ValueError as error:
        yield _from_error("cluster", error)
        return
    addresses = list(topology.addresses.values())
    if not addresses:
        yield Finding("cluster", SKIPPED, "Neither TF_CONFIG nor --ps_hosts and --worker_hosts name a task.")
        return
    for address in sorted({address for address in addresses if addresses.count(address) > 1}):
        yield Finding(
            "cluster", PROBLEM, f"Several tasks have the address {address}.", "Give each its own port."
        )
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        found = dict(
            zip(topology.addresses, pool.map(lambda task: _task(topology, task, timeout), topology.addresses))
        )
        yield from found.values()
        first = next(iter(topology.tasks_of("ps")), None)
        if first is not None and found[first].status == OK:
            yield _protection(topology, first, timeout)
        path = url and resolver.as_local_path(url)
        if path:
            present = [task for task, finding in found.items() if finding.status == OK]
            yield from pool.map(lambda task: _shared(topology, task, path, timeout), present)
        elif url:
            yield Finding("sharing", SKIPPED, "The directory is a URL, which only the chief needs to reach.")


def _task(topology: Topology, task: str, timeout: float) -> Finding:
    from ..cluster.probe import Status, probe, split_address

    name, (host, port) = topology.describe(task), split_address(topology.addresses[task])
    if not 0 < port < 65536:
        return Finding("task", PROBLEM, f"{name} has no valid port.", "Give a port from 1 to 65535.")
    answer = probe(topology.addresses[task], timeout)
    if answer.status is Status.SERVING:
        return Finding("task", OK, f"{name} answers in {answer.seconds * 1000:.0f} ms.")
    message = f"{name} {answer.status.value}."
    if answer.status is Status.BUSY:
        return Finding(
            "task", WARNING, message, "Check its load, and that this is a TensorFlow server's port."
        )
    if answer.status is Status.DOWN and task == topology.task:
        return Finding("task", SKIPPED, f"{name} is this task, and has not started yet.")
    if answer.status is Status.DOWN:
        return Finding("task", PROBLEM, message, "Start that task, or correct its address.")
    with contextlib.suppress(socket.gaierror, UnicodeError):
        socket.getaddrinfo(host, port)
        return Finding(
            "task", PROBLEM, message, "Check that the host is up, and that no firewall drops the port."
        )
    return Finding(
        "task", PROBLEM, f"{name} has a host name that does not resolve.", "Correct the name or the DNS."
    )


def _protection(topology: Topology, server: str, timeout: float) -> Finding:
    """What the chief has said when its training began, which it leaves on the first server."""
    from ..cluster.marker_store import MarkerStore
    from ..runtime.compat import tf
    from ..runtime.connection import Connection, side_config

    store = MarkerStore([server])
    connection = Connection(f"grpc://{topology.addresses[server]}", None, side_config([server]))
    asking = Call(lambda: (store.look(connection).markers[server], store.read_contract(connection)))
    try:
        marker, contract = asking.start().result(timeout)
    except (concurrent.futures.TimeoutError, ResilientError, tf.errors.OpError) as error:
        return Finding("protection", SKIPPED, f"{server} did not tell ({one_line(error)}).")
    finally:
        connection.abandon(ConnectionLost("The check is over"))
    if marker is None:
        fix = "If the job is training, start it with `resilient-tf run`, and each task says why."
        return Finding("protection", WARNING, "The servers hold no protected run.", fix)
    return Finding(
        "protection", OK, f"Run {marker.run_id} is {marker.state}. {contract.get('protection', '')}".strip()
    )


def _shared(topology: Topology, task: str, path: str, timeout: float) -> Finding:
    from ..cluster.disks import check_directory

    # The task is its own master and we are an outsider, so that the check waits for no other task.
    outsider = dataclasses.replace(topology, task="/job:doctor/task:0")
    master = f"grpc://{topology.addresses[task]}"
    try:
        check_directory(_nearest_existing(path), master, [task], outsider, timeout, fix="")
    except CheckpointDirUnreachableError as error:
        return Finding("sharing", WARNING, str(error).strip(), _UNSHARED_FIX)
    return Finding("sharing", OK, f"{topology.describe(task)} shares {path}.")
