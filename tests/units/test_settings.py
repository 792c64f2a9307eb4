import os
import random

import pytest

import resilient_tf as rtf
from resilient_tf.errors import RecoveryFailedError


def failing(errors):
    def function():
        if errors:
            raise errors.pop(0)
        return "done"

    return function


def test_the_decorator_backs_off_with_jitter_and_leaves_the_scripts_generator_alone():
    waits, state = [], random.getstate()
    policy = rtf.RetryPolicy(
        initial_wait_secs=1e-4, max_wait_secs=4e-4, on_retry=lambda *each: waits.append(each[2])
    )
    assert policy(failing([ConnectionResetError()] * 5))() == "done"
    ceilings = [1e-4, 2e-4, 4e-4, 4e-4, 4e-4]
    assert all(ceiling / 2 <= wait <= ceiling for wait, ceiling in zip(waits, ceilings))
    assert len(set(waits)) == 5
    assert random.getstate() == state


@pytest.mark.parametrize("also_retry", [KeyError, [KeyError], lambda error: isinstance(error, KeyError)])
def test_only_what_is_listed_is_retried(also_retry):
    policy = rtf.RetryPolicy(initial_wait_secs=0, also_retry=also_retry)
    assert policy(failing([KeyError()]))() == "done"
    with pytest.raises(ValueError, match="bug"):
        policy(failing([ValueError("bug")]))()


def test_ctrl_c_is_never_retried():
    with pytest.raises(KeyboardInterrupt):
        rtf.RetryPolicy(also_retry=lambda error: True)(failing([KeyboardInterrupt()]))()


def test_giving_up_chains_the_cause_and_the_default_outlasts_a_reschedule():
    cause = TimeoutError("the store")
    with pytest.raises(RecoveryFailedError, match="the store") as raised:
        rtf.RetryPolicy(give_up_after_secs=0)(failing([cause]))()
    assert raised.value.__cause__ is cause
    assert rtf.RetryPolicy().give_up_after_secs > 15 * 60


@pytest.mark.parametrize("value", [-1, float("nan"), "5", None])
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (rtf.RetryPolicy, "give_up_after_secs"),
        (rtf.RetryPolicy, "max_wait_secs"),
        (rtf.Options, "preemption_grace_secs"),
    ],
)
def test_a_bad_duration_is_named(kind, name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        kind(**{name: value})


def test_an_argument_beats_its_variable_which_beats_the_default():
    os.environ.update(RESILIENT_TF_SPOOL_MAX_BYTES="12", RESILIENT_TF_COUPLED="no", RESILIENT_TF_RUN="")
    options = rtf.Options()
    assert (options.spool_max_bytes, options.coupled, options.run) == (12, False, None)
    assert rtf.Options(spool_max_bytes=5).spool_max_bytes == 5
    os.environ["RESILIENT_TF_GIVE_UP_AFTER_SECS"] = "soon"
    with pytest.raises(ValueError, match="RESILIENT_TF_GIVE_UP_AFTER_SECS is 'soon'"):
        rtf.Options()


def test_a_misspelt_variable_gets_the_likely_name(caplog):
    os.environ["RESILIENT_TF_SPOOLDIR"] = "x"
    rtf.Options()
    assert "Did you mean RESILIENT_TF_SPOOL_DIR?" in caplog.text


def test_credentials_stay_out_of_the_repr():
    assert "hunter2" not in repr(rtf.Options(storage_options={"token": "hunter2"}))


def test_a_tilde_in_the_spools_path_is_the_home_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RESILIENT_TF_SPOOL_DIR", "~/spool")
    assert rtf.Options().spool_dir == str(tmp_path / "spool")
