"""What the end of a run's log says of the job now."""

from __future__ import annotations

import time

from ..storage.base import Store
from ..storage.resolver import is_url
from .log_file import LogReader
from .story import Story

_FILES = 2
# Wide enough for clocks that disagree.
_RECENT_SECS = 600.0
# A live chief writes at least every 5 s, and its log reaches a bucket up to 5 s later.
_WATCH_SECS, _WATCH_BUCKET_SECS = 6.0, 12.0


def recent_story(store: Store) -> Story:
    log, story = LogReader(store), Story()
    del log.files[:-_FILES]
    for event in log:
        story.add(event)
    return story


def is_stale(story: Story) -> bool:
    return time.time() - story.last_time > _RECENT_SECS


def is_live(store: Store) -> bool:
    """A killed chief leaves no last word, so this watches whether the log still grows."""
    first = recent_story(store)
    deadline = time.monotonic() + (_WATCH_BUCKET_SECS if is_url(store.url) else _WATCH_SECS)
    while first.state == "running" and not is_stale(first) and time.monotonic() < deadline:
        time.sleep(0.5)
        if recent_story(store).last_time != first.last_time:
            return True
    return False
