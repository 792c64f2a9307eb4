"""Keeps Estimator's evaluator for as long as the run: stock's ends only at `max_steps`, or by pruning."""

from __future__ import annotations

import functools
import time
from typing import Any

from ..checkpoint import lookup
from ..checkpoint.overtaken import unless_overtaken
from ..log import logger
from ..options import Options
from ..runtime import compat
from ..runtime.process import process

# The mark of an earlier run stays until the new chief has opened its session.
_NEW_CHIEF_SECS = 120.0


def end_with_the_run(training: Any) -> None:
    view = compat.EvaluatorView(training)
    stock = view.evaluate_once
    began, unfinished = time.monotonic(), set()

    def evaluate_newest(executor: Any, *args: Any) -> Any:
        chosen = view.latest_checkpoint(executor)
        with unless_overtaken(chosen, lambda: view.latest_checkpoint(executor) != chosen):
            return stock(executor, *args)
        return None, False  # No result, and no reason to stop.

    @functools.wraps(stock)
    def evaluate_once(executor: Any, evaluator: Any, listener: Any, throttle_secs: float) -> Any:
        directory = view.model_dir(executor)
        if process.is_under_run:
            process.say("This task only evaluates, and ends when the run does.")
        has_finished = lookup.has_finished(directory, Options())
        if not has_finished:
            unfinished.add(directory)
        if not has_finished or (directory not in unfinished and time.monotonic() < began + _NEW_CHIEF_SECS):
            return evaluate_newest(executor, evaluator, listener, throttle_secs)
        logger.info("The run has finished, so this evaluation is the last.")
        view.make_last(evaluator)
        return stock(executor, evaluator, listener, 0)[0], True

    view.replace(evaluate_once)
