"""Input that the workers share through a queue, so that they may come and go."""

from __future__ import annotations

from typing import Any, Callable

from .inputs.elastic.dataset import ElasticDataset, tagged_records
from .inputs.elastic.items import Items
from .inputs.elastic.ranges import file_ranges, read_lines, read_tfrecords
from .inputs.elastic.source import Source
from .runtime.compat import tf

__all__ = ["elastic_dataset", "file_ranges", "read_lines", "read_tfrecords"]


def elastic_dataset(
    items: Any, read: Callable[..., Any], epochs: int | None = 1, seed: int | None = None
) -> Any:
    """A `tf.data.Dataset` of the records of whichever items this worker takes. It replaces `shard`.

    Args:
      items: A pattern of files, or a list of names, numbers, arrays or tuples. Every worker gives the same.
      read: Gets one item as a tensor, or a tuple's parts as tensors, and returns a dataset of its records.
      epochs: How often the workers go through the items together. `None` is without end.
      seed: Shuffles the items for each epoch. With `None` they keep their order.
    """
    if not callable(read):
        raise TypeError(f"read must be a function such as tf.data.TFRecordDataset, not {read!r}.")
    graph = tf.get_default_graph()
    if graph.building_function:
        raise ValueError(
            "elastic_dataset was called inside a function that TensorFlow traces, where no session can find "
            "it. Call it outside, and put what is done to each item in `read`."
        )
    source = Source(Items(items, epochs, seed), read, graph)
    return ElasticDataset(source, tagged_records(source))
