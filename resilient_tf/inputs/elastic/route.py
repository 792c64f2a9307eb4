"""What lies between an elastic dataset's last stage and the iterator."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from ...errors import InputError
from ...runtime import compat
from ..recipe import BATCHES, Recipe
from . import source as sources

# They keep the order and read no further than they give, or they only drop, which delays the credit.
_IN_ORDER = re.compile(
    r"Identity$|(Experimental)?(Map|ParallelMap|Prefetch|Options|Model|Optimize|Finalize|Filter|"
    r"ParallelFilter|IgnoreErrors|ParseExample|MaxIntraOpParallelism|PrivateThreadPool|ThreadPool|"
    r"SetStatsAggregator|LatencyStats|BytesProducedStats|Scan|Zip|Sleep)Dataset"
)
_REFUSED = {
    r"Repeat": "repeat() would never get new items. Give epochs to elastic_dataset, or None for no end",
    r"Shard": "shard() would drop records that no other worker gets. Remove it: the queue does the sharing",
    r"Cache|Snapshot": "a cache would keep one worker's share. Remove it",
    r"Take|Skip": "take() or skip() would drop records. Move it into the `read` function",
}


class Route(NamedTuple):
    source: sources.Source
    elements_per_take: int
    """At least how many of the last stage's elements one batch is made of, or 0 if that is not known."""
    unknown_stage: str
    may_reorder: bool
    """Whether the options let parallel stages give their elements in any order."""


def find_route(recipe: Recipe, graph: Any) -> Route | None:
    """`None` for a pipeline with no elastic dataset."""
    paths = _paths_to_sources(recipe, recipe.end, graph)
    if not paths:
        return None
    if len(paths) > 1:
        raise InputError("One pipeline has two elastic datasets. Give all the items to one of them.")
    source, stages = paths[0]
    elements, unknown = 1, ""
    for node in stages:
        if recipe.epochs(node) == 1 and node.op == "RepeatDataset":
            continue
        _check(recipe, node, graph)
        if BATCHES.match(node.op):
            size = recipe.constant(node, _size_index(node))
        else:
            size = 1 if _IN_ORDER.match(node.op) else None
        is_sloppy = compat.is_sloppy(node) or (
            recipe.has_sloppy_options and re.search(r"Parallel|ParseExample", node.op)
        )
        if not size or is_sloppy:
            unknown = unknown or node.op
        elements *= size or 0
    return Route(source, 0 if unknown else elements, unknown, recipe.has_sloppy_options)


def _paths_to_sources(recipe: Recipe, node: Any, graph: Any) -> list[tuple[sources.Source, list[Any]]]:
    source = sources.marked(recipe.constant(node, 1), graph) if node.op == "TakeDataset" else None
    if source is not None:
        return [(source, [])]
    return [
        (source, [*stages, node])
        for each in recipe.datasets_into(node)
        for source, stages in _paths_to_sources(recipe, each, graph)
    ]


def _size_index(node: Any) -> int:
    return 1 + len(node.attr["Targuments"].list.type) if "MapAnd" in node.op else 1


def _check(recipe: Recipe, node: Any, graph: Any) -> None:
    if recipe.epochs(node) == 1:
        return
    for pattern, reason in _REFUSED.items():
        if re.search(pattern, node.op):
            raise InputError(f"After an elastic dataset, {reason}.")
    others = [each for each in recipe.datasets_into(node) if not _paths_to_sources(recipe, each, graph)]
    if others and not (node.op == "ZipDataset" and all(_only_counts(recipe, each) for each in others)):
        raise InputError(
            f"An elastic dataset is combined with another dataset ({node.op}), which every worker would "
            "read whole. Combine them in the `read` function."
        )


def _only_counts(recipe: Recipe, node: Any) -> bool:
    """Whether it is what `enumerate` zips with, or cannot end for another reason."""
    if node.op == "RewriteDataset":
        return all(_only_counts(recipe, each) for each in recipe.datasets_into(node))
    return bool(node.op == "RangeDataset" or recipe.is_endless_at(node))
