"""`Axis` and `Config`, the parts of a mesh, and the parsing behind `Mesh.from_dict`."""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from pxmap.backends.devices import check as check_device
from pxmap.errors import UsageError
from pxmap.transport.custom import Transport

FORMAT = 1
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

    **Overlap** applies to `pmap`, the last microbatch of `accumulate` and `px.distributed`, and on
    GPUs to `shard`. The first step records the order of the backward pass, and later ones use it.
    Overlapped buckets hold about a sixteenth of the gradient, and at least 1 MiB (4 MiB on a GPU).
    It is skipped for a single bucket, and in shared memory unless each rank has a spare core.

    **Compression** pays on a slow link, and costs time in shared memory. All ranks still get the
    same bits, and an inf or NaN reaches them all. With several ranks on a host, only the sum
    between hosts is compressed, except under `shard`. Complex gradients travel whole.

    - "bf16" halves the bytes, and sums in float32.
    - "int8" sends 0.26 of them: 128 values share a scale, and the rounding error joins the next
      step's gradient. That error takes up to 1.5 times the gradient's memory, for each of the last
      8 losses, and is not in checkpoints. Under `gather="layer"` it would undo the saving, so
      "bf16" is used there.

    **Strategy.** For `B` bytes on `n` ranks or hosts, "all_gather" sends `(n - 1) B` in one round,
    and "reduce_scatter" `2 (n - 1) B / n` in two, which with compression round twice. "auto" and
    "all_reduce" use NCCL's or Gloo's own sum. Without one, or with compression, they take one round
    for two ranks and two rounds for more.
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


_MOST_AXES, _MOST_VALUES, _MOST_LEVELS = 64, 1_000_000, 8
_AXIS_KEYS = tuple(field.name for field in dataclasses.fields(Axis))
_CONFIG_KEYS = tuple(field.name for field in dataclasses.fields(Config))
_MESH_KEYS = ("format", "axes", "device", "config")
_EXAMPLE = (
    'Write it as {"dp": 2, "tp": 2}, or with options as '
    '{"dp": {"size": 2, "shares": [1, 3]}, "device": "cpu", "config": {"timeout": 60}}.'
)


def _refusal(problem: str) -> UsageError:
    return UsageError(f"not a description of a mesh: {problem}. {_EXAMPLE}")


def mesh_arguments(description: Any) -> dict[str, Any]:
    """The arguments of `Mesh`, from a description that `Mesh.to_dict` made or a person typed."""
    _check_limits(description)
    if not isinstance(description, Mapping):
        raise _refusal(f"it is a {type(description).__name__}, not a dict")
    version = description.get("format", FORMAT)
    if not is_integer(version) or version < FORMAT:
        raise _refusal(f'"format" is {version!r:.80}, not the number {FORMAT}')
    if version > FORMAT:
        raise UsageError(
            f"this mesh has format {version}, but this pxmap reads format {FORMAT}. Upgrade pxmap."
        )
    axes: dict[str, Axis] = {}
    for name, value in _named_axes(description):
        if not isinstance(name, str) or name in ("", "self", "device", "config"):
            raise _refusal(f"{name!r:.80} cannot be the name of an axis")
        if name in axes:
            raise _refusal(f"the axis {name!r:.80} is named twice")
        if len(axes) == _MOST_AXES:
            raise _refusal(f"it has more than the limit of {_MOST_AXES} axes")
        axes[name] = _axis(name, value)
    if not axes:
        raise _refusal("it has no axis")
    config = description.get("config")
    if isinstance(config, Mapping):
        _check_keys(config, _CONFIG_KEYS, '"config"')
        config = Config(**config)
    elif not isinstance(config, Config | None):
        raise _refusal(f'"config" is {config!r:.80}, not a dict')
    return {"device": description.get("device"), "config": config, **axes}


def _check_limits(description: Any) -> None:
    """Level by level, so that neither depth nor a list that holds itself can exhaust anything."""
    level, count = [description], 0
    for _ in range(_MOST_LEVELS + 1):
        if any(type(x) is int and x.bit_length() > 63 for x in level):
            raise _refusal("it holds an integer of more than 64 bits")
        count += sum(len(x) for x in level if isinstance(x, Mapping | Sequence))
        if count > _MOST_VALUES:
            raise _refusal(f"it holds more than the limit of {_MOST_VALUES:,} values and letters")
        containers = [x for x in level if isinstance(x, Mapping | list | tuple)]
        if not containers:
            return
        level = [y for x in containers for y in (x.values() if isinstance(x, Mapping) else x)]
    raise _refusal(f"it is nested deeper than the limit of {_MOST_LEVELS} levels")


def _check_keys(found: Mapping[Any, Any], known: Sequence[str], where: str) -> None:
    for key in found:
        if key not in known:
            raise _refusal(
                f"{where} has the unknown key {key!r:.80}; its keys are {', '.join(known)}"
            )


def _named_axes(description: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    if "axes" not in description:
        for key in description:  # {"dp": 2, "timeout": 60} would pass for a mesh of 120 ranks
            if key in _CONFIG_KEYS or key in _AXIS_KEYS:
                home = '"config"' if key in _CONFIG_KEYS else "an axis"
                raise _refusal(f"the key {key!r} belongs inside {home}")
        return [(key, x) for key, x in description.items() if key not in _MESH_KEYS]
    _check_keys(description, _MESH_KEYS, 'one with "axes"')
    axes = description["axes"]
    if isinstance(axes, Mapping):
        return list(axes.items())
    if not isinstance(axes, list | tuple):
        raise _refusal(f'"axes" is {axes!r:.80}, not a dict or a list')
    for entry in axes:
        if not isinstance(entry, Mapping) or "name" not in entry:
            raise _refusal(f'the entry {entry!r:.80} of "axes" has no "name"')
    return [(x["name"], {key: x[key] for key in x if key != "name"}) for x in axes]


def _axis(name: str, value: Any) -> Axis:
    if isinstance(value, Axis):
        return value
    options = dict(value) if isinstance(value, Mapping) else {"size": value}
    _check_keys(options, _AXIS_KEYS, f'the axis "{name:.80}"')
    size, devices = options.pop("size", None), options.pop("devices", None)
    if devices and not isinstance(devices, list | tuple):
        raise _refusal(f'"devices" of the axis "{name:.80}" is {devices!r:.80}, not a list')
    if devices and size not in (None, len(devices)):
        raise _refusal(
            f'the axis "{name:.80}" has "size" {size!r:.80} but {len(devices)} "devices"'
        )
    try:
        return Axis(devices or size, **options)
    except UsageError as error:
        raise UsageError(f'mesh axis "{name:.80}": {error}') from None
