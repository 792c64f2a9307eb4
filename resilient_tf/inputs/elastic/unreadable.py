"""Finds the item behind an error in the input. TensorFlow's message often names no file."""

from __future__ import annotations

import re
from typing import Any

from ...runtime import compat
from ...runtime.compat import tf
from .leases import Lessee
from .source import Source

_PROBE_MILLISECS = 30_000
_MOST_NAMED = 8


def is_from(take: Any, error: BaseException) -> bool:
    pattern = rf"\[\[(\{{\{{)?(node )?{re.escape(take.name)}(\}}\}}|\]\]| )"
    return isinstance(error, tf.errors.OpError) and bool(re.search(pattern, error.message))


class Suspects:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._fails: dict[int, bool] = {}

    def blame(self, lessee: Lessee, error: Any) -> Exception:
        """Marks them, so that only the chief takes them again. Returns the error with their names."""
        held = [each.number for each in lessee.ledger.shares]
        unreadable = list(filter(self._is_unreadable, held))
        for number in unreadable or held:
            lessee.ledger.note_unreadable(number)
        names = [self._source.items.name(each) for each in unreadable or held]
        if not names:
            return error
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        what = "Cannot read the item" if unreadable else "The input failed on a record of"
        message = (
            f"{what} {' or '.join(names[:_MOST_NAMED])}{more}. Repair it and start again, or catch such "
            f"records in the `read` function.\n{error.message}"
        )
        return type(error)(error.node_def, error.op, message)

    def _is_unreadable(self, number: int) -> bool:
        if number not in self._fails:
            self._fails[number] = self._fails_alone(number)
        return self._fails[number]

    def _fails_alone(self, number: int) -> bool:
        source, config = self._source, tf.ConfigProto(device_count={"GPU": 0})
        fields = zip(source.items.fields(number), source.items.dtypes)
        with tf.Graph().as_default():
            try:
                records = compat.converted(source.read)(*(tf.constant(each, kind) for each, kind in fields))
                count = records.reduce(0, tf.autograph.experimental.do_not_convert(lambda n, _: n + 1))
            except Exception:
                return False  # It needs something of the script's graph, or that of a function.
            with compat.OwnSession(config=config) as session:
                try:
                    session.run(count, options=tf.RunOptions(timeout_in_ms=_PROBE_MILLISECS))
                except (tf.errors.DeadlineExceededError, tf.errors.FailedPreconditionError):
                    return False
                except tf.errors.OpError:
                    return True
        return False
