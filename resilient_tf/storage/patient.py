"""A store that waits out passing faults, and explains the others."""

from __future__ import annotations

import socket
import threading
from concurrent import futures
from typing import IO, Callable, TypeVar

from ..calls import Call
from ..errors import CheckpointDirUnreachableError, RecoveryFailedError
from ..log import Reminder, one_line
from ..policy import RetryPolicy, also_retried, retry
from .base import Check, Listing, Store
from .redaction import fit_to_show, redact
from .resolver import is_url, scheme_of
from .stores import open_store
from .verdicts import advice, will_pass

T = TypeVar("T")

_TRIES_FOR_A_STRANGE_ERROR = 3
_POLL_SECS = 0.05


class OutageError(CheckpointDirUnreachableError):
    """The store did not come back in time."""


class PatientStore(Store):
    """Retries each call by the policy, until `cancelled` is set.

    Every failure is a `CheckpointDirUnreachableError`, except the `FileNotFoundError` of a read.
    """

    def __init__(self, store: Store, policy: RetryPolicy, cancelled: threading.Event | None = None) -> None:
        super().__init__(store.url)
        self.direct = store
        self._policy = policy
        self._cancelled = cancelled or threading.Event()

    def list(self, folder: str = "") -> Listing:
        return self.attempt("list", folder, lambda: self.direct.list(folder))

    def size(self, name: str) -> int:
        return self.attempt("read", name, lambda: self.direct.size(name))

    def open(self, name: str) -> IO[bytes]:
        return self.attempt("read", name, lambda: self.direct.open(name))

    def read(self, name: str) -> bytes:
        return self.attempt("read", name, lambda: self.direct.read(name))

    def download(self, name: str, target: str) -> None:
        self.attempt("read", name, lambda: self.direct.download(name, target))

    def write(self, name: str, data: bytes) -> None:
        self.attempt("write", name, lambda: self.direct.write(name, data))

    def tail(self, name: str, count: int) -> bytes:
        return self.attempt("read", name, lambda: self.direct.tail(name, count))

    def checksum(self, name: str) -> tuple[int, int]:
        return self.attempt("read", name, lambda: self.direct.checksum(name))

    def upload(self, source: str, name: str, check: Check = lambda: None) -> None:
        self.attempt("write", name, lambda: self.direct.upload(source, name, check))

    def upload_unless_cancelled(self, source: str, name: str) -> None:
        """Returns at once when cancelled, even from a transfer that cannot be ended."""

        def check() -> None:
            if self._cancelled.is_set():
                raise OutageError(f"The upload of {redact(self.locate(name))} was called off.")

        check()
        call = Call(lambda: self.upload(source, name, check)).start()
        while not futures.wait([call], _POLL_SECS).done:
            check()
        call.result()

    def copy(self, name: str, new_name: str) -> None:
        self.attempt("write", new_name, lambda: self.direct.copy(name, new_name))

    def remove(self, name: str) -> None:
        self.attempt("remove", name, lambda: self.direct.remove(name))

    def remove_folder(self, folder: str) -> None:
        self.attempt("remove", folder, lambda: self.direct.remove_folder(folder))

    def at(self, url: str) -> PatientStore:
        """The new URL may be of any kind."""
        same_kind = is_url(url) and scheme_of(url) == scheme_of(self.url)
        return PatientStore(
            self.direct.at(url) if same_kind else open_store(url), self._policy, self._cancelled
        )

    def attempt(self, verb: str, name: str, call: Callable[[], T]) -> T:
        """Runs `call`, which does `verb` to the file `name`."""
        what = redact(f"{verb} {self.locate(name)}")
        reminder = Reminder(first_secs=2.0)
        failures: list[BaseException] = []

        def should_retry(error: BaseException) -> bool:
            failures.append(error)
            del failures[:-_TRIES_FOR_A_STRANGE_ERROR]
            passing = will_pass(error)
            if passing is None:
                strange = sum(will_pass(each) is None for each in failures)
                passing = strange < _TRIES_FOR_A_STRANGE_ERROR or also_retried(self._policy, error)
            if passing:
                reminder.remind(f"the store, to {what}: {one_line(fit_to_show(error))}")
            return passing and not self._cancelled.is_set()

        def sleep(secs: float) -> None:
            if self._cancelled.wait(secs):
                raise failures[-1]

        try:
            return retry(self._policy, call, should_retry, what=what, sleep=sleep)
        except RecoveryFailedError:
            cause = failures[-1]
        except Exception as error:
            if verb == "read" and isinstance(error, FileNotFoundError):
                raise
            cause = error
        # Raised out here, so that the unredacted error is not its context.
        shown = fit_to_show(cause)
        kind = OutageError if will_pass(cause) else CheckpointDirUnreachableError
        raise kind(
            f"Cannot {what} from {socket.gethostname()} ({one_line(shown)}). {advice(cause)}"
        ) from shown
