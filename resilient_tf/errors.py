"""The errors that this library raises. Each says what failed, where, and what to do."""

__all__ = [
    "CheckpointCorruptError",
    "CheckpointDirUnreachableError",
    "DebugDumpError",
    "InitTimeoutError",
    "InputError",
    "RecoveryFailedError",
    "ResilientError",
]


class ResilientError(Exception):
    """The base of every error below."""


class CheckpointDirUnreachableError(ResilientError):
    """A task cannot read or write the checkpoint directory, or the directory belongs to another run."""


class CheckpointCorruptError(ResilientError):
    """Checkpoints exist, and none that was asked for can be read whole."""


class InitTimeoutError(ResilientError):
    """A session could not start, because a task or a variable that it needs never came."""


class GraphMismatchError(InitTimeoutError):
    """That variable will never come, however often the task starts. Catch it as its base."""


class InputError(ResilientError):
    """An elastic dataset cannot be shared as it is: the workers disagree, or a stage would drop records."""


class RecoveryFailedError(ResilientError):
    """The session gave up on a fault."""


class DebugDumpError(ResilientError):
    """tfdbg lacks a resource that its dump needs, and would have aborted the process."""
