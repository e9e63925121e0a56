"""`px.save(..., wait=False)`."""

import contextlib
import errno
import functools
import os
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from checkpoints import assert_loads, on_own_disk
from frameworks import assert_same
from jobs import run_job, side_by_side

import pxmap as px
from pxmap.checkpoint import tensorfile


@contextlib.contextmanager
def writes_held(error=None):
    """No file is written until the event is set. With an `error`, none is written at all."""
    go, write = threading.Event(), tensorfile.write

    def held(*args):
        assert go.wait(30)
        if error:
            raise error
        return write(*args)

    with mock.patch.object(tensorfile, "write", held):
        try:
            yield go
        finally:
            go.set()


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
@pytest.mark.parametrize("hosts", [1, 2])
def test_the_file_holds_the_tree_as_it_was_while_training_goes_on(fw, tmp_path, name, hosts):
    def make():
        return {"split": px.scatter(fw.normal(0, 5, 7)), "whole": [fw.normal(1, 3), np.arange(4)]}

    with px.Mesh(dp=-1) as mesh, on_own_disk(tmp_path, mesh.rank % hosts):
        tree = make()
        with writes_held() as go:
            handle = px.save(name, tree, wait=False)
            for x in tree["split"].local, *tree["whole"]:
                x[:] = 0
            assert px.psum(1, "dp") == mesh.size
            assert not handle.done()
            with contextlib.chdir(tmp_path):
                go.set()
                while not px.pmin(int(handle.done()), "dp"):  # beside the write's own messages
                    pass
        assert handle.wait() is None
        assert_loads(name, make())


@pytest.mark.ranks(2)
def test_donated_weights_do_not_reach_the_file(fw, tmp_path):
    opt = px.optimizer(fw.optim.SGD, **{fw.lr: 1.0})
    params = {"w": fw.normal(0, 9)}
    with writes_held() as go:
        px.save(tmp_path, params, wait=False)
        opt.update(params, {"w": fw.normal(1, 9)}, opt.init(params), donate=True)
        go.set()
        assert_same(px.load(tmp_path), {"w": fw.normal(0, 9)})


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("then", ["wait", "save", "load", "leave", "wait on rank 0"])
def test_an_error_is_raised_once_on_every_rank(tmp_path, then):
    px.save(tmp_path, {"step": 1})
    full, last = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), px.axis_size("dp") - 1
    raises = functools.partial(pytest.raises, OSError, match=r"No space left.*unchanged")
    with writes_held(full if px.axis_index("dp") == last else None) as go:
        (mesh := px.Mesh(dp=-1)).__enter__()
        handle = px.save(tmp_path, px.scatter(torch.ones(4)), wait=False)
        go.set()
        if then == "wait on rank 0" and mesh.rank < last:
            with raises():
                handle.wait()
        calls = {"wait": handle.wait, "load": lambda: px.load(tmp_path), "leave": mesh.__exit__}
        with raises():
            calls.get(then, lambda: px.save(tmp_path, 2))()
        if then != "leave":
            mesh.__exit__()
    assert px.load(tmp_path) == {"step": 1}
    assert os.listdir(tmp_path) == ["index.json"]


@pytest.mark.ranks(2)
def test_a_bad_tree_is_refused_by_the_call_itself(tmp_path):
    with pytest.raises(px.PxmapError, match="differs between rank 0 and rank 1"):
        px.save(tmp_path / "a", np.full(3, px.axis_index("dp")), wait=False)
    assert not os.listdir(tmp_path)


def test_a_direct_call_saves_what_lives_on_the_pool(tmp_path):
    with px.Mesh(dp=2):
        batches = px.batches((x for x in range(4)), 2)  # it cannot be sent to the ranks
        tree = {"w": px.scatter(torch.arange(5.0)), "batches": batches}
        px.save(tmp_path, tree, wait=False).wait()
        assert px.gather(px.load(tmp_path, tree)["w"]).tolist() == [0, 1, 2, 3, 4]


ENDING = """
import os, sys, time
import numpy as np
import pxmap as px
from pxmap.checkpoint import tensorfile

path, fate = sys.argv[1:]
px.save(path, 1)
write, is_last = tensorfile.write, px.axis_index("dp") == px.axis_size("dp") - 1

def slow(*args):
    time.sleep(0.3)
    if is_last and fate == "dies":
        os._exit(9)
    if is_last and fate == "fails":
        raise OSError(28, "No space left")
    return write(*args)

tensorfile.write = slow
px.save(path, [np.ones(2), np.ones(2)], wait=False)
"""


@side_by_side((None, "exits"), (None, "fails"), *(("pxmap", x) for x in ("exits", "fails", "dies")))
def test_a_program_that_ends_finishes_its_write_or_fails(folder, launcher, fate):
    (script := folder / "ending.py").write_text(ENDING)
    ended = run_job(script, folder / "saved", fate, launcher=launcher)
    assert (ended.returncode == 0) == (fate == "exits"), ended.stderr
    assert ("No space left" in ended.stderr) == (fate == "fails")
    assert_same(px.load(folder / "saved"), [np.ones(2)] * 2 if fate == "exits" else 1)
