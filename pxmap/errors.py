"""The errors that pxmap raises."""


class PxmapError(Exception):
    """Base of every error that pxmap raises.

    Catch this, or the built-in type in the second column. The subclasses are private, and are
    listed because tracebacks show them. An exception from your own function keeps its type.

    | In a traceback | Also a | Afterwards |
    |---|---|---|
    | `UsageError` | `ValueError` | The job can go on, if every rank made that call |
    | `MismatchError` | `ValueError` | Every rank of the group raises it, so the job can go on |
    | `RankError` | `RuntimeError` | A rank is late or gone, and every later collective raises |
    | `NoCheckpointError` | `FileNotFoundError` | Every rank raises it; start afresh |
    | `DiskError` | `OSError` | Every rank raises it; the earlier checkpoint is intact |
    """


class UsageError(PxmapError, ValueError):
    """A call that has no meaning, or that would not give the one-device answer."""


class MismatchError(UsageError):
    """Ranks disagree where they must agree. Every rank of the group raises it, so none hangs."""


class Untraceable(UsageError):
    """pxmap needs an array's values, or another rank, while MLX is only tracing a function."""


class RankError(PxmapError, RuntimeError):
    """Another rank is late or gone. The job cannot go on."""


class NoCheckpointError(UsageError, FileNotFoundError):
    """No checkpoint is there. A damaged one is another error, so that nobody starts anew."""


class DiskError(PxmapError, OSError):
    """The system refused to read or write a checkpoint."""
