"""Check this installation, run a real sum, and give the remedy for each problem."""

import argparse
import importlib.util
import json
import os
import pickle
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import pxmap as px
from pxmap import backends
from pxmap.cli import speeds
from pxmap.cli.run import add_placement, placement, run_on
from pxmap.errors import UsageError
from pxmap.launch.blas import NONE_FOUND, load_fast_blas, mlx_needs_blas
from pxmap.launch.environment import THREAD_VARIABLES
from pxmap.launch.hosts import Host, is_here
from pxmap.launch.starting import GFORKER, portless_command
from pxmap.mesh.cores import processor, usable_cores
from pxmap.mesh.group import group_of
from pxmap.mesh.job import has_mpi
from pxmap.transport import shared_files

OK, NOTE, PROBLEM = "ok", "note", "problem"
_PROBE_SECONDS = 120
_PIP = f"{sys.executable} -m pip install"


class Finding(NamedTuple):
    topic: str
    status: str
    text: str
    remedy: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_placement(parser)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def main(options: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    try:
        hosts, settings = placement(options, default_ranks=2)
    except UsageError as error:
        parser.error(str(error))
    job, across_hosts = (hosts, settings), not all(map(is_here, hosts))
    with ThreadPoolExecutor() as threads:
        probes = {x: threads.submit(probe, x) for x in _FRAMEWORKS if importlib.util.find_spec(x)}
        summed = threads.submit(probe, "ranks", job)
    probed = {name: future.result() for name, future in probes.items()}
    findings = [
        *check_python(),
        *check_frameworks(probed),
        *check_launcher(),
        *check_shared_memory(Path("/dev/shm")),
        *check_sum(summed.result(), across_hosts),
    ]
    if isinstance(torch := probed.get("torch"), dict) and len(torch["devices"]) > 1:
        findings.append(check_gpu_sum(probe("gpus", job)))
    if across_hosts and isinstance(summed.result(), dict):
        findings += check_speeds(probe("speeds", job), hosts)
    if options.json:
        print(json.dumps([finding._asdict() for finding in findings], indent=2))
    else:
        show(findings)
    return int(any(finding.status == PROBLEM for finding in findings))


def probe(name: str, job: tuple[list[Host], dict[str, str]] | None = None) -> dict[str, Any] | str:
    """The facts that `probe_<name>` found, or what went wrong. `job` has hosts and variables.

    It runs in a process of its own, since a broken library may crash or hang.
    """
    # The hosts go as they were read, since a host file may be a pipe.
    command = [sys.executable, "-m", __name__, name, *(["on hosts"] if job else [])]
    try:
        done = subprocess.run(
            command,
            input=pickle.dumps(job).hex(),
            capture_output=True,
            errors="replace",
            timeout=_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"no answer within {_PROBE_SECONDS} s"
    answers = [line for line in done.stdout.splitlines() if line.startswith("{")]
    if done.returncode == 0 and answers:
        return json.loads(answers[-1])
    unindented = [line for line in done.stderr.splitlines() if line[:1].strip()]
    lines = [line for line in unindented if not line.startswith(("Traceback", "usage:"))]
    return "\n".join(lines[-4:]) or f"it ended with status {done.returncode}"


def check_python() -> Iterator[Finding]:
    version = next((wheel.version for wheel in metadata.distributions(name="pxmap")), "(source)")
    system = f"Python {platform.python_version()}, {processor()}"
    yield Finding("pxmap", OK, f"{version} on {system}")
    cores, chosen = usable_cores(), [name for name in THREAD_VARIABLES if os.environ.get(name)]
    count = os.environ[chosen[0]] if chosen else ""
    if count.isdecimal() and int(count) * 2 > max(cores, 2):
        remedy = f"Unset {chosen[0]}, and `pxmap run` divides the cores among the ranks."
        text = f"{cores} usable, but {chosen[0]} gives every rank {count} threads"
        yield Finding("cores", NOTE, text, remedy)
    else:
        yield Finding("cores", OK, f"{cores} usable")


def check_frameworks(probed: dict[str, dict[str, Any] | str]) -> Iterator[Finding]:
    for name, (package, oldest, check) in _FRAMEWORKS.items():
        facts = probed.get(name)
        if facts is None:
            remedy = f"To use it: {_PIP} {package}"
            yield Finding(name, NOTE if probed else PROBLEM, "not installed", remedy)
        elif isinstance(facts, str):
            remedy = f"Install it again: {_PIP} --force-reinstall {package}"
            yield Finding(name, PROBLEM, f"does not load: {facts}", remedy)
        elif tuple(map(int, re.findall(r"\d+", facts["version"])[:2])) < oldest:
            text = f"{facts['version']} is older than {oldest[0]}.{oldest[1]}"
            yield Finding(name, PROBLEM, text, f"{_PIP} --upgrade {package}")
        else:
            yield Finding(name, OK, f"{facts['version']}; devices: {', '.join(facts['devices'])}")
            yield from check(facts)


def _check_torch(facts: dict[str, Any]) -> Iterator[Finding]:
    if not facts["gpus"] and shutil.which("nvidia-smi"):
        remedy = "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, and install a CUDA build of torch."
        yield Finding("CUDA", NOTE, "NVIDIA's driver is installed, but torch sees no GPU", remedy)
    elif facts["gpus"] and not facts["nccl"]:
        text = "this torch lacks NCCL, so gradients travel through host memory"
        yield Finding("NCCL", NOTE, text, "Install one of torch's own Linux wheels.")
    elif facts["gpus"]:
        yield Finding("NCCL", OK, "available")
    if not facts["gloo"]:
        text = "this torch lacks Gloo, so torchrun cannot start a job"
        yield Finding("Gloo", NOTE, text, "Start jobs with `pxmap run`.")


def _check_blas(facts: dict[str, Any]) -> Iterator[Finding]:
    if facts["needs_blas"] and not facts["blas"]:
        text, _, remedy = NONE_FOUND.partition(". ")
        yield Finding("BLAS", PROBLEM, text, f"{remedy}.")
    else:
        library = os.path.basename(facts["blas"]) if facts["blas"] else "its own"
        yield Finding("BLAS", OK, f"MLX multiplies matrices with {library}")


#: For each framework: what to install, the oldest version that works, and its own checks.
_FRAMEWORKS = {
    "torch": ("torch", (2, 11), _check_torch),
    "mlx": ("'mlx[cpu]'" if sys.platform == "linux" else "mlx", (0, 32), _check_blas),
}


def check_launcher() -> Iterator[Finding]:
    try:
        launcher = portless_command(2, [])[0]
    except FileNotFoundError as error:
        text, _, remedy = str(error).partition(". Install")
        yield Finding("launcher", PROBLEM, text, f"Install{remedy}")
        return
    if os.path.basename(launcher) == GFORKER:
        yield Finding("launcher", OK, launcher)
    else:
        text = f"{launcher} listens on every interface while a job runs"
        yield Finding("launcher", NOTE, text, f"MPICH's wheel has one that does not: {_PIP} mpich")


def check_shared_memory(folder: Path) -> Iterator[Finding]:
    if not folder.is_dir():
        yield Finding("shared memory", OK, "managed by the system")
        return
    if not os.access(folder, os.W_OK):
        remedy = f"Mount it for writing, with mode 1777: chmod 1777 {folder}"
        yield Finding("shared memory", PROBLEM, f"{folder} is not writable", remedy)
        return
    usage = shutil.disk_usage(folder)
    text = f"{usage.free / 2**20:,.0f} MiB free in {folder}"
    if usage.total and usage.free < 2 * shared_files.QUEUE_BYTES:
        remedy = f"MPI cannot start. Remove files from {folder}. With Docker, pass --shm-size=1g."
        yield Finding("shared memory", PROBLEM, f"only {text}", remedy)
    elif usage.total and usage.free < 256 * 2**20:
        remedy = "Many ranks may fall back to slower plain MPI. With Docker, pass --shm-size=1g."
        yield Finding("shared memory", NOTE, f"only {text}", remedy)
    else:
        yield Finding("shared memory", OK, text if usage.total else f"{folder} has no limit")
    if stale := _stale_files(folder):
        text = f"{len(stale)} file(s) in {folder} were left by killed MPI jobs"
        yield Finding("shared memory", NOTE, text, f"rm {' '.join(stale)}")


def _stale_files(folder: Path) -> list[str]:
    """This user's MPICH files that no process has mapped."""
    own = set()
    for file in folder.glob("mpich_*"):
        try:
            if re.fullmatch(r"\w+", file.name) and file.stat().st_uid == os.getuid():
                own.add(f"/{file.name}")
        except OSError:  # its job has just removed it
            continue
    for process in Path("/proc").glob("[0-9]*") if own else ():
        own -= shared_files.mapped_by(int(process.name))
    return [f"{folder}{name}" for name in sorted(own)]


def check_sum(facts: dict[str, Any] | str, across_hosts: bool) -> Iterator[Finding]:
    remedy = (
        "Unset any MPI4PY_ and UCX_ variables, and install MPI again: "
        f"{_PIP} --force-reinstall mpi4py mpich"
    )
    if isinstance(facts, str):
        if "/dev/shm" in facts or "host file" in facts:  # the error has its own remedy
            remedy = ""
        elif across_hosts:
            remedy = "Run `pxmap doctor` on each host, and see docs/clusters.md."
        yield Finding("sum", PROBLEM, f"failed: {facts}", remedy)
        return
    if "library" not in facts:
        yield Finding("MPI", OK, "not used: MLX's links connect these hosts")
    elif facts["threads"]:
        yield Finding("MPI", OK, facts["library"])
    else:
        text = f"{facts['library']} allows one thread only, so communication cannot overlap"
        yield Finding("MPI", NOTE, text, "Use an MPI that has MPI_THREAD_MULTIPLE.")
    text = f"{facts['ranks']} rank(s) on {facts['hosts']} host(s)"
    text += f', transport "{facts["transport"]}"' if facts["transport"] else ""
    if facts["right"]:
        yield Finding("sum", OK, f"right, with {text}")
    else:
        yield Finding("sum", PROBLEM, f"wrong, with {text}", remedy)


def check_gpu_sum(facts: dict[str, Any] | str) -> Finding:
    remedy = "Run it again with NCCL_DEBUG=INFO, and see docs/transports.md."
    if isinstance(facts, str):
        return Finding("GPU sum", PROBLEM, f"failed: {facts}", remedy)
    text = f"on {', '.join(facts['places'])}"
    text += f', transport "{facts["transport"]}"' if facts["transport"] else ""
    if not facts["right"]:
        return Finding("GPU sum", PROBLEM, f"wrong, {text}", remedy)
    if facts["transport"] not in ("nccl", None):
        remedy = "Tensors go through host memory. NCCL needs a CUDA GPU for each rank."
        return Finding("GPU sum", NOTE, f"right, {text}", remedy)
    return Finding("GPU sum", OK, f"right, {text}")


def check_speeds(facts: dict[str, Any] | str, hosts: Sequence[Host]) -> Iterator[Finding]:
    if isinstance(facts, str):
        yield Finding("speed", PROBLEM, f"failed: {facts}", "Run `pxmap doctor` on each host.")
        return
    ranks = facts["ranks"]
    names = [host.name for host in hosts for _ in range(host.ranks or 1)]
    for rank, (name, own) in enumerate(zip(names, ranks, strict=True)):
        text = f"{name}: {own['processor']}, {own['gib']:.0f} GiB; {own['gflops']:,.0f} GFLOP/s"
        yield Finding(f"rank {rank}", OK, f'{text} on "{own["device"]}"')
    yield Finding("link", OK, f"sums {facts['link'] / 1e6:,.0f} MB of gradients a second")
    shares = speeds.shares([own["gflops"] for own in ranks])
    mesh = f"px.Mesh(dp=px.Axis({json.dumps([own['device'] for own in ranks])}, shares={shares}))"
    yield Finding("shares", OK, f"{shares}, by the speed of float32 matrix products", mesh)


def show(findings: Sequence[Finding]) -> None:
    # Imported here, so that `pxmap run` starts sooner.
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    colours = {OK: "green", NOTE: "yellow", PROBLEM: "bold red"}
    console = Console(highlight=False)
    table = Table(Column(no_wrap=True), Column(no_wrap=True), Column(overflow="fold"), box=None)
    table.show_header = False
    for topic, status, text, _ in findings:
        table.add_row(Text(status, colours[status]), topic, Text(text))
    console.print(table)
    for topic, status, _, remedy in findings:
        if remedy:  # unwrapped, so that a command can be copied
            console.print(
                Text.assemble("\n", (topic, colours[status]), ": ", remedy), soft_wrap=True
            )


def probe_torch() -> dict[str, Any]:
    return backends.named("torch").about()


def probe_mlx() -> dict[str, Any]:
    blas = {"blas": load_fast_blas(), "needs_blas": mlx_needs_blas()}
    return backends.named("mlx").about() | blas


def probe_ranks() -> dict[str, Any] | None:
    with px.Mesh(dp=-1, config=px.Config(timeout=30)) as mesh:
        values = np.arange(2.0**17)
        total = px.psum(values * (mesh.rank + 1), "dp")
        right = np.array_equal(total, values * sum(range(mesh.size + 1)))
        group = group_of(mesh, ("dp",))
        shared = group.all_gather_object("doctor", (right, os.uname().nodename))
    facts = {
        "ranks": mesh.size,
        "hosts": len({host for _, host in shared}),
        "right": all(right for right, _ in shared),
        "transport": group.transport.name if mesh.size > 1 else None,
    }
    if has_mpi():
        from mpi4py import MPI

        name, version = MPI.get_vendor()
        facts["library"] = f"{name} {'.'.join(map(str, version))}"
        facts["threads"] = MPI.Query_thread() == MPI.THREAD_MULTIPLE
    return None if mesh.rank else facts


def probe_gpus() -> dict[str, Any] | None:
    device = backends.named("torch").accelerator()
    with px.Mesh(dp=-1, device=device, config=px.Config(timeout=60)) as mesh:
        values = np.arange(2**17, dtype="float32")
        total = px.psum(px.convert(values * (mesh.rank + 1), mesh.device or ""), "dp")
        right = np.allclose(px.convert(total, "numpy"), values * sum(range(mesh.size + 1)))
        group = group_of(mesh, ("dp",))
        rights, places = zip(*group.all_gather_object("doctor", (right, mesh.device)), strict=True)
        transport = group.ready(places).name if mesh.size > 1 else None
    return None if mesh.rank else {"right": all(rights), "places": places, "transport": transport}


probe_speeds = speeds.measure

if __name__ == "__main__" and sys.argv[2:]:
    try:
        named_hosts, variables = pickle.loads(bytes.fromhex(input()))
        sys.exit(run_on(named_hosts, variables, ["module", __spec__.name, sys.argv[1]]))
    except (UsageError, FileNotFoundError) as error:
        sys.exit(str(error))
elif __name__ == "__main__" and (found := globals()[f"probe_{sys.argv[1]}"]()):
    print(json.dumps(found))
