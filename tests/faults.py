"""A job in which the last rank goes wrong, and the checks that it left nothing behind.

`faults.py FAULT TRANSPORT` is one rank. `faults.py --gloo FAULT...` starts a job for each fault, in
the folder of that name, with torch's variables and no launcher; forking saves importing torch.
"""

import os
import signal
import socket
import sys
import time
from pathlib import Path

import numpy as np

import pxmap as px


def load_batch():
    time.sleep(100)  # <stalls>


def go_wrong(fault):
    time.sleep(0.5)  # so that the others are waiting
    match fault:
        case "raises":
            raise KeyError("no such shard")  # <raises>
        case "exits_0":
            sys.exit(0)
        case "exits_3":
            sys.exit(3)  # <exits>
        case "vanishes":
            os._exit(0)
        case "is_killed":
            os.kill(os.getpid(), signal.SIGKILL)
        case "stalls":
            load_batch()
        case "is_stopped":
            os.kill(os.getpid(), signal.SIGSTOP)
        case "other_collective":
            px.pmax({"w": np.ones(3)}, "dp")  # <pmax>
        case "other_shape":
            px.psum({"w": np.ones(4)}, "dp")  # <shape>
        case "deadlocks":
            px.recv(0, "dp", 0)  # <recv>


def run_rank(fault, transport):
    with px.Mesh(dp=-1, config=px.Config(transport=transport)):
        px.barrier()
    timeout = 1 if fault in ("stalls", "is_stopped") else 600
    with px.Mesh(dp=-1, config=px.Config(transport=transport, timeout=timeout)) as mesh:
        if mesh.rank == mesh.size - 1:
            go_wrong(fault)
        px.psum({"w": np.ones(3)}, "dp")  # <psum>
        print("summed")


def fork_gloo_jobs(faults):
    """Return in each rank, with its fault. The parent writes down how rank 0 ended, and exits."""
    import pxmap.transport.process_groups  # noqa: F401

    firsts, others = {}, []
    # Bound but not listening: a job's store can take its port, but no other socket is given it.
    holders = {fault: socket.socket() for fault in faults}
    for holder in holders.values():
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
    ports = {fault: holder.getsockname()[1] for fault, holder in holders.items()}
    for fault in faults:
        for rank in 0, 1:
            if pid := os.fork():
                others.append(pid) if rank else firsts.update({fault: pid})
                continue
            os.chdir(fault)
            log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            os.dup2(log, 1), os.dup2(log, 2)
            os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
            os.environ.update(MASTER_PORT=str(ports[fault]))
            return fault
    for fault, pid in firsts.items():
        Path(fault, "status").write_text(str(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
    for pid in others:
        os.waitpid(pid, 0)
    os._exit(0)


def line(mark):
    """How a report names the line of this file that has this mark."""
    lines = enumerate(Path(__file__).read_text().splitlines(), 1)
    return f"faults.py:{next(n for n, text in lines if text.endswith(f'<{mark}>'))}"


def with_own_shm(folder):
    """A command prefix that makes `folder/shm` the job's /dev/shm, where that is allowed."""
    from jobs import in_namespace

    (folder / "shm").mkdir()
    setup = 'mount --bind "$0" /dev/shm'
    prefix = in_namespace("--mount", setup.replace("$0", "/dev/shm"))
    return prefix and [*prefix[:-2], f'{setup} && exec "$@"', str(folder / "shm")]


def left_behind(folder, seconds=20):
    """The processes that still work in `folder`, and the files of `with_own_shm`."""
    deadline = time.monotonic() + seconds
    while True:
        found = [str(file) for file in folder.glob("shm/*")]
        for process in Path("/proc").glob("[0-9]*"):
            try:
                if os.readlink(process / "cwd") == str(folder):
                    found.append((process / "cmdline").read_text())
            except OSError:
                continue
        if not found or time.monotonic() > deadline:
            return found
        time.sleep(0.1)


def state(pid):
    """A process's state and its parent."""
    letter, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    return letter, int(parent)


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


if __name__ == "__main__":
    if sys.argv[1] == "--gloo":
        run_rank(fork_gloo_jobs(sys.argv[2:]), "gloo")
    else:
        run_rank(*sys.argv[1:])
