"""The chiefs that this process has been and has worked with, by their terms."""

from __future__ import annotations

own: set[int] = set()
joined: set[int] = set()
