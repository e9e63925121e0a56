"""Meshes on a known transport, for the tests of collectives."""

import contextlib

import pytest

import pxmap as px
from pxmap.mesh.group import group_of

each_transport = pytest.mark.parametrize("transport", ["shm", "mpi"])
with_gloo = pytest.mark.parametrize("transport", ["shm", "mpi", "gloo"])


@contextlib.contextmanager
def on(transport, **config):
    """Enter a mesh of all ranks along "dp", and check that it did not fall back."""
    with px.Mesh(dp=-1, config=px.Config(transport=transport, timeout=50, **config)) as mesh:
        assert mesh.size == 1 or group_of(mesh, ("dp",)).transport.name == transport
        yield mesh
