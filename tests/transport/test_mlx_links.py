"""MLX's links, and MLX's own group. The core's tests run on the ring with `--launcher=ring`."""

import json
import os
import sys
import textwrap

import numpy as np
import pytest
from jobs import ROOT, job_command, open_mpi, run_command, run_job, side_by_side
from optional import mlx, mx, needs_mlx

import pxmap as px
from pxmap.errors import UsageError
from pxmap.launch.environment import rank_environment
from pxmap.launch.hosts import links_of, place, read_hostfile

pytestmark = needs_mlx


def write(folder, body):
    start = "import os, sys, time\nimport numpy as np\nimport pxmap as px\nimport mlx.core as mx\n"
    (script := folder / "job.py").write_text(start + textwrap.dedent(body))
    return script


def cables(size, steps):
    rows = [[(b - a) % size in steps for b in range(size)] for a in range(size)]
    return [[f"rdma_en{b}" if cable else None for b, cable in enumerate(row)] for row in rows]


def describe(folder, backend, devices):
    """Write a host file, and return the options of a job that can import the stand-in."""
    hosts = [{"ssh": "127.0.0.1", "ips": ["127.0.0.1"], "rdma": row} for row in devices]
    (folder / "hosts").write_text(json.dumps({"backend": backend, "hosts": hosts}))
    env = rank_environment(len(hosts), os.environ) | {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}
    return {"cwd": folder, "env": env, "timeout": 150}


@pytest.mark.slow
@side_by_side(
    ("ring", (), "ring"),
    ("jaccl", (1, 2, 3), "jaccl all_gather all_sum recv send"),
    ("jaccl-ring", (1, 3), "jaccl all_gather all_sum recv send"),
    ("nccl", (), "nccl all_gather all_sum"),
)
def test_everything_works_on_a_mesh_of_two_axes(folder, backend, steps, expected):
    options = describe(folder, backend, cables(4, steps))
    script = ROOT / "tests/scripts/mlx_links.py"
    job = run_job("--hostfile=hosts", script, backend, ranks=4, **options)
    assert (job.stdout, job.stderr) == (f"{expected}\n", "")


@side_by_side(("ring",), ("jaccl",), ("nccl",))
def test_a_script_runs_under_mlx_launch_with_any_backend(folder, backend):
    # On the ring, the script starts MLX's group before pxmap is there to know of it.
    start = "mx.distributed.init()" if backend == "ring" else "import simulated_mlx_links"
    body = f"""
        import mlx.core as mx
        {start}
        import pxmap as px
        from pxmap.mesh.group import group_of

        with px.Mesh(dp=2) as mesh:
            total = px.psum(mx.ones(2**19), "dp").sum().item()
            if mesh.rank == 0:
                print(total, group_of(mesh, ("dp",)).transport.name)
    """
    (folder / "job.py").write_text(textwrap.dedent(body))
    command = job_command("job.py", launcher="mlx")
    command.insert(command.index("--"), "--hostfile=hosts")
    job = run_command(command, **describe(folder, backend, cables(2, (1,))))
    assert (job.stdout, job.stderr) == (f"1048576.0 {backend}\n", "")


# Rank 2 is no neighbour of rank 0, which alone prints what it hears.
FAULTY = """
    from pxmap.errors import RankError
    from pxmap.transport.mlx_transport import MlxTransport

    def call(*args, call=MlxTransport._call):
        if mesh.rank == 2:
            {inside}
        return call(*args)

    MlxTransport._call = call
    with px.Mesh(dp=4):
        px.barrier()
    with px.Mesh(dp=4, config=px.Config(timeout={timeout})) as mesh:
        if mesh.rank == 2:
            {before}
        try:
            px.all_gather(np.ones(2**17), "dp")
        except RankError as error:
            if mesh.rank == 0:
                print(error)
                os._exit(1)
            time.sleep(100)
"""


@side_by_side(
    ("pass", "os._exit(0)", 100, "rank 2 died or lost its link while rank 0 was waiting"),
    ("sys.exit()", "pass", 100, "rank 2 exited while rank 0 was waiting for it in all_gather"),
    ("pass", "time.sleep(100)", 1, 'rank 2 did not reach all_gather along "dp" within 1 s'),
)
def test_a_far_rank_is_named_before_and_inside_a_call_of_mlx(folder, before, inside, limit, text):
    script = write(folder, FAULTY.format(before=before, inside=inside, timeout=limit))
    job = run_job(script, ranks=4, launcher="ring")
    assert text in job.stdout, job.stderr


