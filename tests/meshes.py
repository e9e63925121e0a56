"""Meshes on a known transport, for the tests of collectives."""

import contextlib

import pytest
from frameworks import DEVICE

import pxmap as px
from benchmarks import gpus
from pxmap.mesh import job
from pxmap.mesh.group import group_of

# Those that take tensors where they lie.
ON_DEVICE = ["gloo"] if DEVICE == "cpu" else ["gloo", "nccl"]

each_transport = pytest.mark.parametrize("transport", ["shm", "mpi"])
every_transport = pytest.mark.parametrize("transport", ["shm", "mpi", *ON_DEVICE])


@contextlib.contextmanager
def on(transport, **config):
    """Enter a mesh of all ranks along "dp", and check that it did not fall back."""
    name = transport = transport if job.has_mpi() or transport == "nccl" else "gloo"
    if job.launch().name == "mlx":
        name, transport = "ring", "auto"
    with px.Mesh(dp=-1, config=px.Config(transport=transport, timeout=50, **config)) as mesh:
        if mesh.size > 1 and transport == "nccl":
            gpus.assert_nccl(mesh, DEVICE)
        elif mesh.size > 1:
            assert group_of(mesh, ("dp",)).transport.name == name
        yield mesh


def device_transport():
    """The transport on which this job's tensors stay on their device."""
    return ON_DEVICE[-1]
