"""Which mesh a transform runs on."""

import functools
from typing import Any

from pxmap import backends
from pxmap.errors import UsageError
from pxmap.mesh import job, scope
from pxmap.mesh.mesh import Mesh
from pxmap.mesh.scope import Scope
from pxmap.runtime import runtime


class MeshFinder:
    """The mesh given, else the enclosing one, else the one active now, else the whole job."""

    def __init__(self, where: str, axes: tuple[str, ...], mesh: Mesh | None) -> None:
        if not isinstance(mesh, Mesh | None):
            raise UsageError(f"{where}: mesh must be a px.Mesh, but is {mesh!r}")
        self.where, self.axes, self.given, self.built_in = where, axes, mesh, scope.current().mesh

    def find(self, outer: Scope) -> Mesh | None:
        if (outer.roles.data or outer.roles.tensor) and self.given not in (None, outer.mesh):
            raise UsageError(
                f"{self.where} names {self.given}, but runs inside a transform on "
                f"{outer.mesh or 'no mesh'}. Nested transforms share one mesh."
            )
        mesh = self.given or outer.mesh or self.built_in
        if mesh:
            return mesh
        if job.size() == 1:
            return _local_gpus(self.axes[0]) if len(self.axes) == 1 and not outer.call else None
        if len(self.axes) > 1:
            raise UsageError(
                f"{self.where} needs a mesh to lay {self.axes} over {job.size()} ranks"
            )
        axis = self.axes[0]
        latest = runtime.unentered.get(axis) if self.where == "a collective" else None
        meant = latest and latest()
        if meant and len(meant.axes) > 1 and meant.shape[axis] != job.size():
            raise UsageError(
                f'a collective along "{axis}" would span all {job.size()} ranks, because {meant} '
                "has not been entered. Call it inside `with mesh:`."
            )
        return _whole_job(axis)


def _local_gpus(axis: str) -> Mesh | None:
    for framework in backends.loaded():
        sizes: dict[str, Any] = {axis: framework.gpu_count()}
        if sizes[axis] > 1:
            return Mesh(device=framework.accelerator(), **sizes)
    return None


@functools.cache
def _whole_job(axis: str) -> Mesh:
    sizes: dict[str, Any] = {axis: job.size()}
    return Mesh(**sizes)
