"""Failures inside an accelerator's library, with `simulated_nccl.py` in NCCL's place."""

import os
import textwrap

import pytest
import torch
from jobs import ROOT, run_job, side_by_side

import pxmap as px
from pxmap.errors import UsageError
from pxmap.mesh.group import group_of

on_two_gpus = pytest.mark.ranks(2, simulated=True, timeout=20)
# As a gradient's buckets do, `bucket` enters the library with no handshake before it.
START = """
import sys, time, simulated_nccl, torch, pxmap as px
from pxmap.errors import RankError
from pxmap.mesh.group import group_of
from pxmap.transport.reduction import Reduction

def bucket(timeout, start=True):
    group = group_of(px.Mesh(dp=2, config=px.Config(timeout=timeout)), ("dp",))
    link, x = group.ready(["sim:0"] * 2), torch.ones(3).to("sim")
    if start:
        group.run("gradient", 12, lambda: link.all_reduce(x, x, Reduction(any_order=True)))
    return x

rank = px.Mesh(dp=2).rank
"""
EXITS = """
    bucket(600).cpu()
    rank and sys.exit()
    print("read", bucket(600).cpu())
"""
STALLS = """
    bucket(600).cpu()
    rank and time.sleep(100)
    try:
        print("read", bucket(1).cpu())
    except RankError as error:
        sys.exit(f"caught {type(error).__name__}: {error}")
"""
NEVER_CONNECTS = """
    bucket(600, start=False)
    rank and time.sleep(100)
    print("read", bucket(1).cpu())
"""
DEADLOCKS_IN_BACKWARD = """
    def hook(grad):
        try:
            px.psum(1, "dp")
        except RankError as error:  # the simulated device cannot pass it on
            print(error, file=sys.stderr)

    with px.Mesh(dp=2):
        px.barrier()
        w = torch.ones(1).to("sim").requires_grad_()
        w.register_hook(hook)
        px.recv(0, "dp", 0) if rank else (w * 2).sum().backward()
    sys.exit(1)
"""
IN_GRADIENT = 'gradient along "dp"'


@pytest.mark.slow
@side_by_side(
    (EXITS, f"RankError: rank 1 exited while rank 0 was waiting for it in {IN_GRADIENT}"),
    (STALLS, f"caught RankError: rank 1 did not reach {IN_GRADIENT} within 1 s"),
    (NEVER_CONNECTS, f"RankError: rank 1 did not reach {IN_GRADIENT} within 1 s"),
    (DEADLOCKS_IN_BACKWARD, 'rank 0 waits for rank 1 in psum along "dp"'),
)
def test_a_failure_on_the_device_is_named_before_its_results_are_read(folder, body, message):
    (folder / "job.py").write_text(START + textwrap.dedent(body))
    path = os.pathsep.join([str(ROOT / "tests"), str(ROOT)])
    job = run_job(folder / "job.py", env={"PYTHONPATH": path}, timeout=100)
    assert message in job.stderr
    assert job.returncode == 1
    assert "read" not in job.stdout


def sum_on_the_device():
    with px.Mesh(dp=2) as mesh:
        assert px.psum(torch.ones(1).to("sim"), "dp").item() == 2
        return group_of(mesh, ("dp",)).ready(["sim:0"] * 2)


@on_two_gpus
def test_the_library_stays_on_loopback_and_leaves_failures_to_pxmap():
    import simulated_nccl  # noqa: F401

    group = sum_on_the_device().group
    assert os.environ["NCCL_SOCKET_IFNAME"] == "lo"
    assert (group.on_error, group.timeout.days) == ("0", 365)
    assert "TORCH_NCCL_ASYNC_ERROR_HANDLING" not in os.environ  # the user's groups keep torch's way


@on_two_gpus
def test_gpus_that_are_hidden_from_each_other_get_a_remedy():
    import simulated_nccl

    def refuse(*_):
        raise RuntimeError("NCCL error. Last error:\nCuda failure 101 'invalid device ordinal'")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(simulated_nccl.ProcessGroup, "alltoall_base", refuse)
        with pytest.raises(UsageError, match="use --gpus-per-node, or --gpu-bind=none"):
            sum_on_the_device()


@on_two_gpus
def test_ranks_on_one_card_use_the_library_only_if_their_host_ids_differ():
    import simulated_nccl  # noqa: F401

    with px.Mesh(dp=2) as mesh, pytest.MonkeyPatch.context() as patch:
        group = group_of(mesh, ("dp",))
        patch.setenv("NCCL_HOSTID", f"host {mesh.rank}")  # the simulated ranks then share a card
        assert group.ready(["sim:0"] * 2, "two hosts").name == "nccl"
        patch.setenv("NCCL_HOSTID", "one host")
        patch.setattr(group.links, "_warn", lambda *said: warned.append(said))
        warned = []
        assert not group.ready(["sim:0"] * 2, "one host").on_device
        assert warned == [("host memory", "ranks share a GPU, which NCCL does not allow")]
