"""Capturing, committing and restoring the state of a run."""
