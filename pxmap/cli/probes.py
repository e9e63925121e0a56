"""What `pxmap doctor` runs in processes of their own, since a broken library may crash or hang.

Each prints one line of JSON.
"""

import json
import os
import sys
from typing import Any

import numpy as np

import pxmap as px
from pxmap import backends
from pxmap.launch.blas import load_fast_blas, mlx_needs_blas
from pxmap.mesh.group import group_of


def torch() -> dict[str, Any]:
    return backends.named("torch").about()


def mlx() -> dict[str, Any]:
    blas = {"blas": load_fast_blas(), "needs_blas": mlx_needs_blas()}
    return backends.named("mlx").about() | blas


def ranks() -> dict[str, Any] | None:
    with px.Mesh(dp=-1, config=px.Config(timeout=30)) as mesh:
        values = np.arange(2.0**17)
        total = px.psum(values * (mesh.rank + 1), "dp")
        right = np.array_equal(total, values * sum(range(mesh.size + 1)))
        group = group_of(mesh, ("dp",))
        shared = group.all_gather_object("doctor", (right, os.uname().nodename))
    from mpi4py import MPI

    name, version = MPI.get_vendor()
    facts = {
        "ranks": mesh.size,
        "hosts": len({host for _, host in shared}),
        "right": all(right for right, _ in shared),
        "transport": group.transport.name if mesh.size > 1 else None,
        "library": f"{name} {'.'.join(map(str, version))}",
        "threads": MPI.Query_thread() == MPI.THREAD_MULTIPLE,
    }
    return None if mesh.rank else facts


def gpus() -> dict[str, Any] | None:
    device = backends.named("torch").accelerator()
    with px.Mesh(dp=-1, device=device, config=px.Config(timeout=60)) as mesh:
        values = np.arange(2**17, dtype="float32")
        total = px.psum(px.convert(values * (mesh.rank + 1), mesh.device or ""), "dp")
        right = np.allclose(px.convert(total, "numpy"), values * sum(range(mesh.size + 1)))
        group = group_of(mesh, ("dp",))
        rights, places = zip(*group.all_gather_object("doctor", (right, mesh.device)), strict=True)
        transport = group.ready(places).name if mesh.size > 1 else None
    return None if mesh.rank else {"right": all(rights), "places": places, "transport": transport}


if __name__ == "__main__" and (found := globals()[sys.argv[1]]()):
    print(json.dumps(found))
