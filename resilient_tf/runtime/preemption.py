"""Saves after SIGTERM, then exits with status 143.

Python runs a handler only on the main thread, and not while that is inside TensorFlow. So the signal also
wakes a thread of ours, which saves, and then asks the main thread to unwind.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
from concurrent import futures
from typing import Any, Callable

from ..calls import Call
from ..log import logger, one_line

EXIT_STATUS = 128 + signal.SIGTERM
_RESPONSE_SECS = 1.0
_UNWIND_SECS = 3.0


class _Listener:
    def __init__(self) -> None:
        self.savers: dict[object, tuple[Callable[[], None], float]] = {}
        self.received = threading.Event()
        self.was_signalled = False
        """Also true if the script has since set a handler of its own, and so deals with it."""
        self.saved = threading.Event()
        self._chained = threading.Lock()
        self._read_end, self._write_end = os.pipe()
        os.set_blocking(self._write_end, False)
        self._earlier_handler = signal.signal(signal.SIGTERM, self._handle)
        self._earlier_descriptor = signal.set_wakeup_fd(self._write_end, warn_on_full_buffer=False)
        self._thread = threading.Thread(target=self._listen, name="resilient_tf-sigterm", daemon=True)
        self._thread.start()
        atexit.register(self._outlast)

    @property
    def is_installed(self) -> bool:
        return bool(signal.getsignal(signal.SIGTERM) == self._handle)

    def remove(self) -> None:
        if self.is_installed:
            signal.signal(signal.SIGTERM, self._earlier_handler or signal.SIG_DFL)
        current = signal.set_wakeup_fd(self._earlier_descriptor)
        if current != self._write_end:
            signal.set_wakeup_fd(current)
        atexit.unregister(self._outlast)
        # A later handler may still chain to ours, which must not write to a reused descriptor.
        write_end, self._write_end = self._write_end, -1
        os.close(write_end)

    def _handle(self, number: int, frame: Any) -> None:
        if not self.saved.is_set():
            # The main thread may hold locks that the save needs, so it must not wait here.
            with contextlib.suppress(OSError):
                os.write(self._write_end, b"\0")
            return
        if self._chain(frame):
            raise SystemExit(EXIT_STATUS)

    def _chain(self, frame: Any) -> bool:
        if not self._chained.acquire(blocking=False):
            return False
        if callable(self._earlier_handler):
            try:
                self._earlier_handler(signal.SIGTERM, frame)
            except SystemExit:
                pass  # Its status might be 0, which would tell the scheduler that the job is done.
            except BaseException as error:
                logger.warning("The earlier SIGTERM handler failed (%s).", one_line(error))
        return True

    def _listen(self) -> None:
        while True:
            woken_by = os.read(self._read_end, 1)
            if not woken_by:
                os.close(self._read_end)
                return
            if woken_by != b"\0" and self._earlier_descriptor != -1:
                with contextlib.suppress(OSError):
                    os.write(self._earlier_descriptor, woken_by)
            self.was_signalled = self.was_signalled or woken_by[0] == signal.SIGTERM
            if woken_by == b"\0" or (woken_by[0] == signal.SIGTERM and self.is_installed):
                self._save_and_exit()

    def _save_and_exit(self) -> None:
        self.received.set()
        began = time.monotonic()
        for call, grace_secs in [(Call(save).start(), grace) for save, grace in list(self.savers.values())]:
            try:
                call.result(max(0.0, min(began + grace_secs - time.monotonic(), threading.TIMEOUT_MAX)))
            except futures.TimeoutError:
                logger.error("The save after SIGTERM took more than preemption_grace_secs (%g).", grace_secs)
            except Exception as error:
                logger.error("The save after SIGTERM failed (%s).", one_line(error))
        self.saved.set()
        if self.is_installed:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
            deadline = time.monotonic() + (_RESPONSE_SECS if self.savers else _RESPONSE_SECS / 10)
            while not self._chained.locked() and time.monotonic() < deadline:
                time.sleep(0.01)
        if not self._chain(None):
            time.sleep(_UNWIND_SECS)
        _exit()

    def _outlast(self) -> None:
        """The script may reach its end, or swallow our SystemExit, while the save goes on."""
        if self.received.is_set():
            self.saved.wait()
            self._chain(None)
            _exit()


def _exit() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(EXIT_STATUS)


_listener: _Listener | None = None
_for_good = False


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def listen(for_good: bool = False) -> bool:
    """Starts to handle SIGTERM. Only the main thread can; returns whether it is handled."""
    global _listener, _for_good
    _for_good = _for_good or for_good
    if not _on_main_thread() or signal.getsignal(signal.SIGTERM) == signal.SIG_IGN:
        return _listener is not None
    if _listener is None or not (_listener.is_installed or received()):
        # A handler that the script has set since goes behind ours.
        savers = _listener.savers if _listener else {}
        _forget()
        _listener = _Listener()
        _listener.savers = savers
    return True


def register(owner: object, save: Callable[[], None], grace_secs: float) -> None:
    if listen():
        assert _listener is not None
        _listener.savers[owner] = save, grace_secs
    else:
        logger.info(
            "SIGTERM will not save: it is ignored, or this session was not opened on the main thread."
        )


def unregister(owner: object) -> None:
    if _listener is not None and not received():
        _listener.savers.pop(owner, None)
        if not _listener.savers and not _for_good and _on_main_thread():
            _forget()


def wait_for_saves() -> None:
    """After SIGTERM, a script that ends must not take down what they still use."""
    if _listener is not None and _listener.received.is_set():
        _listener.saved.wait()


def received() -> bool:
    return _listener is not None and _listener.received.is_set()


def was_signalled() -> bool:
    return _listener is not None and _listener.was_signalled


def _forget() -> None:
    global _listener
    if _listener is not None:
        _listener.remove()
        _listener = None


_masks_before_fork: dict[int, Any] = {}


def _before_fork() -> None:
    """Until the child has dropped our handler, a SIGTERM meant for it would wake this process."""
    if _listener is not None:
        _masks_before_fork[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _after_fork() -> None:
    if threading.get_ident() in _masks_before_fork:
        signal.pthread_sigmask(signal.SIG_SETMASK, _masks_before_fork.pop(threading.get_ident()))


def _in_child() -> None:
    """It has no session of its own, so it dies at once."""
    _forget()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
