"""What can go wrong with a checkpoint. Every rank raises the same error."""

from pathlib import Path

from pxmap.errors import PxmapError, UsageError


class NoCheckpointError(UsageError, FileNotFoundError):
    """Nothing has been saved there. A damaged checkpoint is not this: nobody should start anew."""


class DiskError(PxmapError, OSError):
    """The system refused a read or a write."""


def damaged(file: Path, problem: str) -> UsageError:
    return UsageError(f"load: {file} is damaged: {problem}. Restore it, or load an earlier save.")
