"""The manual's examples run. Those of docs/testing.md have a test of their own."""

import re
import types
from pathlib import Path

import pytest

import resilient_tf as rtf
from resilient_tf.runtime.compat import tf

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *(page for page in sorted(ROOT.glob("docs/*.md")) if page.name != "testing.md")]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs(code, graph, server_master, tmp_path):
    train_op, directory = tf.train.get_or_create_global_step().assign_add(1), str(tmp_path / "run")
    with rtf.ResilientMonitoredSession(checkpoint_dir=directory) as sess:
        sess.run(train_op)
    local_code = re.sub(r'"gs://bucket/run[^"]*"', repr(directory), code).replace("/scratch", str(tmp_path))
    local_code = local_code.replace("/data/", f"{tmp_path}/")
    with tf.python_io.TFRecordWriter(str(tmp_path / "clicks-0.tfrecord")) as writer:
        writer.write(b"1")
    assert "://bucket/run" not in local_code
    with tf.Session() as sess:
        sess.run(tf.global_variables_initializer())
        names = {
            "rtf": rtf,
            "tf": tf,
            "parse": tf.strings.to_number,
            "ps_hosts": ["ps-0:2222"],
            "sess": sess,
            "train_op": train_op,
            "feed_dict": {},
            "batches": [{}] * 3,
            "evaluate": lambda prefix: tf.train.load_variable(prefix, "global_step"),
            "server": types.SimpleNamespace(target=server_master),
            "is_chief": True,
            "hooks": [tf.train.StopAtStepHook(last_step=3)],
        }
        exec(local_code, names)


def test_the_manuals_links_lead_somewhere():
    for page in [*PAGES, ROOT / "docs" / "testing.md"]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [each.lower().replace(" ", "-") for each in headings], (
                page.name,
                anchor,
            )
