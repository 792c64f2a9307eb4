"""Ends a server's connections to a host that its task has left.

A frozen or unplugged host never closes them, and no heartbeat travels between two parameter servers. So
gRPC would go on using them after the task's name has come to mean another host.
"""

from __future__ import annotations

import contextlib
import ipaddress
import threading
import time
from typing import Iterable

from ..log import logger
from . import sockets
from .probe import probe, split_address

_LOOK_SECS = 2.0
_LOOK_UPS_PER_SEC = 5
_PROBE_SECS = 2.0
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
    while True:
        for address in addresses:
            found = sockets.endpoints(*split_address(address)) or current.get(address, set())
            former.update(dict.fromkeys(current.get(address, set()) - found, address))
            current[address] = found
        former = {each: name for each, name in former.items() if each not in set().union(*current.values())}
        used = {each.remote for each in sockets.bytes_moved()} if former else set()
        for endpoint in used.intersection(former):
            # A name with several addresses may give only some of them each time.
            if not probe("[{}]:{}".format(*endpoint), _PROBE_SECS).present:
                logger.warning("%s has moved, so the connections to %s end.", former[endpoint], endpoint[0])
                sockets.cut(lambda each: each.remote == endpoint)  # noqa: B023
        time.sleep(max(_LOOK_SECS, len(addresses) / _LOOK_UPS_PER_SEC))
