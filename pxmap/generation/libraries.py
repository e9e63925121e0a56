"""What `generate` needs to know of transformers and of mlx-lm."""

import functools
import importlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pxmap import backends, tree
from pxmap.backends import Array
from pxmap.collectives.flat_tree import PLAIN_VALUES
from pxmap.errors import UsageError

_PROBE = np.arange(4)[None]
# Options of transformers that return more than tokens, or that use the cache in another way.
_UNUSUAL = (
    "return_dict_in_generate",
    "custom_generate",
    "assistant_model",
    "guidance_scale",
    "prompt_lookup_num_tokens",
    "cache_implementation",
)


class Request:
    """A call of a module's own `generate`. The subclasses know enough of theirs to speed it up."""

    def __init__(self, model: Any, args: Sequence[Any], options: dict[str, Any]) -> None:
        self.model, self.args, self.options = model, args, options

    def run(self) -> Any:
        return self.model.generate(*self.args, **self.options)

    def probe(self) -> tuple[Sequence[Any], dict[str, Any]] | None:
        """Arguments for a short call of the model itself, if tokens are all that it needs."""
        return None

    def rows(self) -> int:
        """The number of prompts, or 0 unless `part` and `join` would give the very same result."""
        return 0

    def part(self, rows: slice) -> "Request":
        def cut(x: Any) -> Any:
            return x[rows] if backends.is_array(x) else x

        options = {name: cut(x) for name, x in self.options.items()}
        return type(self)(self.model, list(map(cut, self.args)), options)

    def portable(self, result: Any) -> Any:
        """A result in a form that can be sent to other ranks, or None if it has none."""
        return backends.of(result).host(result) if backends.is_array(result) else None

    def join(self, own: Any, parts: Sequence[Any]) -> Any:
        """A result like `own`, from the `portable` results of all rows."""
        return backends.like(own, np.concatenate(parts) if parts[1:] else parts[0])

    def has_simple_cache(self) -> bool:
        """Whether each layer has keys and values of its own, which the caller never sees."""
        return False

    def advance(self, cache: Any, layer: Any, blank: Array) -> None:
        """Lengthen the cache of a layer that ran elsewhere: masks and positions follow from it."""
        raise NotImplementedError


def request(model: Any, args: Sequence[Any], options: dict[str, Any]) -> Request:
    if callable(getattr(model, "generate", None)):
        return (Transformers if hasattr(model, "generation_config") else Request)(
            model, args, options
        )
    if (framework := backends.owner_of(type(model))) and framework.is_lazy:
        return MlxLm(model, args, options)
    raise UsageError(
        f"generate: {type(model).__name__} has no generate method. It takes a model of "
        "transformers, PEFT or mlx-lm, or a module with a generate of its own."
    )


def _is_plain(value: Any) -> bool:
    return all(isinstance(x, PLAIN_VALUES) for x in tree.leaves(value))


class Transformers(Request):
    @functools.cached_property
    def library(self) -> Any:
        return importlib.import_module("transformers")

    def setting(self, name: str) -> Any:
        """An option's value, wherever it was set."""
        configs = self.options.get("generation_config"), self.model.generation_config
        found = self.options.get(name), *(getattr(config, name, None) for config in configs)
        return next((x for x in found if x is not None), None)

    @property
    def is_usual(self) -> bool:
        """Whether it continues tokens, in the library's usual way, and returns only tokens."""
        base = self.model.get_base_model() if hasattr(self.model, "peft_config") else self.model
        return (
            type(base).generate is self.library.GenerationMixin.generate
            and base.main_input_name == "input_ids"
            and not any(map(self.setting, _UNUSUAL))
        )

    def probe(self) -> tuple[Sequence[Any], dict[str, Any]] | None:
        if self.model.main_input_name != "input_ids":
            return None
        names = "input_ids", *["decoder_input_ids"] * self.model.config.is_encoder_decoder
        return (), dict.fromkeys(names, backends.named("torch").from_host(_PROBE, "cpu"))

    def rows(self) -> int:
        options = {k: x for k, x in self.options.items() if k != "generation_config"}
        arrays = list(filter(backends.is_array, given := [*self.args, *options.values()]))
        others = [x for x in given if not backends.is_array(x)]
        greedy = not self.setting("do_sample") and (self.setting("num_beams") or 1) == 1
        if not (greedy and self.is_usual and _is_plain(others)) or self.setting("max_time"):
            return 0
        if self.setting("stop_strings") or "adapter_names" in options:
            return 0
        tokens = all(x.ndim == 2 and not x.is_floating_point() for x in arrays)
        return len(arrays[0]) if tokens and len({x.shape for x in arrays}) == 1 else 0

    def join(self, own: Any, parts: Sequence[Any]) -> Any:
        if parts[1:]:
            # With neither token set, no row ends early.
            tokens = (np.ravel(self.setting(f"{kind}_token_id"))[0] for kind in ("pad", "eos"))
            fill, width = (
                next((x for x in tokens if x is not None), 0),
                max(len(x.T) for x in parts),
            )
            parts = [
                np.pad(x, [(0, 0), (0, width - len(x.T))], constant_values=fill) for x in parts
            ]
        return super().join(own, parts)

    def has_simple_cache(self) -> bool:
        config = self.model.config.get_text_config(decoder=True)
        given = any(isinstance(x, self.library.Cache) for x in self.options.values())
        if given or not self.is_usual or self.model.config.is_encoder_decoder:
            return False
        if config is not self.model.config or getattr(self.model, "_is_stateful", False):
            return False
        kinds = self.library.DynamicLayer, self.library.cache_utils.DynamicSlidingWindowLayer
        slots = self.library.DynamicCache(config=config).layers
        return len(slots) == config.num_hidden_layers and all(type(x) in kinds for x in slots)

    def advance(self, cache: Any, layer: Any, blank: Array) -> None:
        numbers = (getattr(x, "layer_idx", None) for x in layer.modules())
        cache.update(blank, blank, next(n for n in numbers if n is not None))


