"""A model's folder: getting it from the hub, checking it, and reading parts of its tensors."""

import contextlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pxmap.backends import Array, Backend
from pxmap.checkpoint import tensorfile
from pxmap.checkpoint.loading import from_files
from pxmap.checkpoint.tensorfile import HeldReader, Tensor, damaged
from pxmap.errors import NoCheckpointError, UsageError
from pxmap.mesh.layout import Layout

CONFIG, GENERATION, ADAPTER = "config.json", "generation_config.json", "adapter_config.json"
WEIGHTS, INDEX = "model.safetensors", "model" + tensorfile.INDEX_SUFFIX
#: The files of tokenizers, and of image and audio processors.
TOKENIZER = """tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json
    vocab.json vocab.txt merges.txt tokenizer.model spiece.model spm.model sentencepiece.bpe.model
    tiktoken.model tekken.json source.spm target.spm normalizer.json chat_template.jinja
    chat_template.json preprocessor_config.json processor_config.json
    video_preprocessor_config.json""".split()  # noqa: SIM905
HUB_OPTIONS = "revision", "token", "cache_dir", "local_files_only", "force_download", "subfolder"
#: The attribute in which a model remembers the folder that it came from.
ORIGIN = "_pxmap_folder"


def find(name: str, hub: dict[str, Any]) -> Path:
    """The folder of this name, or else the hub's model, downloaded if need be."""
    path = Path(name).expanduser()
    if path.is_dir():
        return (path / (hub.get("subfolder") or "")).absolute()
    if path.exists():
        raise UsageError(f"load_pretrained: {name} is a file. Pass the model's folder.")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise NoCheckpointError(f"load_pretrained: there is no folder {name}")
    return _download(name, hub)


def _download(name: str, options: dict[str, Any]) -> Path:
    """File by file, as transformers does: a mirror or an offline cache may have no listing."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    def get(file: str, needed: bool = False) -> bool:
        """False if the model has no such file, or if it is not `needed` and cannot be had."""
        known = hub.try_to_load_from_cache(name, inside + file, options.get("cache_dir"), commit)
        if known is None or options.get("force_download"):
            try:
                known = hub.hf_hub_download(name, file, **options)
            except errors.LocalEntryNotFoundError as error:
                if needed:
                    raise
                if not isinstance(error.__cause__, errors.HfHubHTTPError):
                    options["local_files_only"] = True  # or each file would wait for the network
            except errors.EntryNotFoundError:
                pass
        return isinstance(known, str)

    options, inside = dict(options), os.path.join(options.get("subfolder") or "", "")
    try:
        folder = Path(hub.hf_hub_download(name, CONFIG, **options)).parent
        commit = folder.parts[-1 - len(Path(inside).parts)]  # so that all files are of one version
        options["revision"] = commit
        if not get(WEIGHTS):
            files = tensorfile.read_index(folder / INDEX).values() if get(INDEX) else [WEIGHTS]
            for file in sorted(set(files)):
                get(file, needed=True)
        for file in GENERATION, "hf_quant_config.json", *TOKENIZER:
            get(file)
        if code := read_json(folder / CONFIG).get("model_file"):  # mlx-lm runs it only if trusted
            get(code, needed=True)
    except errors.GatedRepoError as error:
        raise UsageError(
            f"load_pretrained: {name} is gated. Ask for access on its page of the hub, and then "
            "run `hf auth login` on each host, or pass token=."
        ) from error
    except (errors.HfHubHTTPError, errors.EntryNotFoundError, errors.HFValidationError) as error:
        raise UsageError(
            f"load_pretrained: {name} is no folder, and the hub gave no safetensors model of that "
            f"name. Check its spelling, and run `hf auth login` if it is private. ({error})"
        ) from error
    return folder


def origin(model: Any) -> Path | None:
    """The folder that a model came from, if that is known and still there. It asks no server."""
    import huggingface_hub as hub

    name = vars(model).get(ORIGIN) or getattr(model, "name_or_path", None)
    if name and os.path.isdir(name):
        return Path(name)
    with contextlib.suppress(ValueError):  # it is no hub name either
        if name and isinstance(found := hub.try_to_load_from_cache(str(name), CONFIG), str):
            return Path(found).parent
    return None


def read_json(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (ValueError, TypeError) as error:
        raise damaged(path, f"it is not a JSON object ({error})") from None


class Folder:
    """A model's folder, whose JSON and headers are sound. No tensor has been read."""

    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name
        if not (path / CONFIG).exists():
            hint = " It holds an adapter: load the base model, and put the adapter on that."
            raise UsageError(
                f"load_pretrained: {name} has no {CONFIG}.{hint * (path / ADAPTER).exists()}"
            )
        self.config = read_json(path / CONFIG)
        if (path / GENERATION).exists():
            read_json(path / GENERATION)  # the libraries would pass over a broken one
        first = next((x for x in (path / WEIGHTS, path / INDEX) if os.path.lexists(x)), None)
        if first is None:
            raise UsageError(
                f"load_pretrained: {name} has no {WEIGHTS} or {INDEX}. Other formats, such as "
                ".bin, cannot be read in parts. Convert them once, with transformers' "
                "`from_pretrained` and `save_pretrained`."
            )
        self.source = from_files([first], HeldReader)
        self.entries = {str(entry.path[0]): entry for entry in self.source.entries[1:]}
        files = sorted({entry.pieces[0].file for entry in self.entries.values()})
        self.readers: list[Any] = list(map(self.source.reader, files))
        if first.name == INDEX:
            for key, file in tensorfile.read_index(first).items():
                if key not in self.entries:
                    raise damaged(path / file, f"it lacks {key!r}, which {INDEX} lists")

    def read(self, backend: Backend, key: str, layout: Layout | None = None) -> Array:
        """This rank's part of a tensor, in host memory."""
        return self.source.part(backend, self.entries[key], layout)


class Batch(NamedTuple):
    """Tensors of a file to be written, which are made from the same few weights."""

    weights: list[str]
    tensors: list[Tensor]
    #: Takes those weights' values by name. None if the tensors are the one weight as it is.
    convert: Callable[[dict[str, np.ndarray]], list[np.ndarray]] | None = None


class Export(NamedTuple):
    """What a library wants in a folder."""

    #: By the name of a file, its contents. `WEIGHTS` is cut into several files if it is large.
    files: dict[str, list[Batch]]
    #: Writes the other files into a folder.
    write_configs: Callable[[Path], None]
    #: The model whose tokenizer goes with it.
    base: Any
    #: Other files to take from the folder that it came from.
    copied: tuple[str, ...] = ()
