"""Device names, and moving an array to a device."""

import re
from typing import Any, cast

from pxmap import backends
from pxmap.backends import Array, Backend
from pxmap.errors import UsageError

_NAME = re.compile(r"cpu|cuda(:[0-9]+)?|mps(:0)?|mlx(:cpu)?|numpy")


def check(name: Any) -> str:
    """A device's name, or several with "|" between them, checked without importing anything."""
    if not isinstance(name, str) or not all(map(_NAME.fullmatch, name.split("|"))):
        raise UsageError(
            'a device is "cpu", "cuda", "cuda:N" or "mps" for torch, "mlx" or "mlx:cpu", or '
            f'"numpy", with fallbacks as in "cuda|cpu", not {name!r}'
        )
    return name


def kind(device: str) -> str:
    """What decides how a device rounds.

    >>> kind("cuda:1"), kind("mlx:cpu")
    ('cuda', 'mlx:cpu')
    """
    return device if device == "mlx:cpu" else device.partition(":")[0]


def is_async(place: str) -> bool:
    """Whether reading an array there makes the host wait for all the work that it has queued."""
    return place.startswith("cuda")


def library(device: str) -> str:
    """The name of a device's backend."""
    root = device.partition(":")[0]
    return root if root in ("mlx", "numpy") else "torch"


def resolve(name: str, local_rank: int | None = None) -> str:
    """The first of the alternatives that this process has, in full: "cuda" becomes "cuda:0"."""
    reasons = []
    for choice in check(name).split("|"):
        try:
            if choice == "cuda" and local_rank is not None:
                cast(Any, backends.named("torch.resident")).take_gpu(local_rank)
            return backends.named(library(choice)).find_device(choice)
        except (ImportError, LookupError) as error:
            reasons.append(f'"{choice}": {error}')
    raise UsageError(
        f"this rank has no such device ({'; '.join(reasons)}). Install what is missing, or name a "
        f'fallback, as in "{name}|cpu".'
    )


def holds(device: str, backend: Backend, place: str) -> bool:
    """Whether arrays of this backend, which says that they are at `place`, are on `device`."""
    return backend.name == library(device) and (backend.name != "torch" or place == device)


def move(x: Array, device: str) -> Array:
    """`x` on a resolved device, bit for bit, in the same memory where the libraries allow."""
    source, target = backends.of(x), backends.named(library(device))
    if source is not target:
        return target.from_host(source.host(x), device)
    return x.to(device) if source.name == "torch" else x
