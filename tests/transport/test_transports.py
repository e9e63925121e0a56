"""A user's transport, and what is particular to torch's process groups."""

import dataclasses
import functools
import pickle
import random
import re
import textwrap
import time

import numpy as np
import pytest
import torch
from frameworks import FRAMEWORKS, assert_close, assert_same
from jobs import ROOT, run_job
from meshes import device_transport, on
from test_collectives import DTYPES, check
from test_reducer import WIDTH, network

import pxmap as px
from pxmap.collectives.flat_tree import FlatTree
from pxmap.collectives.reducer import GradReducer
from pxmap.mesh.group import Links, group_of
from pxmap.transport import process_groups


@functools.cache
def documented():
    """The transport in the manual."""
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/transports.md").read_text(), re.S)[-1]
    exec(code[: code.index("with px.Mesh")], names := {"__name__": __name__})
    return names["Sockets"]()


@dataclasses.dataclass(frozen=True)
class Broken:
    """It need not inherit from px.Transport."""

    reason: str = "the cable is out"

    def connect(self, index, size, share):
        def exchange(sends, recvs, timeout):
            raise TimeoutError(self.reason)

        return exchange


@pytest.mark.ranks(2, 3)
def test_the_documented_transport_runs_every_collective(ranks):
    with px.Mesh(dp=px.Axis(-1, transport=documented())) as mesh:
        assert group_of(mesh, ("dp",)).transport.name == "Sockets"
        check(mesh, "numpy", [((ranks, k, ranks), d) for d in DTYPES for k in (0, 3)])
        check(mesh, "numpy", [((ranks, 300_000, ranks), np.dtype("f4"))], slice(1), wait=False)


@pytest.mark.ranks(3)
def test_the_documented_transport_overlaps_gradients(fw):
    (params, loss), x = network(fw), fw.normal(0, 5, WIDTH)
    mesh = px.Mesh(dp=3, config=px.Config(transport=documented(), bucket_mb=0.001))
    for _ in range(2):
        assert_close(px.pmap(px.grad(loss), mesh=mesh)(params, x), fw.grad(loss, params, x))