def test_mlx_reports_a_gather_that_a_peer_left(tmp_path):
    """pxmap relies on it: otherwise the rank would go on with bytes that never came."""
    body = """
        if mx.distributed.init().rank() == 0:
            mx.eval(mx.distributed.all_gather(mx.ones(2**18)))
    """
    job = run_job(write(tmp_path, body))
    assert job.returncode == 1
    assert "connection to a peer was lost" in job.stderr


@side_by_side(
    (
        "if px.Mesh(dp=2).rank == 0: mx.distributed.init()",
        "rank 1 exited while rank 0 was waiting for it in mx.distributed.init.",
    ),
    ('mx.distributed.init(backend="nccl")', "finds 1 of the job's 2 ranks, so each would train"),
)
def test_mlxs_own_group_is_whole_or_refused(folder, body, message):
    job = run_job(write(folder, body))
    assert job.returncode == 1
    assert message in job.stderr


@side_by_side(("pxmap", "libmpi.so.40"), ("sys", "libmpi.so.40"), ("pxmap", "absent"))
def test_mlxs_own_group_under_open_mpi_is_whole_and_ends_cleanly(folder, first, library):
    body = f"""
        import os, {first}
        os.environ["MLX_MPI_LIBNAME"] = "{open_mpi().parent / "lib" / library}"
        import mlx.core as mx
        group = mx.distributed.init()
        import pxmap as px

        def step(x):
            return px.psum(x.sum(), "dp")

        print(group.size(), px.pmap(step)(mx.ones(4)).item())
    """
    (folder / "job.py").write_text(textwrap.dedent(body))
    assert run_job(folder / "job.py", launcher="openmpi", check=True).stdout == "2 4.0\n" * 2


def test_a_ring_is_opened_only_on_demand_and_only_on_loopback(tmp_path):
    body = """
        import psutil, subprocess

        def addresses():
            return sorted({x.laddr.ip for x in psutil.Process().net_connections()})

        with px.Mesh(dp=2):
            px.psum(mx.ones(3), "dp")
        before, total = addresses(), mx.distributed.all_sum(mx.array(1)).item()
        alone = "import pxmap, mlx.core as mx; print(mx.distributed.init().size())"
        child = subprocess.check_output([sys.executable, "-c", alone], text=True).strip()
        print(before, total, addresses(), child)
    """
    pytest.importorskip("psutil")
    assert run_job(write(tmp_path, body), check=True).stdout == "[] 2 ['127.0.0.1'] 1\n" * 2


@pytest.mark.ranks(2)
def test_mlx_lms_trainer_trains_one_model(tmp_path):
    from mlx_lm.models.llama import Model, ModelArgs
    from mlx_lm.tuner.trainer import TrainingArgs, default_loss, train

    def build():
        mx.random.seed(0)
        return Model(ModelArgs("llama", 16, 1, 32, 2, 1e-5, 40))

    rows, model, alone = np.arange(1, 33).reshape(4, 8), build(), build()
    args = TrainingArgs(batch_size=4, iters=1, adapter_file=str(tmp_path / "adapter.safetensors"))
    mx.disable_compile()  # a C++ compiler would take many seconds
    try:
        train(model, mlx.optimizers.SGD(0.1), [(row.tolist(), 0) for row in rows], args=args)
    finally:
        mx.enable_compile()
    assert mx.distributed.init().rank() == px.Mesh(dp=2).rank
    batch = mx.array(np.pad(rows, [(0, 0), (0, 25)])), mx.array([[0, 8]] * 4)
    grads = mlx.nn.value_and_grad(alone, default_loss)(alone, *batch)[1]
    mlx.optimizers.SGD(0.1).update(alone, grads)
    found, expected = (dict(mlx.utils.tree_flatten(x.parameters())) for x in (model, alone))
    assert all(mx.allclose(found[name], expected[name], atol=1e-6) for name in expected)


