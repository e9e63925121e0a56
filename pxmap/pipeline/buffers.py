"""Every stage has a copy of each module, so one stage's changes to buffers go to all the others."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from pxmap import backends
from pxmap.backends import Array, captures
from pxmap.backends.absent import is_absent
from pxmap.backends.modules import label
from pxmap.pipeline.layers import Layers
from pxmap.train.functional import Apply

#: Buffers by their module's key in `Buffers.applies`, and then by path.
Changes: TypeAlias = dict[str, dict[str, Array]]


def values_of(x: Array) -> Any:
    """What is equal for two arrays of the same bits."""
    backend = backends.of(x)
    if is_absent(x) or backend.device(x) == "meta" or getattr(x, "is_sparse", False):
        return None
    return tuple(x.shape), backend.host(backend.detach(x)).tobytes()


class Buffers:
    """Those of the `px.functional` modules that the layers and the loss call."""

    def __init__(self, layers: Layers) -> None:
        self.layers = layers
        #: By module: buffers whose values have changed under the same address and version.
        self.silent: dict[str, set[str]] = {}

    @functools.cached_property
    def applies(self) -> dict[str, Apply]:
        """By layer and position in it, which is the same key on all stages."""
        found, met = {}, {}

        def is_met(x: Any) -> bool:
            known = id(x) in met
            met[id(x)] = x
            return known

        for n, fn in enumerate([*self.layers.functions, self.layers.loss]):
            for i, apply in enumerate(captures.reachable(fn, lambda cls: cls is Apply, is_met)):
                found[f"{n} {i} {type(apply.module).__name__}"] = apply
        return found

    def watch(self, full_check: bool) -> Callable[[], Changes]:
        """A function that gives the buffers which have changed since.

        A full check compares their values too, and not only their addresses and versions.
        """
        before = {}
        for key, apply in self.applies.items():
            if old := apply.weights.buffers(batchnorm=True):
                hashes = {name: hash(values_of(x)) for name, x in old.items() if full_check}
                before[key] = old, apply.weights.marks(list(old.values())), hashes
        return lambda: {
            key: found for key, state in before.items() if (found := self._changed(key, *state))
        }

    def _changed(
        self, key: str, old: dict[str, Array], marks: Any, hashes: dict[str, int]
    ) -> dict[str, Array]:
        weights, silent = self.applies[key].weights, self.silent.setdefault(key, set())
        present = weights.buffers(batchnorm=True)
        new = {name: present.get(name, x) for name, x in old.items()}
        now = weights.marks(list(new.values()))
        if now == marks and not hashes and not silent:
            return {}
        # torch's BatchNorm changes its statistics unseen, but not the counter beside them.
        pairs = zip(new, *marks, *now, strict=True)
        layers = {_layer(name) for name, *found in pairs if found[:2] != found[2:]}
        for name, before in hashes.items():
            if _layer(name) not in layers and hash(values_of(new[name])) != before:
                silent.add(name)
        return {
            name: backends.detach(x)
            for name, x in new.items()
            if name in silent or _layer(name) in layers
        }

    def update(self, changes: Sequence[Changes], stage: int) -> None:
        """Take in the other stages' changes."""
        owners: dict[tuple[str, str], Array] = {}
        for each in changes:
            for key in sorted(each.keys() & self.applies.keys()):
                for name, x in each[key].items():
                    first = owners.setdefault((key, name), x)
                    if first is not x and values_of(first) != values_of(x):
                        self.layers.refuse(
                            f'it changed the buffer "{label(name, self.applies[key].module)}" '
                            "differently on two stages, so one change would be lost. Give each "
                            "stage a module of its own, or put all its uses on one stage with "
                            "split=."
                        )
        for (key, name), x in owners.items():
            apply = self.applies[key]
            if name not in changes[stage].get(key, ()) and name in apply.weights.buffers(True):
                backends.of(x).serialization.set_buffer(apply.module, name, x)


def _layer(path: str) -> str:
    return path.rpartition(".")[0]
