"""mlx-lm loads lazily by itself. This finds out where each of its weights comes from."""

import dataclasses
import functools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from mlx_lm import utils

from pxmap import backends
from pxmap.backends import Array, dtypes
from pxmap.backends.modules import Weights
from pxmap.checkpoint.tensorfile import Tensor
from pxmap.errors import UsageError
from pxmap.mesh.layout import Layout
from pxmap.pretrained.folder import ADAPTER, CONFIG, GENERATION, WEIGHTS, Batch, Export, Folder

_MLX = backends.named("mlx")
#: The attribute in which a model keeps its whole config, of which its `args` are only a part.
_CONFIG = "_pxmap_config"


def _weights(model: Any) -> Weights:
    return _MLX.weights(model, lambda path, x, axes: None)


class _Loader:
    """Reads a folder's weights as mlx-lm converts them, and keeps none.

    A lazy array keeps its values once it is computed, so each read takes a new one.
    """

    def __init__(self, folder: Folder, config: dict[str, Any], options: dict[str, Any]) -> None:
        self.folder, self.config, self.options = folder, config, options
        self.fresh: dict[str, Array] = {}
        #: The arrays that MLX itself computes with, if a weight is used outside pxmap.
        self.shared: dict[str, Array] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"fresh": {}, "shared": {}}

    def build(self) -> tuple[Any, dict[str, Any], dict[int, tuple[str, Array]]]:
        """A model, its config, and by their ids the arrays of the files before `sanitize`."""
        stored: dict[int, tuple[str, Array]] = {}

        def classes(config: dict[str, Any]) -> tuple[Any, Any]:
            model_class, args_class = self.options.get("get_model_classes", utils._get_classes)(
                config=config
            )

            def sanitize(model: Any, weights: dict[str, Array]) -> dict[str, Array]:
                del vars(model)["sanitize"]
                stored.update({id(x): (key, x) for key, x in weights.items()})
                return model.sanitize(weights) if hasattr(model, "sanitize") else weights

            def make(args: Any) -> Any:
                model = model_class(args)
                vars(model)["sanitize"] = functools.partial(sanitize, model)
                return model

            return make, args_class

        # mlx-lm would take every file of a likely name, and those that are there now.
        with tempfile.TemporaryDirectory() as name:
            links = Path(name)
            (links / CONFIG).write_text(json.dumps(self.config))
            for k, reader in enumerate(self.folder.readers):
                (links / f"model-{k}.safetensors").symlink_to(reader.location())
            for other in filter(None, ["hf_quant_config.json", self.config.get("model_file")]):
                (links / Path(other).name).symlink_to(self.folder.path / other)
            options: dict[str, Any] = self.options | {"lazy": True, "get_model_classes": classes}
            return *utils.load_model(links, **options), stored

    def _anew(self) -> dict[str, Array]:
        state = _MLX.random_state()  # building a model draws from it
        try:
            return _weights(self.build()[0]).by_name()
        finally:
            _MLX.set_random_state(state)

    def lazy(self, name: str) -> Array:
        self.shared = self.shared or self._anew()
        return self.shared[name]

    def read(self, name: str, layout: Layout | None) -> Array:
        if name not in self.fresh:
            self.fresh = self._anew()
        whole = self.fresh.pop(name)
        return _MLX.compact(layout.cut(whole)) if layout else whole


def load(
    folder: Folder,
    dtype: np.dtype | None,
    options: dict[str, Any],
    hub: dict[str, Any],
    unread: Callable[..., Array],
) -> Any:
    loader = _Loader(folder, utils.load_config(folder.path), options)
    model, config, stored = loader.build()
    weights, may_cast = _weights(model), getattr(model, "cast_predicate", lambda name: True)
    loader.shared = weights.by_name()
    for name, x in loader.shared.items():
        if id(x) in stored and _MLX.files.is_untouched(x):
            read = functools.partial(folder.read, _MLX, stored[id(x)][0])
        else:
            read = functools.partial(loader.read, name)
        if dtype and dtypes.is_inexact(_MLX.dtype(x)) and may_cast(name):
            x = _MLX.cast(x, dtype)
        x = unread(name, x, read, functools.partial(loader.lazy, name))
        for table, key in weights.places[name]:
            table[key] = x
    vars(model)[_CONFIG] = config
    return model


