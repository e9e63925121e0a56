"""MLX arrays, their host memory, and MLX's generator."""

import contextlib
import functools
import io
import operator
import re
from collections.abc import Hashable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from pxmap.backends import dtypes
from pxmap.backends import numpy as numpy_backend
from pxmap.backends.protocol import Array, Output, Shape
from pxmap.errors import UsageError

name = "mlx"
concatenate = mx.concatenate
broadcast_to = mx.broadcast_to
matcher = numpy_backend.matcher
maximum = mx.maximum
minimum = mx.minimum
detach = mx.stop_gradient
seed = mx.random.seed
set_random_state = mx.random.seed

_describe = operator.attrgetter("shape", "dtype")
# Below this, a copy is quicker than a round trip to MLX's worker thread.
_COPY_BYTES = 256 * 1024
_displaced: list[mx.Device] = []


@functools.cache
def _numpy_dtype(dtype: mx.Dtype) -> np.dtype:
    return dtypes.by_name(str(dtype))


@functools.cache
def _mlx_dtype(dtype: np.dtype) -> mx.Dtype:
    found = mx.bool_ if dtype.kind == "b" else getattr(mx, dtype.name, None)
    if found is None:
        raise UsageError(f"MLX has no {dtype.name}; cast the array first")
    return found


def _stream_for(dtype: np.dtype) -> contextlib.AbstractContextManager[Any]:
    return mx.stream(mx.cpu) if dtype == np.float64 else contextlib.nullcontext()  # GPUs lack it


def signature(xs: Sequence[Array]) -> Hashable:
    return tuple(map(_describe, xs))


def dtype(x: Array) -> np.dtype:
    return _numpy_dtype(x.dtype)


def device(x: Array) -> str:
    return "mlx"


def find_device(name: str) -> str:
    return name


def gpu_count() -> int:
    return 0  # a host's one Metal GPU serves one rank


def select(device: str) -> None:
    if device == "mlx:cpu" and mx.default_device() != mx.cpu:
        _displaced.append(mx.default_device())
        mx.set_default_device(mx.cpu)
    elif device == "mlx" and _displaced:
        mx.set_default_device(_displaced.pop())


def evaluate(xs: Sequence[Array]) -> None:
    try:
        mx.eval(xs)
    except (ValueError, RuntimeError) as error:
        if "like compile" not in str(error) and "without a primitive" not in str(error):
            raise
        raise UsageError(
            "pxmap's gradients, transforms and collectives cannot run under mx.compile or "
            "mx.vmap: a cached graph would skip the communication. Compile the loss function "
            "and the optimizer's update instead of the whole step."
        ) from error


def is_computed_from(x: Array, sources: Sequence[Array]) -> bool:
    """Whether the graph of an array that is still lazy holds any of these arrays."""
    if any(x is each for each in sources):
        return True
    graph = io.StringIO()
    mx.export_to_dot(graph, x, **{f"pxmap_source_{n}": each for n, each in enumerate(sources)})
    return bool(re.search(r'"pxmap_source_\d+" ->', graph.getvalue()))


def view(x: Array) -> np.ndarray:
    """An evaluated array's own memory, with its strides."""
    if x.dtype != mx.bfloat16:
        return np.asarray(x)
    return np.asarray(x.view(mx.uint16)).view(dtype(x))  # the buffer protocol lacks bfloat16


def host(x: Array) -> np.ndarray:
    evaluate([x])
    return np.asarray(view(x), order="C")


def from_host(values: np.ndarray, device: str) -> Array:
    if _mlx_dtype(values.dtype) == mx.bfloat16:
        return mx.array(values.view(np.uint16)).view(mx.bfloat16)
    return mx.array(values, dtype=_mlx_dtype(values.dtype))  # or float64 would become float32


def output(shape: Shape, dtype: np.dtype, device: str) -> Output:
    values = np.empty(shape, dtype)
    if values.nbytes < _COPY_BYTES:
        return Output(values, lambda: from_host(values, device))
    # MLX copies what it imports, so a large result is received into MLX's own memory.
    with _stream_for(dtype):
        x = mx.zeros(shape, _mlx_dtype(dtype))
    return Output(host(x), lambda: x)


def pack(xs: Sequence[Array]) -> np.ndarray:
    if xs[0].dtype == mx.bfloat16:
        return pack([x.view(mx.uint16) for x in xs]).view(dtype(xs[0]))
    evaluate(xs)
    return np.concatenate(list(map(np.asarray, xs)), axis=None)


def bytes_of(xs: Sequence[Array]) -> Any:
    return pack(xs).tobytes()


def sample(xs: Sequence[Array], positions: np.ndarray) -> bytes:
    if xs[0].dtype == mx.bfloat16:
        xs = [x.view(mx.uint16) for x in xs]
    evaluate(xs)
    return numpy_backend.sample(list(map(np.asarray, xs)), positions)


def unpack(flat: np.ndarray, like: Sequence[Array]) -> list[Array]:
    parts = numpy_backend.unpack(flat, like)
    if flat.dtype == dtypes.FLOAT32:
        return list(map(mx.array, parts))
    return [from_host(part, name) for part in parts]


def copy(x: Array) -> Array:
    return x.astype(x.dtype)  # a new handle is enough: MLX never writes to an array's memory


def compact(x: Array) -> Array:
    return from_host(host(x), name)  # MLX's own copies may share memory, or keep their graph


def cast(x: Array, dtype: np.dtype) -> Array:
    return x.astype(_mlx_dtype(dtype))


def zeros(shape: Shape, like: Array) -> Array:
    return mx.zeros(shape, like.dtype)


def sum_of_squares(xs: Sequence[Array]) -> Array:
    wide = [cast(x, dtypes.wide(dtype(x))) for x in xs]
    real = [x.abs() if x.dtype == mx.complex64 else x for x in wide]
    return mx.stack([x.square().sum() for x in real]).sum()


def all_finite(xs: Sequence[Array]) -> Array:
    return mx.stack([mx.isfinite(x).all() for x in xs]).all()


def random_state() -> Any:
    # The state cannot be assigned, but it is one key, and seeding with a key's bits restores it.
    high, low = host(mx.random.state[0]).tolist()
    return high << 32 | low


def random_bytes(state: Any) -> bytes:
    return state.to_bytes(8)


def limit_threads(count: int) -> None:
    """MLX computes on one thread; only its BLAS has more, and reads the environment."""
