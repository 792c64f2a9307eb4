"""Separate hosts: a network namespace with a name and an address for each, on a bridge that leads nowhere."""

from __future__ import annotations

import dataclasses
import functools
import ipaddress
import shutil
import subprocess
from pathlib import Path

from . import linux

PORT = 2222
_NETWORK = ipaddress.ip_network("10.77.0.0/16")
_NOBODY = "02:00:00:00:00:01"


@functools.lru_cache(maxsize=None)
def why_unavailable() -> str | None:
    missing = [each for each in ("ip", "nsenter", "unshare") if shutil.which(each) is None]
    if missing:
        return f"Separate hosts need the program {missing[0]}, from iproute2 or util-linux."
    trial = ["unshare", "--net", "--mount", "ip", "link", "add", "trial", "type", "bridge"]
    refusal = subprocess.run(trial, capture_output=True, text=True)
    return f"Separate hosts need root on Linux ({refusal.stderr.strip()})." if refusal.returncode else None


@dataclasses.dataclass(frozen=True)
class Host:
    name: str
    address: str
    holder: int
    """The process that keeps its namespace."""
    names_file: str

    def enter(self) -> None:
        """For a process with one thread."""
        linux.join_network(self.holder, self.name)
        linux.mount_privately(self.names_file, "/etc/hosts")


class Bridge:
    def __init__(self, directory: Path) -> None:
        self._holders: list[subprocess.Popen[bytes]] = []
        self._named: dict[str, Host] = {}
        self._names_file = directory / "hosts"
        self._hub = self._new_namespace()
        _ip(self._hub, "link add hub type bridge", "link set hub up")

    def add(self, name: str) -> Host:
        """A name that was another host's leads to this one from now on."""
        address = _NETWORK[len(self._holders)]
        self._named[name] = host = Host(name, str(address), self._new_namespace(), str(self._names_file))
        _ip(
            self._hub,
            f"link add {_socket(host)} type veth peer name eth0 netns {host.holder}",
            f"link set {_socket(host)} master hub up",
        )
        _ip(
            host.holder,
            "link set lo up",
            f"address add {address}/{_NETWORK.prefixlen} dev eth0",
            "link set eth0 up",
        )
        # In place and never shorter, since running tasks have this very file mounted.
        lines = [f"{each.address:<15} {each.name}\n" for each in self._named.values()]
        with open(self._names_file, "r+" if self._names_file.exists() else "w") as file:
            file.write("".join(["127.0.0.1 localhost\n", *lines]))
        return host

    def plug(self, host: Host, is_in: bool) -> None:
        _ip(self._hub, f"link set {_socket(host)} {'master hub' if is_in else 'nomaster'}")

    def connect(self, first: Host, second: Host, is_joined: bool) -> None:
        """Apart, each sends its packets for the other to a card that nobody has."""
        for own, other in ((first, second), (second, first)):
            entry = f"{other.address} dev eth0"
            _ip(
                own.holder,
                f"neigh flush to {entry} nud permanent"
                if is_joined
                else f"neigh replace {entry} lladdr {_NOBODY} nud permanent",
            )

    def close(self) -> None:
        for holder in self._holders:
            holder.kill()
            holder.communicate()

    def _new_namespace(self) -> int:
        # It ends with this process, which holds its input open.
        command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        holder = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        self._holders.append(holder)
        assert holder.stdout is not None
        if not holder.stdout.readline():
            raise OSError("A network namespace could not be made.")
        return holder.pid


def _socket(host: Host) -> str:
    return f"to{host.holder}"


def _ip(holder: int, *commands: str) -> None:
    batch = ["nsenter", f"--target={holder}", "--net", "ip", "-batch", "-"]
    subprocess.run(batch, input="\n".join(commands), text=True, check=True)
