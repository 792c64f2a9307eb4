"""The dataset that users get, which carries a tag beside each record for as long as it can.

A tagged element is `((value, place), ordinal)`. The last stage strips the tags and tells the ledger, so
the order in which steps get records is known whatever was shuffled or filtered before.
"""

from __future__ import annotations

import re
from typing import Any, Callable

from ...runtime import compat
from ...runtime.compat import tf
from .callbacks import call_python
from .ledger import INDEX_BITS
from .ranges import READER_NAME, FileRange
from .source import NO_LEASE, ORDINAL_BITS, Source

_ENDLESS = (1 << 63) - 1
_MAY_DIFFER = re.compile(r"Random|Multinomial|Shuffle|Generator|Sampling|PyFunc|Dequeue|GetNext")
_Dataset = tf.data.Dataset
_as_written = tf.autograph.experimental.do_not_convert()


class ElasticDataset(compat.DatasetV1Adapter):
    """Any other transformation applies to the stripped dataset, and `route` works out what it does."""

    def __init__(self, source: Source, tagged: Any, is_batched: bool = False, stripped: Any = None) -> None:
        self._source, self._tagged, self._is_batched = source, tagged, is_batched
        if stripped is None:
            stripped = (_strip_batches if is_batched else _strip_records)(source, tagged).take(source.mark)
        self._stripped = stripped
        super().__init__(stripped)

    def shuffle(self, *args: Any, **kwargs: Any) -> Any:
        return self._with(self._tagged.shuffle(*args, **kwargs))

    def batch(self, *args: Any, **kwargs: Any) -> Any:
        return ElasticDataset(self._source, self._tagged.batch(*args, **kwargs), True)

    def map(self, map_func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = _unpacking(map_func)

        @_as_written
        def map_value(placed: Any, ordinal: Any) -> Any:
            value = call(placed[0])
            return (tuple(value) if isinstance(value, list) else value, placed[1]), ordinal

        return self._with(self._tagged.map(map_value, *args, **kwargs))

    def filter(self, predicate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = _unpacking(predicate)

        @_as_written
        def judge(placed: Any, ordinal: Any) -> Any:
            return call(placed[0]), (placed, ordinal)

        def dropped(is_kept: Any, element: Any) -> Any:
            if is_kept.dtype != tf.bool or not is_kept.shape.is_compatible_with([]):
                raise ValueError("`predicate` must return a scalar boolean tensor.")
            tags = _tags(*element)
            return tags[: tf.shape(tags)[0] * (1 - tf.cast(is_kept, tf.int32))]

        judged = _reporting(self._source, self._tagged.map(judge), dropped, are_dropped=True)
        kept = judged.filter(_as_written(lambda is_kept, _: is_kept), *args, **kwargs)
        return self._with(kept.map(_as_written(lambda _, element: element)))

    def prefetch(self, *args: Any, **kwargs: Any) -> Any:
        return self._with_both(lambda each: each.prefetch(*args, **kwargs))

    def with_options(self, *args: Any, **kwargs: Any) -> Any:
        return self._with_both(lambda each: each.with_options(*args, **kwargs))

    def repeat(self, count: Any = None, *args: Any, **kwargs: Any) -> Any:
        return self if isinstance(count, int) and count == 1 else super().repeat(count, *args, **kwargs)

    def _with(self, tagged: Any) -> ElasticDataset:
        return ElasticDataset(self._source, tagged, self._is_batched)

    def _with_both(self, change: Callable[[Any], Any]) -> ElasticDataset:
        """For a stage that keeps the order. A last prefetch then hides the cost of stripping too."""
        return ElasticDataset(self._source, change(self._tagged), self._is_batched, change(self._stripped))


def tagged_records(source: Source) -> Any:
    """Takes a lease each time that it needs more records."""
    read = compat.converted(source.read)
    dtypes, shapes = source.items.dtypes, source.items.shapes

    @_as_written
    def lease(pass_id: Any, ordinal: Any) -> Any:
        values = call_python(source.next, [pass_id, ordinal], [tf.int64, tf.int64, tf.bool, *dtypes])
        for value, shape in zip(values, [[], [], [None], *shapes]):
            value.set_shape(shape)
        return tuple(values)

    @_as_written
    def records(number: Any, below: Any, mask: Any, *fields: Any) -> Any:
        own = _read(source, read, fields)
        first = number * (1 << INDEX_BITS)
        return _untrained(_Dataset.zip((own, _Dataset.range(first, _ENDLESS))), first, below, mask)

    @_as_written
    def one_pass(_: Any) -> Any:
        pass_id = _scalar(source.open, [], tf.int64)
        leases = _Dataset.range(_ENDLESS).map(_as_written(lambda ordinal: lease(pass_id, ordinal)))
        is_granted = _as_written(lambda number, *_: tf.not_equal(number, NO_LEASE))
        placed = compat.take_while(leases, is_granted).flat_map(records)
        return _Dataset.zip((placed, _Dataset.range(pass_id * (1 << ORDINAL_BITS), _ENDLESS)))

    return _Dataset.range(1).flat_map(one_pass)


def _read(source: Source, read: Callable[..., Any], fields: Any) -> Any:
    if isinstance(source.items.values[0], FileRange) and isinstance(source.read, type):
        raise TypeError(
            f"{source.read.__name__} cannot read a range of a file. Use resilient_tf.data.read_lines or "
            "resilient_tf.data.read_tfrecords."
        )
    records = read(*fields)
    if not hasattr(records, "element_spec"):
        raise TypeError(f"read must return a tf.data.Dataset, not a {type(records).__name__}.")
    traced = tf.get_default_graph().as_graph_def()
    nodes = [*traced.node, *(node for function in traced.library.function for node in function.node_def)]
    source.is_repeatable = not any(map(_may_differ, nodes))
    return records


def _may_differ(node: Any) -> bool:
    is_foreign = "Dataset" in node.op and not hasattr(tf.raw_ops, node.op)
    return READER_NAME not in node.name and bool(
        _MAY_DIFFER.search(node.op) or is_foreign or compat.is_sloppy(node)
    )


def _untrained(placed: Any, first: Any, below: Any, mask: Any) -> Any:
    """Only an item that comes back with a ragged edge pays for the filter."""
    size, padded = tf.size(mask, out_type=tf.int64), tf.concat([mask, [False]], 0)
    is_ragged, rest = tf.cast(size > 0, tf.int64), placed.skip(below)
    filtered = rest.filter(_as_written(lambda _, place: ~padded[tf.minimum(place - first - below, size)]))
    return filtered.take(-is_ragged).concatenate(rest.take(is_ragged - 1))


def _unpacking(function: Callable[..., Any]) -> Callable[[Any], Any]:
    converted = compat.converted(function)
    return lambda value: converted(*value) if type(value) is tuple else converted(value)


def _scalar(function: Callable[..., Any], arguments: list[Any], dtype: Any) -> Any:
    value = call_python(function, arguments, dtype)
    value.set_shape([])
    return value


def _tags(placed: Any, ordinal: Any) -> Any:
    return tf.reshape(tf.stack([placed[1], ordinal], axis=-1), [-1, 2])


def _strip_batches(source: Source, tagged: Any) -> Any:
    @_as_written
    def strip(placed: Any, ordinal: Any) -> Any:
        return placed[0], _scalar(source.note_batch, [placed[1], ordinal], tf.bool)

    return tagged.map(strip).map(_as_written(lambda value, _: value))


def _strip_records(source: Source, tagged: Any) -> Any:
    return _reporting(source, tagged, _tags, are_dropped=False).map(_as_written(lambda placed, _: placed[0]))


def _reporting(source: Source, pairs: Any, tags_of: Callable[[Any, Any], Any], are_dropped: bool) -> Any:
    """Gives the same elements. It gathers tags, since a call into Python for each record is too slow."""

    @_as_written
    def gather(state: Any, pair: Any) -> Any:
        gathered, seen, stride = state
        gathered = tf.concat([gathered, tags_of(*pair)], 0)
        gathered.set_shape([None, 2])

        def report() -> Any:
            following = _scalar(source.note_records, [gathered, stride, are_dropped], tf.int64)
            return gathered[:0], tf.zeros_like(seen), following

        return tuple(tf.cond(seen + 1 >= stride, report, lambda: (gathered, seen + 1, stride))), pair

    start = tf.zeros([0, 2], tf.int64), tf.constant(0, tf.int64), tf.constant(1, tf.int64)
    return compat.scan(pairs, start, gather)
