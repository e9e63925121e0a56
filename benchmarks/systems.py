"""A suite's list of systems."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks import world


@dataclass(frozen=True)
class System:
    build: Callable
    about: str
    settings: tuple[dict, ...]
    workloads: tuple[str, ...] | None
    peer_of: tuple[str, ...]
    bound_of: tuple[str, ...]


class Systems(dict):
    def add(self, name, *, settings=({},), workloads=None, peer_of=(), bound_of=()):
        """Register `build(workload, **setting)`, whose docstring is printed under the tables.

        It returns `step(batch) -> loss`, which trains on one global batch and keeps its own
        state. The loss is this rank's, or None on a rank that has none.

        With several `settings`, a short trial picks the fastest for each workload. `workloads`
        limits where the system runs. `peer_of` names the pxmap systems that it is set against,
        and `bound_of` those that at best could be as fast.
        """

        def register(build):
            about = " ".join(build.__doc__.split())
            self[name] = System(
                build, about, tuple(settings), workloads, tuple(peer_of), tuple(bound_of)
            )
            return build

        return register

    def chosen(self, wanted):
        """The names that `--systems` asks for. Others may be another suite's, so are no error."""
        if absent := [name for name in wanted or () if name not in self]:
            world.say(f"This suite has no {', '.join(absent)}. It has {', '.join(self)}.")
        return [name for name in self if not wanted or name in wanted]
