"""Folders, layouts and sample trees for the tests of `save` and `load`."""

import contextlib
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
from frameworks import assert_same

import pxmap as px
from pxmap.checkpoint import index
from pxmap.mesh.layout import layout_of
from pxmap.sharding.array import Sharded

FIXTURES = {n: Path(__file__).parent / "fixtures" / f"checkpoint_format_{n}" for n in (1, 2)}


def split(mesh, x, *splits):
    """This rank's part of `x`, cut by the layouts' own code and not by the checkpoint's."""
    layout = layout_of(mesh, tuple(x.shape), splits)
    return Sharded(layout.cut(x), layout)


def local(tree):
    return px.tree.map(lambda x: x.local if isinstance(x, Sharded) else x, tree)


def blank(tree):
    """A `like` whose values would be noticed."""
    return px.tree.map(lambda x: x * 0, tree)


def assert_loads(path, tree):
    loaded = px.load(path, like=blank(tree))
    assert_same(local(loaded), local(tree))
    for found, wanted in zip(*map(px.tree.leaves, (loaded, tree)), strict=True):
        assert type(local(found)) is type(local(wanted))
        assert getattr(found, "_layout", None) is getattr(wanted, "_layout", None)


@contextlib.contextmanager
def chunks_of(nbytes):
    before, index.CHUNK_BYTES = index.CHUNK_BYTES, nbytes
    try:
        yield
    finally:
        index.CHUNK_BYTES = before


@contextlib.contextmanager
def on_own_disk(tmp_path, host):
    """Relative paths then lead to another folder on each host, as on a cluster with no NFS."""
    (tmp_path / f"host{host}").mkdir(exist_ok=True)
    with contextlib.chdir(tmp_path / f"host{host}"):
        yield


def copied(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


def fixture_tree():
    """What each of `FIXTURES` holds. Four ranks saved it, with every kind of cut."""
    return {
        "params": {
            "flat": np.arange(15, dtype="f4").reshape(3, 5),
            "qkv": np.arange(18, dtype="f4").reshape(2, 9).astype(ml_dtypes.bfloat16),
            "staged": np.arange(6, dtype="i8").reshape(2, 3),
            "weight": np.ones((2, 3), "f4"),
        },
        "mask": np.array([True, False, True]),
        "count": np.array(7, "u4"),
        "nothing": np.zeros((0, 2), "f2"),
        "notes": [None, True, 2**70, 0.1, -float("inf"), 1 - 2j, "é\n", b"\x00\xff", (), {3: 4}],
    }
