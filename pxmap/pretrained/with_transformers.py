"""transformers and PEFT build, rename and fuse as they always do, but on recorded tensors."""

import copy
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import transformers
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save, get_class_from_dynamic_module

from pxmap import backends
from pxmap.backends import Array, dtypes
from pxmap.backends.torch import recorded
from pxmap.checkpoint.tensorfile import CODES, Tensor
from pxmap.errors import UsageError
from pxmap.mesh.layout import Layout
from pxmap.pretrained.folder import GENERATION, WEIGHTS, Batch, Export, Folder

_TORCH = backends.named("torch")
#: Options of `from_pretrained` that would place or rewrite whole weights.
_WHOLE = "device_map", "quantization_config", "tp_plan", "distributed_config", "gguf_file"


def load(
    folder: Folder,
    dtype: np.dtype | None,
    options: dict[str, Any],
    hub: dict[str, Any],
    unread: Callable[..., Array],
) -> Any:
    for option in _WHOLE:
        if options.get(option) or (option == "quantization_config" and folder.config.get(option)):
            raise UsageError(
                f"load_pretrained: with a {option}, transformers must load {folder.name} whole. "
                "Use its from_pretrained, and pass that model to px.functional."
            )
    trusted, other_head = options.pop("trust_remote_code", False), "architectures" in options
    where = hub if trusted else {}  # its code may be on the hub
    source = folder.name if trusted else folder.path
    config = options.pop("config", None)
    if config is None:
        config, options = transformers.AutoConfig.from_pretrained(
            source, trust_remote_code=trusted, return_unused_kwargs=True, **where, **options
        )
        options = {k: x for k, x in options.items() if k not in ("name_or_path", "_from_auto")}
    code = functools.partial(get_class_from_dynamic_module, pretrained_model_name_or_path=source)
    cls = _class(config, functools.partial(code, **where) if trusted else None)
    read = functools.partial(folder.read, _TORCH)
    stored = {
        key: recorded.named(key, entry.shape, entry.dtype, read)
        for key, entry in folder.entries.items()
        if entry.dtype in CODES
    }
    options |= {"dtype": dtype.name} if dtype else {}
    options |= {"output_loading_info": True}
    resized = options.pop("ignore_mismatched_sizes", False)
    if (folder.path / GENERATION).exists() and "generation_config" not in options:
        options["generation_config"] = transformers.GenerationConfig.from_pretrained(folder.path)
    hook = transformers.logging.set_tqdm_hook(_no_bar)
    try:
        model, report = cls.from_pretrained(
            None, config=config, state_dict=stored, ignore_mismatched_sizes=True, **options
        )
    finally:
        transformers.logging.set_tqdm_hook(hook)
    for key, found, wanted in () if resized else sorted(report["mismatched_keys"]):
        raise UsageError(
            f"load_pretrained: {key!r} has the shape {list(found)} in {folder.name}, but its "
            f"config asks for {list(wanted)}. To start it anew, pass ignore_mismatched_sizes=True."
        )
    _check_missing(model, folder, set(report["missing_keys"]), other_head)
    for x in model.modules():
        if isinstance(x, transformers.PreTrainedModel):
            x.name_or_path = folder.name
    model.config.name_or_path = folder.name

    def weight(path: str, x: Array) -> Array:
        return unread(path, x, functools.partial(_read, folder, x.recipe))

    recorded.replace(model, weight)
    return model


