"""Ends a server's connections to a host that its task has left.

A frozen or unplugged host never closes them, and no heartbeat travels between two parameter servers. So
gRPC would go on using them after the task's name has come to mean another host. If the old host wakes up,
some tasks would then train on it, and the others on its successor.
"""

from __future__ import annotations

import contextlib
import ipaddress
import threading
import time
from typing import Collection, Iterable

from ..log import logger
from . import sockets
from .probe import Probe, Status, probe, split_address

_LOOK_SECS = 2.0
_LOOK_UPS_PER_SEC = 5
_PROBE_SECS = 2.0
# A cut makes gRPC look the name up again, but by default only 30 s after it last did. Until then it redials.
_CUT_AGAIN_SECS = 35.0
_watched: set[frozenset[str]] = set()


def watch_for_moves(addresses: Iterable[str]) -> None:
    """For as long as the process lives, as its server does."""
    named = frozenset(filter(_may_move, addresses))
    if named and named not in _watched:
        _watched.add(named)
        threading.Thread(target=_watch, args=(named,), name="resilient_tf-moves", daemon=True).start()


def _may_move(address: str) -> bool:
    try:
        host, _ = split_address(address)
    except ValueError:
        return False
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(host)
        return False
    return host != "localhost"


def _watch(addresses: frozenset[str]) -> None:
    current: dict[str, set[sockets.Endpoint]] = {}
    former: dict[sockets.Endpoint, str] = {}
    seen: set[sockets.Endpoint] = set()
    spared_until: dict[sockets.Endpoint, float] = {}
    ports = {split_address(address)[1] for address in addresses}
    while True:
        for address in addresses:
            found = sockets.endpoints(*split_address(address)) or current.get(address, set())
            former.update(dict.fromkeys(current.get(address, set()) - found, address))
            current[address] = found
        addressed = set().union(*current.values())
        former = {each: name for each, name in former.items() if each not in addressed}
        used = {each.remote for each in sockets.bytes_moved()} if former else set()
        for endpoint in set(former) - (seen - used):
            # A name with several addresses may give only some of them each time.
            result = _probe(endpoint)
            if result.present and time.monotonic() < spared_until.get(endpoint, 0.0):
                continue
            # Its calls still wait here, and would take tokens and gradients. Their connections are known
            # only by the host, which another task may share or get later.
            is_shared = any(each[0] == endpoint[0] for each in addressed)
            left_calls = result.status is Status.SILENT and endpoint not in seen and not is_shared
            if left_calls or (endpoint in used and _is_gone(result, current[former[endpoint]])):
                logger.warning("%s has moved, so the connections to %s end.", former[endpoint], endpoint[0])
                _cut(endpoint, ports if left_calls else ())
                spared_until[endpoint] = time.monotonic() + _CUT_AGAIN_SECS * result.present
        seen = set(former)
        time.sleep(max(_LOOK_SECS, len(addresses) / _LOOK_UPS_PER_SEC))


def _probe(endpoint: sockets.Endpoint) -> Probe:
    return probe("[{}]:{}".format(*endpoint), _PROBE_SECS)


def _is_gone(former: Probe, current: Iterable[sockets.Endpoint]) -> bool:
    """Whether the process at a former address has ended, or another one serves in its place."""
    if former.status is not Status.SERVING:
        return not former.present
    successors = {_probe(each).incarnation for each in current} - {""}
    return bool(successors) and former.incarnation not in successors


def _cut(endpoint: sockets.Endpoint, own_ports: Collection[int]) -> None:
    """Ends the connections to the endpoint, and those from its host to the ports."""
    sockets.cut(
        lambda each: each.remote == endpoint
        or (each.remote[0] == endpoint[0] and each.local_port in own_ports)
    )
