"""macOS by imitation: the checks of `make test-mac`, and a job across unlike hosts."""

import dataclasses
import json
import os
import site
import sys
import tomllib
import types
import venv
from pathlib import Path

import mac_report
import numpy as np
import pytest
import torch
from frameworks import assert_same
from jobs import ROOT, behind_a_vpn, run_command
from test_distributed import sgd, squares, step

import pxmap as px
from pxmap.cli import doctor, speeds
from pxmap.collectives import rounding
from pxmap.errors import MismatchError, UsageError
from pxmap.launch import sites
from pxmap.launch.hosts import Entry, Host, links_of, read_hostfile
from pxmap.mesh import cores

IMITATION = Path(__file__).with_name("imitation")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a Mac has `make test-mac`")


@pytest.fixture
def like_a_mac(monkeypatch):
    pytest.importorskip("mlx.core")
    monkeypatch.setenv("PYTHONPATH", f"{IMITATION}{os.pathsep}{ROOT}")


def assert_passed(launcher, names):
    lines = list(mac_report.run(launcher, names))
    assert [line.split()[0] for line in lines] == ["ok"] * len(names), "\n".join(lines)
    return "\n".join(lines)


def test_a_job_on_a_mac_whose_own_address_is_unreachable(like_a_mac):
    launcher = [*behind_a_vpn(), *mac_report.PXMAP, "run", "-n", "2"]
    assert "(0 on loopback)" not in assert_passed(launcher, mac_report.ONE_MAC)  # libfabric listens


def test_the_pool_on_a_mac(like_a_mac):
    assert_passed([sys.executable], ["pool"])


def test_a_report_fits_the_pipes_of_a_mac(like_a_mac):
    code = "from pxmap.launch.watchdog import Reporter; Reporter(1, 9999).text('\\U0001f34e' * 400)"
    lines = run_command([sys.executable, "-c", code], check=True).stdout.splitlines(keepends=True)
    assert 400 < max(map(len, lines)) <= 512


def test_sigusr1_arrives_although_a_mac_gives_it_another_number():
    code = """
import os, signal
from pxmap.launch import watchdog
signal.pthread_sigmask(signal.SIG_SETMASK, [30, *watchdog.JOB_SIGNALS])
watchdog.fork_with_lifeline(30)
os.kill(os.getppid(), 30)
print(signal.sigwait(watchdog.JOB_SIGNALS).name, flush=True)
"""
    assert run_command([sys.executable, "-c", code]).stdout == "SIGUSR1\n"


@pytest.mark.ranks(2)
def test_unlike_hardware_may_round_differently_and_no_more(fw, tmp_path):
    def train_and_save(error):
        fw.seed(0)
        model = fw.nn.Linear(40, 40, bias=False)
        optimizer = px.distributed(sgd(fw, model))
        for seed in range(3):
            step(fw, model, optimizer, squares(fw.normal(seed, 4, 40)))
            if fw.name == "mlx":
                model.weight = model.weight * (1 + error * mesh.rank)
            else:
                model.weight.data *= 1 + error * mesh.rank
        px.save(tmp_path / "saved", weights := [model.weight])
        return weights

    with px.Mesh(dp=2) as mesh, pytest.MonkeyPatch.context() as patch:
        with pytest.raises(MismatchError, match="differs between rank 0 and rank 1"):
            train_and_save(3e-7)
        patch.setattr(rounding, "hardware", lambda device: f"chip {mesh.rank}")
        first = px.broadcast(train_and_save(3e-7), "dp")
        assert_same(px.load(tmp_path / "saved"), first)
        with pytest.raises(MismatchError, match="differs between rank 0 and rank 1"):
            train_and_save(0.01)
        one_entry = fw.array(np.where(np.arange(10**4) == 777, mesh.rank, 0.5))
        with pytest.raises(MismatchError, match="differs between rank 0 and rank 1"):
            px.pmap(lambda x: x, out_axes=0)(one_entry)
        with pytest.raises(MismatchError, match="differs between rank 0 and rank 1"):
            px.save(tmp_path / "saved", [one_entry])


def test_the_report_names_a_failure_and_goes_on():
    code = "import sys; sys.exit('broken') if sys.argv[2] == 'a' else print('b: ok')"
    lines = mac_report.run([sys.executable, "-c", code], ["a", "b"])
    assert list(lines) == ["FAILED   a\n    broken", "ok"]


def test_only_performance_cores_count(monkeypatch):
    facts = {"hw.perflevel0.physicalcpu": b"\6\0\0\0", "machdep.cpu.brand_string": b"Apple M2\0"}
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.setattr(cores, "_sysctl", facts.get)
    assert (cores.usable_cores(), cores.processor()) == (6, "Apple M2")


