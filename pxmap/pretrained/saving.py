"""`save_pretrained`: the ranks send rank 0 a weight at a time, and it writes the folder."""

import collections
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pxmap import backends
from pxmap.backends import Array, Backend, dtypes, eager, unread
from pxmap.backends.modules import is_absent, label
from pxmap.checkpoint import disk, flattening, tensorfile
from pxmap.checkpoint.coordinator import Coordinator, as_path
from pxmap.checkpoint.flattening import Node
from pxmap.checkpoint.saving import assembled, stream_to_rank_0
from pxmap.checkpoint.tensorfile import Tensor
from pxmap.errors import UsageError
from pxmap.mesh import direct
from pxmap.pretrained.folder import ADAPTER, CONFIG, INDEX, TOKENIZER, WEIGHTS, Batch, origin
from pxmap.pretrained.loading import explained, library
from pxmap.pretrained.progress import Progress
from pxmap.sharding.array import Sharded
from pxmap.sharding.origins import local

#: A larger model is cut into files of about this size.
FILE_BYTES = 5 * 10**9
_WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


@eager
@direct.entry
def save_pretrained(
    folder: str | os.PathLike[str], model: Any, params: Mapping[str, Array]
) -> None:
    """Write a folder that transformers or mlx-lm opens. Every rank calls it.

    A model with adapters gives the adapter folder of PEFT or mlx-lm. One weight at a time is made
    whole, on rank 0. If the save fails, the folder is as it was. Its other files always stay.

    Args:
        folder: on rank 0's disk. It may be the one that the model was loaded from.
        model: a model of transformers, PEFT or mlx-lm, however it was loaded.
        params: weights by name, in any layout. Those that it lacks are taken from `model`.

    - An adapter opens with `PeftModel.from_pretrained` or `mlx_lm.load(base, adapter_path=folder)`.
      A trainable weight for which it has no place is an error; `px.save` keeps any.
    - The source's tokenizer files are copied, unless the folder has its own, or the model came from
      mlx-lm's loader. Weights over 5 GB are cut into several files with an index.
    - A kill during the final renames leaves the folder with no config, so that no library opens a
      mixture. The next `load_pretrained` or `save_pretrained` puts the old files back.
    """
    path = as_path(folder, "save_pretrained")
    coordinator = Coordinator("save", str(path), params)
    save = coordinator.on_all(lambda: _Save(coordinator, model, params))
    coordinator.handshake(save.description())
    save.write(path)