def links(tmp_path, entries, ranks=None, **keys):
    (tmp_path / "hosts").write_text(json.dumps({"hosts": entries} | keys))
    return links_of(place(read_hostfile(str(tmp_path / "hosts"))[0], ranks))


def test_a_host_files_addresses_make_a_ring(tmp_path, capfd):
    a, b = {"ssh": "a", "ips": ["10.0.0.1", "10.0.1.1"]}, {"ssh": "b", "ips": ["10.0.0.2"]}
    ring = links(tmp_path, [a, b, a])
    assert [[ip for ip, _ in ring.listeners(r)] for r in range(3)] == [
        ["10.0.0.1"],
        ["10.0.0.1"],
        ["10.0.0.2"],
    ]
    assert (ring.backend, len({x for [x] in ring.addresses})) == ("ring", 3)
    assert links(tmp_path, [a, b], ranks=4).size == 4
    assert links(tmp_path, [a, a]) is links(tmp_path, [a, b], backend="mpi") is None
    assert capfd.readouterr().err == ""
    assert links(tmp_path, [a, {"ssh": "b"}]) is None
    assert 'b has no "ips", so MPI connects the ranks' in capfd.readouterr().err


def test_a_host_files_devices_make_jaccl(tmp_path):
    entries = [{"ssh": f"mac{r}", "rdma": row} for r, row in enumerate(cables(4, (1, 3)))]
    entries[0]["ips"] = ["10.0.0.1"]
    ring = links(tmp_path, entries)
    assert (ring.backend, ring.rdma) == ("jaccl", cables(4, (1, 3)))
    assert [ring.can_send(0, r) for r in (1, 2, 3)] == [True, False, True]
    assert links(tmp_path, entries, ranks=2).rdma == [[None, "rdma_en1"], ["rdma_en0", None]]
    with pytest.raises(UsageError, match=r"no device from rank 0 \(mac0\) to rank 2 \(mac2\)"):
        links(tmp_path, entries, ranks=3)


@pytest.mark.parametrize(
    ("entry", "keys", "message"),
    [
        ({"ips": "10.0.0.1"}, {}, 'host 1: "ips" is a list of IPv4 addresses, not "10.0.0.1"'),
        ({"ips": ["fe80::1"]}, {}, '"ips" is a list of IPv4'),
        ({"rdma": [3]}, {}, '"rdma" lists devices or null'),
        ({}, {"backend": "rong"}, "the backend 'rong' is not one of"),
    ],
)
def test_bad_links_are_explained(tmp_path, entry, keys, message):
    with pytest.raises(UsageError, match=message):
        links(tmp_path, [{"ssh": "a"} | entry], **keys)


def test_data_takes_the_cable_that_ips_names_and_not_the_network_of_ssh(hosts, tmp_path):
    cable = "10.78.0.1", "10.78.0.2"
    pair = f"ip link add tb type veth peer name tb netns {hosts._pids[1]}"
    run_command(hosts.on(0, *pair.split()), check=True)
    for host, address in enumerate(cable):
        setup = f"ip addr add {address}/24 dev tb && ip link set tb up"
        run_command(hosts.on(host, "sh", "-c", setup), check=True)
    body = """
        with px.Mesh(dp=2):
            total = px.psum(np.ones(2**19), "dp")[0], px.psum(np.ones(2**16), "dp")[0]
        print(*total, mx.distributed.all_sum(mx.ones(2**19))[0].item())
    """
    env = hosts.env | {"PATH": f"{hosts.shell.parent}:{os.environ['PATH']}"}
    run = [sys.executable, "-m", "pxmap", "run", "--hostfile=hosts", write(tmp_path, body)]
    for ips in [[x] for x in cable], [[], []]:  # without them, MLX's ring still finds its way
        entries = [{"ssh": name, "ips": x} for name, x in zip(hosts.addresses, ips, strict=True)]
        (tmp_path / "hosts").write_text(json.dumps(entries))
        before = hosts.sent()[0]
        job = run_command(hosts.on(0, *run), env=env, cwd=tmp_path, check=True)
        assert job.stdout == "2.0 2.0 2.0\n" * 2
        assert (hosts.sent()[0] - before < 2**18) == bool(ips[0])