@pytest.mark.ranks(2)
def test_ranks_draw_apart_from_the_generator_of_mps():
    generator = torch.Generator().manual_seed(0)
    mps = types.SimpleNamespace(
        is_available=lambda: True,  # it has no `is_initialized`
        get_rng_state=generator.get_state,
        set_rng_state=generator.set_state,
        manual_seed=generator.manual_seed,
        generator=generator,
    )
    draw = px.pmap(lambda x: x * torch.rand(1, generator=mps.generator), out_axes=0)
    with px.Mesh(dp=2), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mps"))
        patch.setattr(torch.accelerator, "device_count", lambda: 0)
        patch.setattr(torch, "get_device_module", lambda kind: mps)
        drawn = torch.cat([draw(torch.ones(2)), draw(torch.ones(2))])
    assert len(set(drawn.tolist())) == 4


def executable(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def install_at(prefix, start_up):
    """An environment with this one's packages, and an MPICH that has only libfabric."""
    venv.create(prefix, symlinks=True)
    (packages,) = prefix.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(
        "\n".join([start_up, str(ROOT), *site.getsitepackages()])
    )
    for library in Path(sys.prefix).glob("lib/*mpi*"):
        (prefix / "lib" / library.name).symlink_to(library)
    own = sites.this_site()
    for name in sites.HYDRA, "hydra_pmi_proxy":
        (prefix / "bin" / name).symlink_to(Path(own.mpiexec).with_name(name))
    executable(prefix / "bin/mpichversion", f"echo 'Version: {own.mpich} Device: ch4:ofi'")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start_up", "transport"),
    [(str(IMITATION), "ring"), ("import os; os.environ['MPIR_CVAR_CH4_NETMOD'] = 'ofi'", "mpi")],
    ids=["a Mac", "Linux with libfabric"],
)
def test_mlx_on_one_host_and_torch_on_another_train_one_model(hosts, tmp_path, start_up, transport):
    here, home = tmp_path / "here", tmp_path / "a home"
    install_at(home / "env", start_up)
    script = f"""
import os, sys
sys.path.append({str(IMITATION.parent)!r})
import mac_checks, pxmap as px
mac_checks.mixed()
px.save(os.path.abspath("saved"), [mac_checks.IDS])
assert (px.load(os.path.abspath("saved"))[0] == mac_checks.IDS).all()
facts = [sys.prefix, os.getcwd(), os.environ["HOME"], os.environ["DATA"], os.getenv("LD_OURS")]
print(repr([px.Mesh(dp=2).rank, *facts, mac_checks.collectives()]))
"""
    for folder in here, home / "it's":
        folder.mkdir()
        (folder / "train.py").write_text(script)
    login = f'unset LD_OURS; HOME="{home}" exec {hosts.shell} "$@"'
    executable(tmp_path / "bin" / "ssh", login)
    far = {"ssh": hosts.addresses[1], "python": "~/env/bin/python", "folder": "~/it's"}
    (here / "hosts.json").write_text(json.dumps([far, {"ssh": hosts.addresses[0]}]))
    command = hosts.on(0, *mac_report.PXMAP, "run", "--hostfile", "hosts.json", here / "train.py")
    env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "DATA": here / "data", "LD_OURS": "1"}
    before = hosts.sent()
    job = run_command(command, cwd=here, env=env, check=True, timeout=120)
    note = f'transport "{transport}"'
    assert sorted(map(eval, job.stdout.splitlines())) == [
        [0, f"{home}/env", f"{home}/it's", str(home), f"{home}/it's/data", None, note],
        [1, sys.prefix, str(here), os.environ["HOME"], f"{here}/data", "1", note],
    ]
    assert all(new - old > 2**20 for old, new in zip(before, hosts.sent(), strict=True))


@pytest.fixture
def ask(tmp_path, monkeypatch):
    """Asks a host whose home is `far`, from a project in `near` that has an environment in it."""
    executable(tmp_path / "bin" / "ssh", f"HOME={tmp_path}/far exec sh")
    (tmp_path / "far").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path / "near"))
    monkeypatch.setattr(sites, "is_local", lambda host: False)
    paths = {"folder": f"{tmp_path}/near/p", "python": f"{tmp_path}/near/p/.venv/bin/python"}
    here = dataclasses.replace(sites.this_site(), **paths)
    return lambda **given: sites._ask(Host("box", **given), here, os.environ)


def test_paths_are_found_under_another_home_or_the_error_names_them(ask, tmp_path):
    with pytest.raises(UsageError, match=r"box has no folder \S+/near/p or ~/p\..*folder=PATH"):
        ask()
    (tmp_path / "far/p").mkdir()
    with pytest.raises(UsageError, match=r"has no Python at \./\.venv/bin/python or.*python=PATH"):
        ask()
    with pytest.raises(UsageError, match="has no Python at"):
        ask(python="$(touch ran)")
    assert not (tmp_path / "far/p/ran").exists()
    executable(tmp_path / "far/broken", "echo No module named pxmap >&2; exit 1")
    with pytest.raises(UsageError, match=r"cannot run pxmap \(No module named pxmap\)"):
        ask(python="~/broken")
    install_at(tmp_path / "far/p/.venv", "")
    found = ask()
    assert (found.folder, found.python) == (f"{tmp_path}/far/p", f"{found.folder}/.venv/bin/python")


