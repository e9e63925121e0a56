"""Device names, and moving an array to a device."""

import re
from typing import Any

from pxmap import backends
from pxmap.backends import Array, Backend
from pxmap.errors import UsageError

# A mesh may name these on a rank that has no torch, so they are accepted without asking it.
_USUAL = re.compile(r"cpu|cuda(:[0-9]+)?|mps(:0)?|mlx(:cpu)?|numpy")
_IN_HOST_MEMORY = frozenset(("cpu", "mlx", "mlx:cpu", "numpy"))


def check(name: object) -> str:
    """A device's name, or several with "|" between them."""
    if not isinstance(name, str) or not all(map(_is_name, name.split("|"))):
        raise UsageError(
            'a device is "cpu", "cuda", "cuda:N", "mps" or another of torch\'s device types, "mlx" '
            f'or "mlx:cpu", or "numpy", with fallbacks as in "cuda|cpu", not {name!r}'
        )
    return name


def _is_name(name: str) -> bool:
    if _USUAL.fullmatch(name):
        return True
    match = re.fullmatch(r"(?!cpu:)(\w+)(:[0-9]+)?", name)
    try:
        return match is not None and backends.named("torch").has_device_type(match[1])
    except ImportError:
        return False


def kind(device: str) -> str:
    """What decides how a device rounds.

    >>> kind("cuda:1"), kind("mlx:cpu")
    ('cuda', 'mlx:cpu')
    """
    return device if device == "mlx:cpu" else device.partition(":")[0]


def in_host_memory(device: str) -> bool:
    """Whether a transport can read and write the arrays of this device where they lie."""
    return device in _IN_HOST_MEMORY


def is_async(device: str) -> bool:
    """Whether it is an accelerator: reading an array waits for all the work that is queued."""
    return device not in _IN_HOST_MEMORY and device != "meta"


def library(device: str) -> str:
    """The name of a device's backend."""
    root = device.partition(":")[0]
    return root if root in ("mlx", "numpy") else "torch"


def backend(device: str) -> Backend:
    return backends.named(library(device))


def resolve(name: str, local_rank: int | None = None) -> str:
    """The first of the alternatives that this process has, in full: "cuda" becomes "cuda:0"."""
    reasons = []
    for choice in check(name).split("|"):
        try:
            if local_rank is not None:
                backend(choice).take_gpu(local_rank)  # its library may be imported only now
            return backend(choice).find_device(choice)
        except (ImportError, LookupError) as error:
            reasons.append(f'"{choice}": {error}')
    raise UsageError(
        f"this rank has no such device ({'; '.join(reasons)}). Install what is missing, or name a "
        f'fallback, as in "{name}|cpu".'
    )


def holds(device: str, backend: Backend, place: str) -> bool:
    """Whether arrays of this backend, which says that they are at `place`, are on `device`."""
    return backend.name == library(device) and (backend.name != "torch" or place == device)


def model(device: str) -> str:
    """What a resolved GPU is, as in "(NVIDIA H100)", where its library tells."""
    listed: Any = backend(device).about().get("devices", ())
    return next((x.partition(" ")[2] for x in listed if x.startswith(f"{device} ")), "")


def move(x: Array, device: str, exact: bool = True) -> Array:
    """`x` on a resolved device, bit for bit, in the same memory where the libraries allow.

    Unless `exact`, float64 becomes float32 for MLX on a GPU, as it does in `mx.array`.
    """
    source, target = backends.of(x), backend(device)
    if source is not target:
        values = source.host(x)
        if not exact and values.dtype == "float64" and device == "mlx" and target.computes_on_gpu():
            values = values.astype("float32")
        return target.from_host(values, device)
    return source.to_device(x, device)