class _Save:
    def __init__(self, coordinator: Coordinator, model: Any, params: Mapping[str, Array]) -> None:
        backend = backends.owner_of(type(model))
        if (
            backend is None
            or not hasattr(model, "named_modules")
            or not isinstance(params, Mapping)
        ):
            raise UsageError(
                "save_pretrained takes a folder, a model and its params, but got a "
                f"{type(model).__name__} and a {type(params).__name__}"
            )
        self.coordinator, self.backend = coordinator, backend
        weights = backend.weights(model, lambda path, x, axes: None)
        for name in params.keys() - weights.places.keys():
            raise UsageError(
                f"save_pretrained: {type(model).__name__} has no weight {name!r}. Pass the model "
                "and the params of one px.functional call."
            )
        self.arrays: dict[str, Array] = {}
        self.specs: dict[str, Tensor] = {}
        for paths, own in weights.saved():
            name = next(filter(params.__contains__, paths), paths[0])
            x = self.arrays[name] = params.get(name, own)
            _check(backend, name, x, own)
            self.specs |= dict.fromkeys(
                paths, Tensor(name, backend.dtype(local(x)), tuple(x.shape))
            )
        with explained("save_pretrained"):
            self.export = library(backend.name).export(model, self.specs)
        self.files = _cut(self.export.files)
        used = {name for batches in self.files.values() for x in batches for name in x.weights}
        for name in sorted(used):
            if is_absent(x := local(self.arrays[name])) or backend.device(x) == "meta":
                raise UsageError(
                    f"save_pretrained: {label(name, model)} has no values, and params lacks it. "
                    "Pass all of params, and the frozen weights if they were split."
                )
        if WEIGHTS not in self.export.files:
            for name in sorted(params.keys() & set(weights.trainable) - used):
                raise UsageError(
                    f"save_pretrained: {name!r} is trainable, but an adapter has no place for it, "
                    "so it would be lost. Freeze it before training, or name it in PEFT's "
                    "modules_to_save. px.save keeps any params."
                )
        self.sizes = {name: self.specs[name].nbytes for name in used}

    def description(self) -> dict[str, str]:
        return {
            name: f"{self.specs[name].dtype}{list(x.shape)} {getattr(x, '_layout', 'whole')}"
            for name, x in self.arrays.items()
            if name in self.sizes
        }

    def write(self, path: Path) -> None:
        coordinator = self.coordinator
        own = {k for k, x in self.arrays.items() if type(x) is not Sharded and unread.source_of(x)}
        #: The weights that no rank has read. Rank 0 alone reads those.
        self.in_files = set.intersection(*coordinator.all_gather(own))
        self.progress = Progress(f"Saving {path}", self.sizes)
        metadata = {"format": tensorfile.FORMATS[self.backend.name]}
        with disk.FilesDraft(self.coordinator.member) as draft:
            coordinator.on_rank_0(lambda: self._begin(draft, path))
            for name, batches in self.files.items():

                def write(values: Iterator[np.ndarray], name: str = name) -> None:
                    tensors = [x for batch in self.files[name] for x in batch.tensors]
                    with disk.created(draft.new / name, None) as file:
                        tensorfile.write(file, tensors, _flushing(file, values), metadata)

                stream_to_rank_0(coordinator, write, self._values(batches))
            coordinator.on_rank_0(lambda: draft.commit(self.outdated, self.keys))

    def _begin(self, draft: disk.FilesDraft, path: Path) -> None:
        """Everything but the weights, since those take long."""
        new = draft.begin(path, self.coordinator.lock_seconds)
        there, whole = set(os.listdir(draft.folder)), WEIGHTS in self.export.files
        self.outdated = list(filter(_WEIGHT_FILE.fullmatch, there)) if whole else []
        self.keys = [CONFIG] if whole else [str(Path(x).with_name(ADAPTER)) for x in self.files]
        # transformers would take an adapter that it finds, and mlx-lm any file of a likely name.
        taken = {"torch": re.escape(ADAPTER), "mlx": r"model.*\.safetensors"}[self.backend.name]
        for name in sorted(there.difference(self.outdated)) if whole else ():
            if re.fullmatch(taken, name):
                raise UsageError(
                    f"save_pretrained: {path / name} would be loaded with the model. Move it, or "
                    "save to another folder."
                )
        with explained("save_pretrained: cannot write the config"):
            self.export.write_configs(new)
        if whole and WEIGHTS not in self.files:
            tensors = [
                (x, k) for k, batches in self.files.items() for b in batches for x in b.tensors
            ]
            index = {
                "metadata": {"total_size": sum(x.nbytes for x, _ in tensors)},
                "weight_map": {x.name: file for x, file in tensors},
            }
            (new / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True))
        if source := origin(self.export.base):
            # A tokenizer that is there already may have more tokens, or another chat template.
            tokenizer = TOKENIZER if there.isdisjoint(TOKENIZER) else []
            for name in *tokenizer, *self.export.copied:
                if (source / name).is_file():
                    shutil.copyfile(source / name, new / name)

    def _values(self, batches: list[Batch]) -> Iterator[np.ndarray]:
        """On rank 0, the flat values of the tensors. Every rank runs through it."""
        for batch in batches:
            with self.progress.working_on(*batch.weights):
                ready = collections.deque(self._converted(batch))
                while ready:  # it lets go of each before the next weight comes
                    yield ready.popleft().reshape(-1)

    def _converted(self, batch: Batch) -> list[np.ndarray]:
        flat = {name: self._whole(name) for name in batch.weights}

        def convert() -> list[np.ndarray]:
            values = {name: x.reshape(self.specs[name].shape) for name, x in flat.items()}
            return batch.convert(values) if batch.convert else list(values.values())

        return self.coordinator.on_rank_0(convert) or []

    def _whole(self, name: str) -> np.ndarray:
        x = self.arrays[name]
        if name in self.in_files:
            return self.coordinator.on_rank_0(lambda: self.backend.host(unread.values(x)))

        def node() -> Node:
            part = unread.values(local(x)) if unread.is_unread(local(x)) else local(x)
            value = Sharded(part, x._layout) if type(x) is Sharded else part
            return next(flattening.walk(value, "save", "params", (name,)))

        return assembled(self.coordinator, node)


def _flushing(file: BinaryIO, values: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """Have the disk write each tensor while the next is gathered, and not all at the end."""
    start = 0
    for flat in values:
        yield flat
        del flat
        if hasattr(os, "posix_fadvise") and (size := file.tell() - start) >= 2**23:
            os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_DONTNEED)
            start += size


def _check(backend: Backend, name: str, x: Any, own: Array) -> None:
    if backends.of_type(type(local(x))) is not backend or tuple(x.shape) != tuple(own.shape):
        shape = list(getattr(x, "shape", ()))
        raise UsageError(
            f'save_pretrained: params["{name}"] is a {type(local(x)).__name__} of shape {shape}, '
            f"but the model has a {backend.name} array of shape {list(own.shape)}"
        )
    if dtypes.name_of(dtype := backend.dtype(local(x))) not in tensorfile.CODES:
        raise UsageError(f"save_pretrained: {name!r} is {dtype}, which safetensors cannot hold")


def _cut(files: dict[str, list[Batch]]) -> dict[str, list[Batch]]:
    """With wider dtypes first, which keeps tensors aligned, and a large model in several files."""
    files = {k: sorted(x, key=lambda b: -b.tensors[0].dtype.itemsize) for k, x in files.items()}
    shards: list[list[Batch]] = []
    room = 0
    for batch in files.get(WEIGHTS, ()):
        size = sum(x.nbytes for x in batch.tensors)
        if size > room or not shards:
            shards.append([])
            room = FILE_BYTES
        shards[-1].append(batch)
        room -= size
    if len(shards) < 2:
        return files
    return {f"model-{k:05}-of-{len(shards):05}.safetensors": x for k, x in enumerate(shards, 1)}
