"""Meshes on a known transport, for the tests of collectives."""

import contextlib
import os

import pytest

import pxmap as px
from pxmap.mesh import job
from pxmap.mesh.group import group_of

# Those that take tensors where they lie. `make test-gpu` sets the variable.
ON_DEVICE = ["gloo", "nccl"] if os.environ.get("PXMAP_TEST_DEVICE") == "cuda" else ["gloo"]

each_transport = pytest.mark.parametrize("transport", ["shm", "mpi"])
every_transport = pytest.mark.parametrize("transport", ["shm", "mpi", *ON_DEVICE])


@contextlib.contextmanager
def on(transport, **config):
    """Enter a mesh of all ranks along "dp", and check that it did not fall back."""
    if transport == "nccl" and not job.gpu_type():
        pytest.skip("NCCL needs a GPU")
    transport = transport if job.has_mpi() or transport == "nccl" else "gloo"
    with px.Mesh(dp=-1, config=px.Config(transport=transport, timeout=50, **config)) as mesh:
        if mesh.size > 1 and transport != "nccl":
            assert group_of(mesh, ("dp",)).transport.name == transport
        yield mesh


def device_transport():
    """The transport on which this job's tensors stay on their device."""
    import torch

    if "nccl" in ON_DEVICE and torch.cuda.device_count() < job.size():
        pytest.skip("NCCL needs a GPU for each rank")
    return ON_DEVICE[-1]
