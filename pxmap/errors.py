"""The errors that pxmap raises."""


class PxmapError(Exception):
    """Base of every error that pxmap raises."""


class UsageError(PxmapError, ValueError):
    """A call that has no meaning, or that would not give the one-device answer."""


class MismatchError(UsageError):
    """Ranks disagree where they must agree. Every rank of the group raises it, so none hangs."""


class RankError(PxmapError, RuntimeError):
    """Another rank is late or gone. The job cannot go on."""