def export(model: Any, weights: dict[str, Tensor]) -> Export:
    """`weights` has every path of a tied weight, each with the first path as its `name`."""
    layers = dict(model.named_modules())
    if adapted := {path: x for path, x in layers.items() if "lora_a" in x}:
        kept = {f"{path}.{key}" for path in adapted for key in ("lora_a", "lora_b", "m")}
        file, weights = "adapters.safetensors", {k: x for k, x in weights.items() if k in kept}
        text = json.dumps(_adapter_config(adapted, weights), indent=2)

        def write_configs(folder: Path) -> None:
            (folder / ADAPTER).write_text(text)
    else:
        file, config = WEIGHTS, _config(model, layers, weights)

        def write_configs(folder: Path) -> None:
            utils.save_config(config, folder / CONFIG, keep_vision_config=True)

    batches = [Batch([x.name], [x._replace(name=path)]) for path, x in weights.items()]
    code = vars(model).get(_CONFIG, {}).get("model_file")
    copied = () if adapted else (GENERATION, *([Path(code).name] if code else []))
    return Export({file: batches}, write_configs, model, copied)


def _config(model: Any, layers: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Any]:
    config = vars(model).get(_CONFIG)
    if config is None:  # it came from mlx-lm's own loader, which keeps only `args`
        args: Any = getattr(model, "args", None) or getattr(model, "config", None)
        if not dataclasses.is_dataclass(type(args)):
            raise UsageError(
                f"save_pretrained takes a model of transformers, PEFT or mlx-lm, not a "
                f"{type(model).__name__}. Use px.save."
            )
        config = dataclasses.asdict(args)
    # The layers tell how it is quantized now, which may not be how it was loaded.
    config = {k: x for k, x in config.items() if k not in ("quantization", "quantization_config")}
    quantized = {
        path: {"group_size": x.group_size, "bits": x.bits, "mode": getattr(x, "mode", "affine")}
        for path, x in sorted(layers.items())
        if "scales" in x and hasattr(x, "bits")
    }
    if usual := next(iter(quantized.values()), None):
        config["quantization"] = usual | {k: x for k, x in quantized.items() if x != usual}
    elif (
        "quantization_config" in (loaded := vars(model).get(_CONFIG, {}))
        and "quantization" not in loaded
    ):
        config["quantization_config"] = loaded["quantization_config"]  # layers of another kind
    floats = [x for x in weights.values() if dtypes.is_inexact(x.dtype)]
    for key in config.keys() & {"dtype", "torch_dtype"}:
        config[key] = max(floats, key=lambda x: x.nbytes).dtype.name
    return config


def _adapter_config(adapted: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Any]:
    def settings(path: str, layer: Any) -> tuple[str, int, float, float]:
        dropout = round(1 - layer.dropout._p_1, 12)
        rank = weights[f"{path}.lora_a"].shape[1]
        return "dora" if "m" in layer else "lora", rank, layer.scale, dropout

    found = {settings(path, layer): path for path, layer in adapted.items()}
    if len({key[:3] for key in found}) > 1:
        raise UsageError(
            "save_pretrained: an adapter of mlx-lm has one kind, rank and scale, but these layers "
            f"differ: { ({path: key[:3] for key, path in found.items()}) }. Use px.save."
        )
    kind, rank, scale, dropout = next(iter(found))
    # Whole paths name exactly these layers, whichever blocks they are in.
    parameters = {"rank": rank, "scale": scale, "dropout": dropout, "keys": sorted(adapted)}
    return {"fine_tune_type": kind, "num_layers": 0, "lora_parameters": parameters}
