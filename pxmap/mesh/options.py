"""`Axis` and `Config`: the parts of a mesh's description."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any

from pxmap.backends.devices import check as check_device
from pxmap.errors import UsageError
from pxmap.transport.custom import Transport

TRANSPORTS = ("auto", "shm", "mpi", "nccl", "gloo")
_CHOICES = {
    "compression": (None, "bf16", "int8"),
    "strategy": ("auto", "all_reduce", "reduce_scatter", "all_gather"),
}


def is_integer(x: Any) -> bool:
    return type(x) is int or (isinstance(x, numbers.Integral) and not isinstance(x, bool))


def _is_positive(x: Any) -> bool:
    return isinstance(x, numbers.Real) and not isinstance(x, bool) and float(x) > 0


def _plain(x: Any) -> float:
    return int(x) if is_integer(x) else float(x)  # JSON cannot hold numpy's numbers


def _check_transport(transport: Any) -> None:
    if isinstance(transport, type) or not isinstance(transport, Transport):
        if transport not in TRANSPORTS:
            raise UsageError(
                f"transport must be one of {TRANSPORTS} or an instance of a px.Transport, "
                f"but is {transport!r}"
            )
    elif type(transport).__hash__ is None:
        raise UsageError(
            f"{transport!r} is not hashable, as the parts of a mesh must be. "
            "Make its class a dataclass with frozen=True."
        )


@dataclasses.dataclass(frozen=True)
class Axis:
    """One axis of a mesh.

    Args:
        size: the number of ranks along it, -1 for all that the other axes leave, or a list with
            the device of each position.
        shares: one positive number per position; rows are split in these proportions.
        transport: overrides the mesh's `Config.transport` along this axis.

    >>> Axis(2, shares=[1, 3]).shares
    (1, 3)
    """

    size: Any
    _: dataclasses.KW_ONLY
    devices: tuple[str, ...] | None = dataclasses.field(default=None, init=False)
    shares: Sequence[float] | None = None
    transport: str | Transport | None = None

    def __post_init__(self) -> None:
        if isinstance(self.size, list | tuple) and self.size:
            object.__setattr__(self, "devices", tuple(map(check_device, self.size)))
            object.__setattr__(self, "size", len(self.size))
        if not is_integer(self.size) or (self.size < 1 and self.size != -1):
            raise UsageError(
                "an axis's size is a positive integer or -1, or a list of devices, "
                f"not {self.size!r}"
            )
        object.__setattr__(self, "size", int(self.size))
        if self.transport is not None:
            _check_transport(self.transport)
        if self.shares is not None:
            shares = tuple(self.shares) if isinstance(self.shares, Sequence) else ()
            fit = all(_is_positive(share) and math.isfinite(share) for share in shares)
            if len(shares) != self.size or not fit:
                raise UsageError(
                    f"an axis of size {self.size} needs as many positive shares, "
                    f"but got {self.shares!r}"
                )
            object.__setattr__(self, "shares", tuple(map(_plain, shares)))

    def __repr__(self) -> str:
        options = [f", {k}={x!r}" for k in ("shares", "transport") if (x := getattr(self, k))]
        return f"Axis({list(self.devices) if self.devices else self.size}{''.join(options)})"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """How a mesh communicates. All ranks use the same one.

    Args:
        bucket_mb: the most MiB in one collective. A larger leaf travels alone.
        timeout: the seconds that a rank waits for another before it raises.
        transport: "shm" (a shared window), "mpi", "nccl", "gloo", a `px.Transport`, or "auto"
            for the fastest that the ranks and their arrays allow.
        overlap: reduce gradients during the backward pass, where that is faster.
        compression: send gradients as "bf16", or as "int8" with error feedback. It is lossy.
        strategy: how gradients are summed: by the transport's own "all_reduce", by
            "reduce_scatter" and then a gather, or by "all_gather" and a sum on every rank.
    """

    bucket_mb: float = 25
    timeout: float = 600
    transport: str | Transport = "auto"
    overlap: bool = True
    compression: str | None = None
    strategy: str = "auto"

    def __post_init__(self) -> None:
        for name in "bucket_mb", "timeout":
            if not _is_positive(value := getattr(self, name)):
                raise UsageError(f"Config.{name} must be a positive number, but is {value!r}")
            object.__setattr__(self, name, _plain(value))
        _check_transport(self.transport)
        if not isinstance(self.overlap, bool):
            raise UsageError(f"Config.overlap must be True or False, but is {self.overlap!r}")
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise UsageError(f"Config.{name} must be one of {choices}, but is {value!r}")