def _no_bar(factory: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Each rank would show one for "Loading weights", though none is read."""
    return factory(*args, **kwargs | {"disable": True})


def _class(config: Any, remote: Callable[[str], Any] | None) -> Any:
    if not config.architectures:
        return transformers.MODEL_MAPPING[type(config)]
    name = config.architectures[0]
    for auto, reference in getattr(config, "auto_map", {}).items():
        if remote and str(reference).endswith(f".{name}"):
            cls = remote(reference)
            cls.register_for_auto_class(auto)  # which marks its code as the model's own, to save
            return cls
    if not hasattr(transformers, name):
        raise UsageError(
            f"load_pretrained: transformers {transformers.__version__} has no class {name!r}. "
            'Upgrade it, name another with architectures=["..."], or pass trust_remote_code=True.'
        )
    return getattr(transformers, name)


def _check_missing(model: Any, folder: Folder, missing: set[str], other_head: bool) -> None:
    """transformers makes up any weight that is missing. Only a head that was asked for may be."""

    def part(key: str) -> str:  # such as "classifier" or "pooler"
        return key.removeprefix(f"{model.base_model_prefix}.").partition(".")[0]

    loaded = {part(k) for k, x in model.named_parameters() if isinstance(x, recorded.Recorded)}
    inner = f"{model.base_model_prefix}." if model.base_model is not model else ""
    for key in sorted(missing):
        is_head = loaded and not (key.startswith(inner) and part(key) in loaded)
        if not (is_head and other_head):
            hint = f' To start it anew, pass architectures=["{type(model).__name__}"].'
            raise UsageError(
                f"load_pretrained: {folder.name} lacks the weight {key!r} of "
                f"{type(model).__name__}.{hint if is_head else ' Restore its files.'}"
            )


def _read(folder: Folder, recipe: recorded.Recipe, layout: Layout | None) -> Array:
    if key := recipe.copy_of():
        return folder.read(_TORCH, key, layout)
    [whole] = recorded.compute([recipe], functools.partial(folder.read, _TORCH))
    return _TORCH.compact(layout.cut(whole)) if layout else whole


def export(model: Any, weights: dict[str, Tensor]) -> Export:
    """`weights` has every path of a tied weight, each with the first path as its `name`."""
    inputs = {
        x.name: recorded.named(x.name, x.shape, dtypes.name_of(x.dtype), _unreadable)
        for x in weights.values()
    }
    state = {path: inputs[x.name] for path, x in weights.items()}
    if getattr(model, "peft_config", None):
        return _adapters(model, state)
    if not isinstance(model, transformers.PreTrainedModel):
        raise UsageError(
            f"save_pretrained takes a model of transformers, PEFT or mlx-lm, not a "
            f"{type(model).__name__}. Use px.save."
        )
    if getattr(model, "hf_quantizer", None):
        raise UsageError(
            "save_pretrained: only transformers can write this quantized model. Call "
            "px.assign(model, params), and then the model's own save_pretrained."
        )
    tied = model.get_expanded_tied_weights_keys(all_submodels=True)
    left_out = {k for k, source in tied.items() if state.get(k) is state.get(source)}
    left_out |= set(model._keys_to_ignore_on_save or ())
    stored = revert_weight_conversion(model, {k: x for k, x in state.items() if k not in left_out})

    def write_configs(folder: Path) -> None:
        config: Any = copy.deepcopy(model.config)
        floats = [x for x in weights.values() if dtypes.is_inexact(x.dtype)]
        config.dtype = max(floats, key=lambda x: x.nbytes).dtype.name
        config.architectures = [type(model).__name__]
        if left_out.isdisjoint(tied) and tied:  # they were untied after the model was built
            config.tie_word_embeddings = False
        if model.is_remote_code():
            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
        if model.can_generate():  # its own save_pretrained refuses settings that loading accepts
            model.generation_config.to_json_file(
                folder / GENERATION, keys_to_pop=["compile_config"]
            )

    return Export({WEIGHTS: _batches(stored)}, write_configs, model)


def _unreadable(name: str) -> NoReturn:
    raise UsageError(
        f"save_pretrained: converting {name!r} needs its values in advance. Use px.save."
    )


def _adapters(model: Any, state: dict[str, Array]) -> Export:
    import peft

    wrapped = isinstance(model, peft.PeftModel)  # or it had `add_adapter` called on it
    base, prefix = (model.get_base_model(), "") if wrapped else (model, "base_model.model.")
    places = {name: "" if name == "default" else f"{name}/" for name in model.peft_config}
    weights, files = _TORCH.weights(model, lambda path, x, axes: None), {}
    # For a learnt prompt, PEFT runs a layer of the model.
    with weights.bound({name: state[name] for name in weights.places if name in state}):
        for name, place in places.items():
            stored = peft.get_peft_model_state_dict(model, dict(state), name)
            files[place + peft.utils.SAFETENSORS_WEIGHTS_NAME] = _batches(
                {prefix + key: x for key, x in stored.items()}
            )

    def write_configs(folder: Path) -> None:
        for name, place in places.items():
            config = copy.deepcopy(model.peft_config[name])
            config.inference_mode = True
            auto = {
                "base_model_class": type(base).__name__,
                "parent_library": type(base).__module__,
            }
            config.save_pretrained(
                folder / place, auto_mapping_dict=None if config.task_type else auto
            )

    return Export(files, write_configs, base)


def _batches(stored: dict[str, Array]) -> list[Batch]:
    groups: dict[tuple[str, ...], dict[str, Array]] = {}
    for key, x in stored.items():
        inputs = x.recipe.inputs() if isinstance(x, recorded.Recorded) else ()
        groups.setdefault(tuple(sorted(set(inputs))), {})[key] = x
    return [
        Batch(
            list(inputs),
            [Tensor(key, _TORCH.dtype(x), tuple(x.shape)) for key, x in group.items()],
            functools.partial(_converted, [getattr(x, "recipe", x) for x in group.values()]),
        )
        for inputs, group in groups.items()
    ]


def _converted(recipes: list[Any], values: dict[str, np.ndarray]) -> list[np.ndarray]:
    found = recorded.compute(recipes, lambda name: _TORCH.from_host(values[name], "cpu"))
    return list(map(_TORCH.host, found))
