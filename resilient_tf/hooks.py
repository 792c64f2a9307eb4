"""Hooks for a stock `MonitoredTrainingSession`."""

from .frontends.hooks import CheckpointDirCheckHook, PreemptionHook, StallHook

__all__ = ["CheckpointDirCheckHook", "PreemptionHook", "StallHook"]
