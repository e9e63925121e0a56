"""`px.distributed` for a live MLX optimizer."""

import contextlib
import functools
import numbers
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.optimizers import Optimizer
from mlx.utils import tree_flatten, tree_map, tree_map_with_path

from pxmap.backends.mlx.backend import backend
from pxmap.backends.modules import Named
from pxmap.runtime import runtime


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


def _frozen(parameters: Any) -> Named:
    """A module's frozen arrays, among which MLX counts BatchNorm's statistics."""
    if not isinstance(parameters, nn.Module):
        return {}
    trainable = _named(parameters.trainable_parameters())
    return {name: x for name, x in _named(parameters).items() if name not in trainable}


class _Earlier(float):
    """While a step is traced: the weight that the optimizer had before."""


class _Loop:
    #: While a step is traced: what `optimizer.weight` is unless the step sets it.
    earlier: Any = None

    def __init__(self, optimizer: Optimizer, grad_sync: Any) -> None:
        self.optimizer, self.grad_sync, self.apply = optimizer, grad_sync, optimizer.apply_gradients
        self.started = False
        #: For `flush`: a tree like the gradients, and the parameters, of the latest update.
        self.latest: tuple[Any, Any] | None = None

    def apply_gradients(self, gradients: Any, parameters: Any) -> Any:
        run, weight = runtime.thread.compiled, self.optimizer.weight
        if run:
            run.prepare(self._noticing_weight, steady=self.started)
            if self.grad_sync.accumulate > 1:
                run.refuse("its optimizer accumulates gradients")
        else:  # in a trace that pxmap has not seen, this raises
            backend.evaluate(list(_named(parameters).values()))
        if not self.started:
            parameters, self.started = self._copy_first(parameters), True
        trained = _picked(parameters, gradients)
        args = _named(gradients), _named(trained), _options(self.optimizer)
        if not run:
            found = self._average(*args, functools.partial(_frozen, parameters), weight)
            return self._finish(*found, trained, parameters)
        given = {} if weight is self.earlier else {"weight": weight}
        found = run.call(self._average, (*args, _frozen(parameters)), given, overwrites=True)
        trained = self._finish(found[0], found[1], trained, parameters)
        if self.grad_sync.accumulate == 1 and not isinstance(parameters, nn.Module):
            self.latest = None  # compiled calls could not keep it up to date
        return trained

    @contextlib.contextmanager
    def _noticing_weight(self) -> Iterator[None]:
        """A weight that the step sets belongs to its graph. Any other is read on each call."""
        weight = self.optimizer.weight
        self.earlier = self.optimizer.weight = _Earlier(weight)
        try:
            yield
        finally:
            self.earlier, self.optimizer.weight = None, weight

    def flush(self) -> Any:
        """Apply the window's gradients, if there are any, and return the new parameters."""
        if self.latest is None:
            return None
        trained, parameters = self.latest
        trained = _picked(parameters, trained)
        args = _named(trained), _options(self.optimizer), functools.partial(_frozen, parameters)
        copies, means = self._average(None, *args)
        updated = self._finish(copies, means, trained, parameters)
        if isinstance(parameters, nn.Module):
            parameters.update(updated)
        return updated

    def _average(
        self, grads: Named | None, params: Named, options: Any, frozen: Any, weight: Any = ...
    ) -> tuple[Named, Named]:
        """New values for some of `frozen`, which may be a function; and the mean gradients."""

        def buffers(names: Sequence[str] | None) -> Named:
            found = frozen() if callable(frozen) else frozen
            return {name: found[name] for name in names or found if name in found}

        grad_sync, weight = self.grad_sync, self.optimizer.weight if weight is ... else weight
        if grads is None:
            grad_sync.begin("flush()", None, params, params, options, buffers)
        else:
            grad_sync.begin("update()", weight, grads, params, options, buffers)
        if grads and grad_sync.overlapping:  # a bucket travels while earlier layers are computed
            for name in reversed(grads):
                grad_sync.add(name, grads[name])
        return grad_sync.copies, (grad_sync.end(grads or {}, set()) or [{}])[0]

    def _finish(self, copies: Named, means: Named, trained: Any, parameters: Any) -> Any:
        if copies:
            parameters.update(_replaced(parameters.parameters(), copies))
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