@pytest.mark.ranks(2, 3, 4)
def test_a_slow_reader_of_the_window_is_never_overtaken(ranks):
    with on("shm") as mesh:
        link, me = group_of(mesh, ("dp",)).transport, mesh.rank
        alike, own = random.Random(0), random.Random(me)

        def values(call, writer, reader, count):
            return np.arange(count, dtype=np.int32) + 100 * call + 10 * writer + reader

        for n in range(60):
            kind = alike.choice(["swap", "exchange", "all_gather", "share"])
            count = alike.choice([1, 2000, link.piece_bytes // 4 if kind == "swap" else 300_001])
            readers = range(ranks) if kind in ("swap", "exchange") else [0] * ranks
            sends = [values(n, me, r, count) for r in readers]
            found = [np.empty_like(x) for x in sends]
            if kind == "swap":
                found = link.swap(sends)
            elif kind == "share":
                found = [np.frombuffer(x, np.int32) for x in link.share(sends[0].tobytes())]
            else:
                getattr(link, kind)(sends if kind == "exchange" else sends[0], found)
            time.sleep(own.choice([0, 0, 0.003]))  # the others go on to their next call
            assert_same(found, [values(n, r, readers[me], count) for r in range(ranks)])


def test_a_transport_is_part_of_a_mesh_s_description():
    mesh = px.Mesh(dp=px.Axis(2, transport=Broken()), config=px.Config(transport=Broken("b")))
    assert {pickle.loads(pickle.dumps(mesh))} == {mesh}
    with pytest.raises(px.PxmapError, match="JSON cannot hold the transport"):
        mesh.to_dict()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transport": Broken}, "an instance of a px.Transport"),
        ({"transport": dataclasses.make_dataclass("T", [], bases=(px.Transport,))()}, "frozen"),
        ({"compression": "fp8"}, "compression must be one of .*int8"),
        ({"strategy": "ring"}, "strategy must be one of .*reduce_scatter"),
        ({"overlap": "no"}, "True or False"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(px.PxmapError, match=message):
        px.Config(**options)


def test_a_transport_that_fails_ends_the_job(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        textwrap.dedent("""
            import pxmap as px

            class Broken:
                def connect(self, index, size, share):
                    return lambda sends, recvs, timeout: 1 / 0

            with px.Mesh(dp=px.Axis(2, transport=Broken())):
                px.psum(1, "dp")
        """)
    )
    job = run_job(script)
    assert job.returncode != 0
    assert 'Broken failed in psum along "dp": ZeroDivisionError' in job.stderr


@pytest.mark.ranks(2)
def test_nccl_without_a_gpu_is_an_error():
    if torch.cuda.is_available():
        pytest.skip("this machine has a GPU")
    mesh = px.Mesh(dp=2, config=px.Config(transport="nccl"))
    with mesh, pytest.raises(px.PxmapError, match=r"needs a CUDA GPU.*rank 0 lacks"):
        px.psum(1, "dp")
    with px.Mesh(dp=2):
        assert px.psum(1, "dp") == 2


@pytest.mark.ranks(2)
def test_tensors_never_visit_numpy():
    """On CUDA, such a visit would make the host wait for the device."""
    fw = FRAMEWORKS["torch"]
    grads = [fw.normal(i, 300) for i in range(4)] + [fw.normal(0, 9, dtype="bfloat16")]
    transport = device_transport()

    def work(compression):
        config = px.Config(transport=transport, bucket_mb=0.003, compression=compression)
        with px.Mesh(dp=2, config=config) as mesh:
            reducer = GradReducer(group_of(mesh, ("dp",)), FlatTree.of(grads).signature, work)
            for k in 4, 3, 1:
                reducer.add(k, grads[k])
            x = grads[0].reshape(2, -1)
            moved = [f(x, "dp") for f in (px.all_gather, px.psum_scatter, px.all_to_all, px.pmax)]
            return reducer.finish([grads[0], None, grads[2], None, None]), moved

    for compression in None, "bf16", "int8":
        work(compression)
        with pytest.MonkeyPatch.context() as patch:
            for name in "numpy", "item", "tolist", "cpu", "__bool__", "__array__":
                patch.setattr(torch.Tensor, name, None)
            sums, _ = work(compression)
        assert_close(sums, [2 * x for x in grads], 0.1 if compression else 0)


@pytest.mark.ranks(2)
def test_ranks_that_share_a_gpu_say_so_and_use_host_memory():
    with pytest.MonkeyPatch.context() as patch, on("gloo") as mesh:
        group = group_of(mesh, ("dp",))
        patch.setattr(group, "links", Links(group.ranks, "gloo", "dp", 50))
        patch.setattr(process_groups, "identity", lambda device: b"the only GPU")
        x = torch.ones(3, device="cpu")
        if mesh.rank == 0:
            with pytest.warns(UserWarning, match='host memory along "dp": ranks share a GPU'):
                total = px.psum(x, "dp")
        else:
            total = px.psum(x, "dp")
        assert_same(total, 2 * x)
        assert not group.ready(["cpu", "cpu"]).on_device


def test_under_torchrun_the_default_group_is_the_user_s_and_mpi_stays_out(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        textwrap.dedent("""
            import sys
            import torch
            import torch.distributed as dist
            import pxmap as px

            with px.Mesh(dp=2) as mesh:
                assert px.psum(torch.ones(1), "dp") == 2 and not dist.is_initialized()
                dist.init_process_group("gloo")
                dist.all_reduce(x := torch.ones(1))
                dist.destroy_process_group()
                assert px.psum(x, "dp") == 4 and "mpi4py" not in sys.modules
                assert not px.recv(0, "dp", 1 - mesh.rank, wait=False).done()  # left unfinished
            print("done")
        """)
    )
    job = run_job(script, launcher="torchrun", check=True, timeout=150)
    assert job.stdout.count("done") == 2