class MlxLm(Request):
    """`mlx_lm.generate` for one prompt, and `mlx_lm.batch_generate` for a list of them."""

    def __init__(self, model: Any, args: Sequence[Any], options: dict[str, Any]) -> None:
        options = dict(zip(("tokenizer", "prompt"), args, strict=False)) | options
        prompt = options.pop("prompts", options.pop("prompt", None))
        if prompt is None or "tokenizer" not in options or len(args) > 2:
            raise UsageError(
                "generate: for a model of mlx-lm, pass its tokenizer and then a prompt or a list "
                "of prompts. Give all else by keyword."
            )
        self.library = importlib.import_module("mlx_lm.generate")
        listed = isinstance(prompt, list | tuple)
        self.several = listed and all(isinstance(x, str | list) for x in prompt)
        super().__init__(model, [options.pop("tokenizer"), prompt], options)

    def run(self) -> Any:
        tokenizer, prompt = self.args
        if not self.several:
            return self.library.generate(self.model, tokenizer, prompt, **self.options)
        if not hasattr(tokenizer, "detokenizer"):  # one of transformers
            tokenizer = self.library.TokenizerWrapper(tokenizer)
        prompts = [_encoded(tokenizer, x) if isinstance(x, str) else x for x in prompt]
        return self.library.batch_generate(self.model, tokenizer, prompts, **self.options)

    def probe(self) -> tuple[Sequence[Any], dict[str, Any]] | None:
        return [backends.named("mlx").from_host(_PROBE, "mlx")], {}

    def rows(self) -> int:
        per_row = any(isinstance(x, list) for x in self.options.values())
        simple = _is_plain(self.options) and not per_row and not self.options.get("verbose")
        return len(self.args[1]) if self.several and simple and not self._shows_cache() else 0

    def _shows_cache(self) -> bool:
        return any("cache" in name and x for name, x in self.options.items())

    def part(self, rows: slice) -> Request:
        return MlxLm(self.model, [self.args[0], self.args[1][rows]], self.options)

    def portable(self, result: Any) -> Any:
        return None if self._shows_cache() else result

    def join(self, own: Any, parts: Sequence[Any]) -> Any:
        if not self.several:
            return parts[0]
        for name, rows in vars(own).items():
            if isinstance(rows, list):
                setattr(own, name, list(itertools.chain(*(getattr(x, name) for x in parts))))
        return own

    def has_simple_cache(self) -> bool:
        if self._shows_cache() or self.options.get("kv_bits") or "draft_model" in self.options:
            return False
        caches = importlib.import_module("mlx_lm.models.cache")
        slots, kinds = (
            caches.make_prompt_cache(self.model),
            (caches.KVCache, caches.RotatingKVCache),
        )
        return len(slots) == len(self.model.layers) and all(type(x) in kinds for x in slots)

    def advance(self, cache: Any, layer: Any, blank: Array) -> None:
        backends.of(blank).evaluate(cache.update_and_fetch(blank, blank))


def _encoded(tokenizer: Any, text: str) -> list[int]:
    has_start = tokenizer.bos_token is not None and text.startswith(tokenizer.bos_token)
    return tokenizer.encode(text, add_special_tokens=not has_start)
