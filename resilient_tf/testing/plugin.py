"""The pytest fixtures. TensorFlow is imported only by a test that uses it."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, Callable, Iterator

import pytest

if TYPE_CHECKING:
    from .cluster import Cluster


@pytest.fixture
def make_cluster() -> Iterator[Callable[..., Cluster]]:
    """Makes a `resilient_tf.testing.Cluster` from its arguments, and closes it after the test."""
    from .cluster import Cluster

    with contextlib.ExitStack() as stack:

        def make(*args: Any, **kwargs: Any) -> Cluster:
            return stack.enter_context(Cluster(*args, **kwargs))

        yield make


@pytest.fixture
def cluster(make_cluster: Callable[..., Cluster]) -> Cluster:
    """A `resilient_tf.testing.Cluster` of 2 parameter servers and 2 workers, with private disks."""
    return make_cluster(ps=2, workers=2, private_disks=True)
