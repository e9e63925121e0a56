"""The balance loss of a mixture of transformers, over the whole batch.

It multiplies two means over all tokens, so the parts' own losses do not add up to it. Each family
has a copy of the function. One that is found to compute something else is left as it is, and the
swap check then refuses it.
"""

import functools
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from pxmap import backends
from pxmap.backends import Array, eager
from pxmap.backends.modules import Override
from pxmap.collectives import ops
from pxmap.collectives.calls import differentiable
from pxmap.collectives.flat_tree import FlatTree
from pxmap.mesh import scope
from pxmap.mesh.group import group_of
from pxmap.transforms import trials

_NAME, _OPERATION = "load_balancing_loss_func", "a balance loss"
_PARAMETERS = ["gate_logits", "num_experts", "top_k", "attention_mask"]


def overrides(module: Any) -> list[Override]:
    """What puts the whole batch's loss in the place of the function that the module calls."""
    found: list[Override] = []
    for name in {cls.__module__ for _, x in module.named_modules() for cls in type(x).__mro__}:
        if name.startswith("transformers.") and _NAME in (names := vars(sys.modules[name])):
            found.append(((names, _NAME), _stand_in(inspect.unwrap(names[_NAME]))))
    return found


@functools.cache
def _stand_in(own: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(own)

    @eager
    @functools.wraps(own)
    def whole_batch(*args: Any, **kwargs: Any) -> Any:
        here, given = scope.current(), signature.bind(*args, **kwargs)
        given.apply_defaults()
        in_parts = here.roles.stage or (here.microbatch and here.microbatch.partial)
        shared = len(here.counts) > 1 and not in_parts and not trials.only_looks(here)
        if not (shared and isinstance(given.args[0], tuple) and given.args[0] and _is_usual(own)):
            return own(*args, **kwargs)
        logits, experts, top_k, mask = given.args
        sums = _sums(logits, experts, top_k, mask)
        sums, group = (
            sums.detach() if here.placeholder else sums,
            group_of(here.mesh, here.roles.data),
        )

        def add(weight: int, flat: FlatTree) -> list[Array]:
            return ops.all_reduce(group, _OPERATION, flat, "sum", weight)[0]

        forward, backward = (functools.partial(add, x) for x in (int(not here.placeholder), 1))
        [total] = differentiable(group, _OPERATION, FlatTree.of(sums), forward, backward)
        # To the swap check it is a constant, as it is the same on all ranks. The rest is checked.
        return _loss(total, top_k, constant=here.trial is not None)

    return whole_batch


def _sums(logits: tuple[Array, ...], experts: int, top_k: int, mask: Array | None) -> Array:
    """For each expert, over all layers: the tokens that chose it, and its summed probability."""
    chosen = probable = logits[0].new_zeros(experts).float()
    for x in logits:
        probabilities = x.softmax(-1)
        weights = chosen.new_ones(len(x)) if mask is None else mask.reshape(-1).to(chosen)
        ids = probabilities.topk(top_k, -1).indices.reshape(-1)
        chosen = chosen.scatter_add(0, ids, weights.repeat_interleave(top_k))
        probable = probable + (probabilities.float() * weights[:, None]).sum(0)
    return backends.of(chosen).stack([chosen, probable])


def _loss(sums: Array, top_k: int, constant: bool = False) -> Array:
    chosen, probable = sums[0].detach(), sums[1]
    factors = chosen * (len(chosen) * (top_k / chosen.sum()) ** 2 * (not constant))
    return (factors * probable + constant / len(chosen)).sum()


@functools.cache
def _is_usual(own: Callable[..., Any]) -> bool:
    if list(inspect.signature(own).parameters) != _PARAMETERS:
        return False
    from_host = functools.partial(backends.named("torch").from_host, device="cpu")
    logits = tuple(map(from_host, np.random.default_rng(0).standard_normal((2, 6, 4), np.float32)))
    return all(
        math.isclose(own(logits, 4, 2, mask), _loss(_sums(logits, 4, 2, mask), 2), rel_tol=1e-5)
        for mask in (None, from_host(np.array([[1, 1, 1], [1, 0, 0]])))
    )
