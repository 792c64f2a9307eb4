"""`resilient-tf report`."""

import html.parser
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from resilient_tf import cli
from resilient_tf.storage.stores import open_store
from tests.stores import gcs_url  # noqa: F401

VERSION_1 = Path(__file__).parent / "data" / "run_v1"
HOSTILE = "</title></svg><script>document.title='x'</script><img src=x> [red]a[/b] \x1b[2J \ud800"


@pytest.fixture
def report(capsys):
    def run(*words):
        assert cli.main(["report", *map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def write_log(directory, lines):
    directory.mkdir(exist_ok=True)
    (directory / "resilient_tf.events.3000.jsonl").write_bytes(b"\n".join(lines))


def line(**fields):
    return json.dumps({"version": 1, "time": 1772330950.0, **fields}).encode()


def test_a_version_1_log(report):
    found = report(VERSION_1)
    assert [(fault["where"], fault["action"], fault["steps_lost"]) for fault in found["faults"]] == [
        ("/job:ps/task:1", "restore", 50),
        ("/job:worker/task:0", "restore", 40),
    ]
    assert [fault["seconds_lost"] for fault in found["faults"]] == pytest.approx([11 + 5, 30 + 4])
    assert (found["state"], found["step"], found["steps_lost"]) == ("finished", 4510, 90)
    assert (found["checkpoint_count"], found["failed_save_count"], found["garbled_lines"]) == (1, 1, 0)
    assert found["goodput"] == pytest.approx(0.9)


def test_the_items_of_a_queue_by_worker(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    done, leased = {"/job:worker/task:10": 1200, "/job:worker/task:2": 7}, {"/job:worker/task:2": 3}
    write_log(tmp_path, [line(kind="queue", items_done=done, items_leased=leased, items_left=40)])
    assert cli.main(["report", str(tmp_path), "--html", str(tmp_path / "page.html")]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "1,207, 3, 40" in shown and "worker:2 7 3 worker:10 1,200 0" in shown
    assert "Items by worker" in (tmp_path / "page.html").read_text()


def test_a_run_in_a_bucket_by_the_path_that_the_script_gave(report, gcs_url, monkeypatch):  # noqa: F811
    for path in VERSION_1.iterdir():
        open_store(gcs_url).write(f"train/{path.name}", path.read_bytes())
    monkeypatch.setenv("RESILIENT_TF_ROOT", gcs_url)
    assert report("/tmp/train") == {**report(f"file://{VERSION_1}"), "url": f"{gcs_url}/train"}


def test_bad_lines_are_skipped_and_counted(report, tmp_path):
    shutil.copytree(VERSION_1, tmp_path / "run")
    garbled = [b"\xff\x00", b"[1]", b"[" * 5000, b"x" * 500_000, line(), line(kind="recovery")[:-9]]
    garbled += [line(kind="recovery", **{name: value}) for name, value in [("step", "7"), ("seconds", None)]]
    garbled += [line(kind="recovery", time=time) for time in (float("nan"), 1e300, -1)]
    write_log(tmp_path / "run", [*garbled, line(version=2), line(kind="novel", novel_field=1)])
    found = report(tmp_path / "run")
    assert (found["garbled_lines"], found["fault_count"]) == (len(garbled), 2)
    assert "newer format: 1" in found["notes"][1]


@pytest.mark.parametrize(
    ("name", "message"), [("absent", "has no run log"), ("junk", "garbled: 1"), ("gs:/x", "malformed URL")]
)
def test_nothing_to_report(tmp_path, monkeypatch, capsys, name, message):
    monkeypatch.chdir(tmp_path)
    write_log(tmp_path / "junk", [b"junk"])
    assert cli.main(["report", name]) == 1
    assert message in capsys.readouterr().err


@pytest.fixture
def hostile_page(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    directory = tmp_path / "<img src=x>[red]"
    shutil.copytree(VERSION_1, directory)
    fields = dict.fromkeys(["cause", "where", "action"], HOSTILE)
    kinds = ["recovery", "checkpoint", "save_failed", "end"]
    write_log(directory, [line(kind=kind, task="/job:worker/task:0", **fields) for kind in kinds])
    assert cli.main(["report", str(directory), "--html", str(tmp_path / "page.html")]) == 0
    return tmp_path / "page.html", capsys.readouterr().out


def test_error_text_and_paths_stay_text(hostile_page):
    page, screen = hostile_page
    assert "[red]a[/b] \\x1b[2J" in screen and "\x1b" not in screen
    tags, texts, parser = set(), [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, attributes: tags.add(tag), texts.append
    parser.feed(page.read_text(encoding="utf-8"))
    assert "svg" in tags and not tags & {"script", "img"}
    assert any(text.startswith("</title></svg><script>") for text in texts)


@pytest.mark.slow
def test_the_page_in_a_browser(hostile_page):
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    quiet = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-quic",
        "--disable-sync",
    ]
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium, args=quiet).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(hostile_page[0].as_uri())
        assert page.title().startswith("Run report") and requests == [hostile_page[0].as_uri()]
        assert page.locator("polyline").bounding_box()["width"] > 500
        page.locator(".fault circle").nth(1).click(force=True)
        assert "chief died" in page.locator("tr:target").inner_text()
        page.set_viewport_size({"width": 380, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 380


def report_in_a_process(directory):
    """The report, and the peak memory in KiB."""
    program = (
        "import re, sys; from resilient_tf import cli; cli.main(sys.argv[1:]);"
        "assert 'tensorflow' not in sys.modules;"
        "print(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read()).group(1), file=sys.stderr)"
    )
    command = [sys.executable, "-c", program, "report", str(directory), "--json", "--html", os.devnull]
    done = subprocess.run(command, capture_output=True, check=True, cwd=Path(cli.__file__).parents[2])
    return json.loads(done.stdout), int(done.stderr)


needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@needs_proc
def test_tensorflow_is_not_imported():
    assert report_in_a_process(VERSION_1)[0]["fault_count"] == 2


@needs_proc
@pytest.mark.slow
def test_a_million_events_take_little_memory(tmp_path):
    kinds = ["recovery", *["checkpoint"] * 9, *["progress"] * 90]
    with open(tmp_path / "resilient_tf.events.1.jsonl", "w") as file:
        for i in range(1_000_000):
            file.write(f'{{"version":1,"kind":"{kinds[i % 100]}","time":{i},"step":{i},"action":"rejoin"}}\n')
    found, peak = report_in_a_process(tmp_path)
    assert (found["fault_count"], found["checkpoint_count"], found["step"]) == (10_000, 90_000, 999_999)
    assert peak - report_in_a_process(VERSION_1)[1] < 20 * 1024


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "workers", "culprit"),
    # With several asynchronous workers, none knows the very last step before a PS is lost.
    [
        ("killed-ps", 1, "/job:ps/task:0"),
        ("reset", 2, "/job:ps/task:0"),
        ("killed-chief", 2, "/job:worker/task:0"),
    ],
)
def test_the_report_agrees_with_a_drill(report, tmp_path, capsys, fault, workers, culprit):
    words = [
        "drill",
        "--no-stock",
        "--json",
        f"--fault={fault}",
        f"--workers={workers}",
        f"--keep={tmp_path}",
    ]
    assert cli.main(words) == 0
    drilled = json.loads(capsys.readouterr().out)["faults"][0]["resilient"]
    found = report(drilled["run"])
    assert [each["where"] for each in found["faults"]] == [culprit]
    assert (found["steps_lost"], found["state"]) == (drilled["steps_lost"], "finished")
