"""`load_pretrained`: every rank builds the model, and none reads a weight."""

import contextlib
import functools
import importlib
import importlib.util
import os
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from pxmap import backends
from pxmap.backends import Array, Backend, devices, dtypes, eager, unread
from pxmap.checkpoint import disk
from pxmap.checkpoint.coordinator import Coordinator, as_path
from pxmap.errors import PxmapError, UsageError
from pxmap.mesh.layout import Layout
from pxmap.pretrained.folder import HUB_OPTIONS, ORIGIN, Folder, find
from pxmap.pretrained.progress import Progress

_LIBRARIES = {"torch": "transformers", "mlx": "mlx_lm"}


def library(framework: str) -> ModuleType:
    """The module that deals with this framework's library of models."""
    name = _LIBRARIES[framework]
    if importlib.util.find_spec(name) is None:
        raise UsageError(f"pretrained models on {framework} need `pip install {name}`")
    return importlib.import_module(f"pxmap.pretrained.with_{name}")


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """Make a library's error one that a `Coordinator` raises on all ranks."""
    try:
        yield
    except Exception as error:
        if isinstance(error, PxmapError | MemoryError) or getattr(error, "errno", None):
            raise
        raise UsageError(f"{what}: {type(error).__name__}: {error}") from error


@eager
def load_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    framework: str | None = None,
    dtype: Any = None,
    **options: Any,
) -> Any:
    """The transformers or mlx-lm model of a hub name or a folder. Every rank calls it.

    No weight is read until it is used, and then a rank reads only the part that a transform has
    given it. The files are checked now, and are kept open. Every rank takes over rank 0's random
    generator, so that new heads and adapters start the same on all.

    Args:
        name_or_folder: a model in safetensors files.
        framework: "torch" or "mlx". By default that of the mesh's device, else the one whose
            library is installed, else torch.
        dtype: of the float weights, such as "float32". By default, as they were saved.
        options: `revision`, `token`, `cache_dir`, `subfolder`, `local_files_only` and
            `force_download` go to the hub. The rest go to transformers' `from_pretrained`, or to
            mlx-lm's `load_model`. On torch, `architectures=["BertForMaskedLM"]` chooses the class.

    - Any use of a weight outside a transform reads it whole, so the model works as an ordinary one.
    - Of a weight that the library converts, such as fused experts, a rank reads the whole and keeps
      its part. Adding LoRA layers reads nothing, but DoRA reads the weights that it adapts.
    - Each host downloads a model once. Its folder may then be replaced or removed, but do not
      overwrite a file in place.
    - A missing or gated model, a damaged file or a missing weight is an error on all ranks, from
      this call. A new head is drawn at random.
    - mlx-lm's quantized folders load in parts. For the quantized models of transformers, and for
      `device_map`, use `from_pretrained`.
    """
    as_path(name_or_folder, "load_pretrained")
    name, hub = (
        os.fsdecode(name_or_folder),
        {k: options.pop(k) for k in HUB_OPTIONS if k in options},
    )
    coordinator = Coordinator("load", name, None)
    backend = coordinator.on_all(lambda: _backend(framework, coordinator.device))
    device = coordinator.device
    if not device or devices.library(device) != backend.name:
        device = backend.host_device

    def open_folder() -> Folder:
        library(backend.name)  # before anything is downloaded
        with explained(f"load_pretrained: cannot get {name}"):
            path = find(name, hub)
        disk.recover(path, coordinator.lock_seconds)
        return Folder(path, name)

    folder = coordinator.on_all(open_folder)
    headers = {f"the header of {x.path.name}": x.stamp.header for x in folder.readers}
    coordinator.handshake(headers | {"dtype": str(dtype).rpartition(".")[2]})
    progress = Progress(f"Reading {name}", {})

    def weight(path: str, like: Array, read: unread.Read, lazy: Any = None) -> Array:
        progress.add(path, like.nbytes)
        shown = functools.partial(_read, progress, path, read)
        return unread.make(backend, like.shape, backend.dtype(like), shown, lazy, device)

    def build() -> Any:
        with explained(f"load_pretrained: cannot build {name}"):
            return library(backend.name).load(folder, _dtype(dtype), options, hub, weight)

    # A new head is drawn now, and adapters are drawn next. Both must be the same on all ranks.
    states = coordinator.all_gather((backend.name, backend.random_state()))
    backend.set_random_state(next(state for kind, state in states if kind == backend.name))
    model = coordinator.on_all(build)
    vars(model)[ORIGIN] = str(folder.path)
    return model


def _read(
    progress: Progress, path: str, read: Callable[..., Array], layout: Layout | None
) -> Array:
    with progress.working_on(path):
        return read(layout)


def _backend(framework: str | None, device: str | None) -> Backend:
    if framework is None and device and devices.library(device) in _LIBRARIES:
        framework = devices.library(device)
    if framework is None:
        # mlx-lm brings transformers with it, but not torch.
        has = {k: all(map(importlib.util.find_spec, (k, x))) for k, x in _LIBRARIES.items()}
        framework = "mlx" if has["mlx"] and not has["torch"] else "torch"
    if framework not in _LIBRARIES:
        raise UsageError(f'load_pretrained: framework is "torch" or "mlx", not {framework!r}')
    if importlib.util.find_spec(framework) is None:
        raise UsageError(
            f"load_pretrained needs {framework}. Run `pip install pxmap[{framework}]`."
        )
    return backends.named(framework)


def _dtype(dtype: Any) -> np.dtype | None:
    if dtype is None or str(dtype) == "auto":
        return None
    with contextlib.suppress(TypeError):
        found = dtypes.by_name(getattr(dtype, "__name__", str(dtype)))
        if dtypes.is_inexact(found):
            return found
    raise UsageError(f'load_pretrained: dtype is a float type, such as "bfloat16", not {dtype!r}')
