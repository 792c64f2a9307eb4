"""What a worker's graph has to share with the chief's, and how it differs if it does not."""

from __future__ import annotations

from typing import Any, Mapping

ANOTHER_MODEL = "another"
"""Stands for the signature of a growing graph that cannot be the marker's."""


def is_same_model(ours: Mapping[str, Any], chiefs: Mapping[str, Any]) -> bool:
    """For graphs that grow: whether one may be an earlier state of the other."""
    here, there = ours["variables"].items(), chiefs.get("variables", {}).items()
    return bool(here <= there or there <= here)


def differences(ours: Mapping[str, Any], chiefs: Mapping[str, Any], coupled: bool) -> list[str]:
    """Those that could only end in a hang or in a misleading error."""
    if not chiefs:
        return []

    def differs(what: str, here: object, there: object) -> str:
        return f"{what} is {here} here and {there} on the chief"

    found = [
        differs(f"variable {name}", here, chiefs["variables"][name])
        for name, here in ours["variables"].items()
        if _clash(here, chiefs["variables"].get(name, here))
    ]
    if coupled and ours["workers"] and chiefs["workers"] and ours["workers"] != chiefs["workers"]:
        found.append(differs("the number of workers", ours["workers"], chiefs["workers"]))
    key = "replicas_to_aggregate"
    if ours[key] and ours[key] != chiefs[key]:
        found.append(differs(key, ours[key], chiefs[key] or "unset"))
    unknown = sorted(set(ours["barrier queues"]) - set(chiefs["barrier queues"]))
    if coupled and unknown and chiefs["barrier queues"]:
        found.append(f"the chief has no barrier queue {', '.join(unknown)}")
    return found


def _clash(here: str, there: str) -> bool:
    """A variable on another device is a separate one, which this task may yet initialise itself."""
    (form, device), (chiefs_form, chiefs_device) = (each.split(" on ") for each in (here, there))
    return device == chiefs_device and form != chiefs_form and "any shape" not in form + chiefs_form


def unreachable(names: list[str], ours: Mapping[str, Any], chiefs: Mapping[str, Any]) -> list[str]:
    """Those of the uninitialised variables that the chief is never going to initialise."""
    known = chiefs.get("variables")
    return [
        f"{name} ({ours['variables'][name]}; on the chief: {known.get(name, 'absent')})"
        for name in names
        if known is not None and name in ours["variables"] and known.get(name) != ours["variables"][name]
    ]
