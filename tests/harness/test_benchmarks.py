import json
import math

import pytest

from benchmarks import report
from benchmarks.cases import CASES


@pytest.mark.parametrize(
    ("seconds", "errors", "met"),
    [
        ([0.5, 2.0], [], True),
        ([0.5, 0.5, 2.1], [], False),
        ([math.inf], [], False),
        ([0.5], ["crash"], False),
    ],
)
def test_a_bound_must_hold_in_every_run(seconds, errors, met):
    entry = report.entry_for(CASES["reset-ps"], {"time to recover": {"ours": seconds}}, errors, "")
    assert entry["measures"][1]["met"] is met


@pytest.mark.parametrize(
    ("samples", "met"), [({"stock": [1.1]}, True), ({"stock": [1.0]}, False), ({}, None)]
)
def test_a_ratio_needs_both_sides(samples, met):
    entry = report.entry_for(CASES["restore"], {"restore": {"ours": [2.6], **samples}}, [], "")
    assert entry["measures"][0]["met"] is met


def test_results_add_up_and_tell_of_a_job_that_hung(tmp_path):
    pytest.importorskip("matplotlib")
    samples = {"steps lost": {"ours": [0], "stock": [math.nan]}, "time to recover": {"stock": [math.inf]}}
    for name in ("reset-ps", "killed-chief"):
        report.record(tmp_path, name, report.entry_for(CASES[name], samples, [], ""))
    assert list(json.loads((tmp_path / "results.json").read_text())["cases"]) == ["reset-ps", "killed-chief"]
    table = (tmp_path / "results.md").read_text()
    assert "| reset-ps | steps lost | 0 (n=1) | unknown |" in table
    assert "| reset-ps | time to recover (s) |  | not back (n=1) |" in table
    assert (tmp_path / "killed-chief.png").stat().st_size
