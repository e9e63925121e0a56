"""`px.distributed` for a live MLX optimizer."""

import functools
import numbers
import warnings
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.optimizers import Optimizer
from mlx.utils import tree_flatten, tree_map, tree_map_with_path

from pxmap.backends.mlx.backend import backend
from pxmap.backends.modules import Named


def attach(optimizer: Optimizer, grad_sync: Any) -> None:
    loop = _Loop(optimizer, grad_sync)
    optimizer.weight, optimizer.flush = 1, loop.flush
    optimizer.apply_gradients = loop.apply_gradients  # `update` goes through it


def _named(tree: Any) -> Named:
    tree = tree.parameters() if isinstance(tree, nn.Module) else tree
    return {name: x for name, x in tree_flatten(tree) if isinstance(x, mx.array)}


def _replaced(tree: Any, arrays: Named) -> Any:
    return tree_map_with_path(arrays.get, tree)


def _picked(parameters: Any, like: Any) -> Any:
    """Those of the parameters that `like` has, such as the ones that are not frozen."""
    return tree_map(lambda _, x: x, like, parameters)


def _options(optimizer: Optimizer) -> Any:
    if inner := getattr(optimizer, "optimizers", None):  # a MultiOptimizer
        return list(map(_options, inner))
    found = {
        key: x
        for key, x in vars(optimizer).items()
        if isinstance(x, numbers.Number | list | tuple) and key != "weight" and key[0] != "_"
    }
    return found | {"learning_rate": optimizer.state.get("learning_rate")}


def _frozen(parameters: Any, names: Sequence[str] | None) -> Named:
    """A module's frozen arrays, among which MLX counts BatchNorm's statistics."""
    if not isinstance(parameters, nn.Module):
        return {}
    found = _named(parameters)
    wanted = names or found.keys() - _named(parameters.trainable_parameters())
    return {name: found[name] for name in wanted if name in found}


class _Loop:
    def __init__(self, optimizer: Optimizer, grad_sync: Any) -> None:
        self.optimizer, self.grad_sync, self.apply = optimizer, grad_sync, optimizer.apply_gradients
        self.started = False
        #: For `flush`: a tree like the gradients, and the parameters, of the latest update.
        self.latest: tuple[Any, Any] | None = None

    def apply_gradients(self, gradients: Any, parameters: Any) -> Any:
        # Under mx.compile this raises: a cached graph would skip all that follows.
        backend.evaluate(list(_named(parameters).values()))
        if not self.started:
            parameters, self.started = self._copy_first(parameters), True
        grads, grad_sync = _named(gradients), self.grad_sync
        trained = _picked(parameters, gradients)
        self._begin("update()", self.optimizer.weight, grads, trained, parameters)
        if grad_sync.overlapping:  # each bucket travels while the layers before it are computed
            for name in reversed(grads):
                grad_sync.add(name, grads[name])
        return self._finish(grads, trained, parameters)

    def flush(self) -> Any:
        """Apply the window's gradients, if there are any, and return the new parameters."""
        if self.latest is None:
            return None
        trained, parameters = self.latest
        trained = _picked(parameters, trained)
        self._begin("flush()", None, _named(trained), trained, parameters)
        updated = self._finish({}, trained, parameters)
        if isinstance(parameters, nn.Module):
            parameters.update(updated)
        return updated

    def _begin(self, place: str, weight: Any, like: Any, trained: Any, parameters: Any) -> None:
        frozen = functools.partial(_frozen, parameters)
        self.grad_sync.begin(place, weight, like, _named(trained), _options(self.optimizer), frozen)
        if copies := self.grad_sync.copies:
            parameters.update(_replaced(parameters.parameters(), copies))

    def _finish(self, grads: Named, trained: Any, parameters: Any) -> Any:
        means, _ = self.grad_sync.end(grads, set()) or ({}, None)
        if means:
            trained = self.apply(_replaced(trained, means), parameters)
        self.latest = trained, parameters if isinstance(parameters, nn.Module) else trained
        return trained

    def _copy_first(self, parameters: Any) -> Any:
        copies = self.grad_sync.copy_first(_named(parameters), {})
        if not copies:
            return parameters
        if self.grad_sync.group.index == 0:
            warnings.warn(
                f'px.distributed has copied rank 0\'s "{next(iter(copies))}", but the first '
                "gradient was already computed with each rank's own. Use one seed, or call "
                "model.update(px.broadcast(model.parameters(), axis)) before the loop.",
                stacklevel=4,
            )
        if isinstance(parameters, nn.Module):
            return parameters.update(_replaced(parameters.parameters(), copies))
        return _replaced(parameters, copies)
