"""The errors that pxmap raises."""


class PxmapError(Exception):
    """Base of every error that pxmap raises."""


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