@pytest.fixture
def survey(monkeypatch):
    """Of hosts that differ from this one as given. Host n has Wi-Fi, and a cable at 10.0.0.n."""

    def make(changes, entries=((), ())):
        def answer(host, here, env):
            interfaces = {f"192.168.0.{host.name}": "en0", f"10.0.0.{host.name}": "bridge0"}
            return dataclasses.replace(here, interfaces=interfaces, **changes[int(host.name)])

        monkeypatch.setattr(sites, "_ask", answer)
        monkeypatch.setattr(sites, "is_local", lambda host: False)
        monkeypatch.setattr(sites, "address_of", lambda host: f"192.168.0.{host.name}")
        return sites.Survey([Host(str(n), entries=x) for n, x in enumerate(entries)], {})

    return make


def test_the_network_is_the_one_that_the_host_file_names(survey):
    mac = {"system": "Darwin", "layer": "ofi"}
    cables = [(Entry(n, "mpi", [f"10.0.0.{n}"], []),) for n in range(2)]
    assert survey([mac, mac]).changes(0, {})["FI_SOCKETS_IFACE"] == "en0"
    assert survey([mac, mac], cables).changes(1, {})["FI_SOCKETS_IFACE"] == "bridge0"
    assert "FI_SOCKETS_IFACE" not in survey([mac, mac]).changes(0, {"FI_SOCKETS_IFACE": "en5"})
    assert survey([{}, {}]).changes(0, {"HOME": "/elsewhere"}) == {}
    links = links_of(survey([mac, {}], [(Entry(0, "", ["10.0.0.0"], []),), ()]).hosts)
    assert [x.split(":")[0] for (x,) in links.addresses] == ["10.0.0.0", "192.168.0.1"]
    with pytest.raises(UsageError, match='only the "ring" backend joins a Mac and a Linux host'):
        survey([mac, {}], cables)
    with pytest.raises(UsageError, match=r"1 has MPICH 4\.3\.0, but.*pip install mpich=="):
        survey([{}, {"mpich": "4.3.0"}])


def test_host_files_give_paths(tmp_path):
    def read(text):
        (tmp_path / "hosts").write_text(text)
        return read_hostfile(str(tmp_path / "hosts"))[0]

    expected = [Host("box", python="/Env/python", folder="~/p")]
    assert read("box python=/Env/python folder=~/p") == expected
    assert read('[{"ssh": "box", "python": "/Env/python", "folder": "~/p"}]') == expected
    for text, message in [
        ("a python=", '"python" is a path'),
        ('[{"ssh": "a", "folder": 3}]', '"folder" is a path'),
        ("a folder=x\na folder=y", "two different folders"),
    ]:
        with pytest.raises(UsageError, match=message):
            read(text)


@pytest.mark.ranks(2)
def test_doctor_measures_each_rank_and_suggests_shares():
    if facts := speeds.measure():  # on rank 0
        assert all(own["gflops"] > 0 < own["gib"] for own in facts["ranks"])
        facts["ranks"][0] |= {"device": "mlx", "gflops": 4000}
        facts["ranks"][1] |= {"device": "cuda", "gflops": 20500}
        *ranks, _, shares = doctor.check_speeds(facts, [Host("mac"), Host("box")])
        assert [finding.text.split(":")[0] for finding in ranks] == ["mac", "box"]
        assert eval(shares.remedy) == px.Mesh(dp=px.Axis(["mlx", "cuda"], shares=(1, 5)))


# pip's --platform chooses wheels, but leaves the markers those of the machine that it runs on.
PIP_ON_A_MAC = """
import runpy
from pip._vendor.packaging import markers
mac = {"sys_platform": "darwin", "platform_system": "Darwin", "platform_machine": "arm64"}
markers.default_environment = (markers.default_environment() | mac).copy
runpy.run_module("pip", run_name="__main__")
"""


@pytest.mark.slow
def test_pip_resolves_the_package_for_macos_on_arm(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    options = ["--dry-run", "--ignore-installed", "--target", tmp_path, "--only-binary=:all:"]
    options += ["--platform", "macosx_14_0_arm64", "--retries=0", "--report=-", "--quiet"]
    needs = [*project["dependencies"], *extras["mlx"], *extras["torch"]]
    job = run_command(
        [sys.executable, "-c", PIP_ON_A_MAC, "install", *options, *needs], timeout=200
    )
    if f"{needs[0]} (from versions: none)" in job.stderr:
        pytest.skip("needs a package index")
    assert job.returncode == 0, job.stderr
    wheels = {x["metadata"]["name"]: x["download_info"] for x in json.loads(job.stdout)["install"]}
    assert all("arm64" in wheels[name]["url"] for name in ("mpich", "mlx-metal", "torch"))
