"""One line that says what a session protects, and what it does not."""

from __future__ import annotations

from .job import Job


def describe(job: Job, has_snapshots: bool) -> str:
    plan, faults, gaps = job.plan, [], []
    if job.only_restores:
        return f"{job.task} only restores, and falls back from a damaged checkpoint."
    if job.in_process:
        gaps.append("It runs in one process, so a crash costs the work since the last checkpoint.")
    else:
        faults += ["resets", "a restart of any worker"]
        if has_snapshots:
            faults.append("a lost parameter server")
        elif not job.owns_run:
            gaps.append("No chief keeps the run yet, so a lost parameter server is not covered.")
        else:
            gaps.append(
                "There are no snapshots, so a lost parameter server costs the work since the last checkpoint."
            )
    if job.owns_run and plan.directory is not None:
        faults += ["SIGTERM", "a damaged checkpoint"]
    elif job.owns_run and plan.script_loads:
        faults.append("SIGTERM, from the script's first save on")
    elif job.owns_run:
        gaps.append("It has no checkpoint directory, so SIGTERM saves nothing.")
    if not job.keeps_positions and job.profile.trains:
        gaps.append("Its input's position is not kept.")
    verdict = f"is protected against {', '.join(faults)}" if faults else "is not protected"
    return " ".join([f"{job.task} {verdict}.", *gaps])
