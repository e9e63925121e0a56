"""Jobs that meet in torch's store, which outlives them when torchrun restarts its ranks."""

import sys

import pytest
from jobs import loopback_only, run_command

# Forking saves importing torch for each rank. The store is an agent's, with the older server.
AGENT = """
import os, socket, sys
import torch.distributed as dist
import pxmap as px, pxmap.transport.process_groups

listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
go, ready = os.pipe()

def attempt(counts, word):
    pids = []
    for rank, count in enumerate(counts):
        if not (pid := os.fork()):
            os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
            os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
            os.environ.update(TORCHELASTIC_RESTART_COUNT=str(count), PXMAP_START_TIMEOUT="20")
            with px.Mesh(dp=2, config=px.Config(timeout=20)):
                os.write(1, f"{word} {px.psum(1, 'dp')} ".encode())
                if word == "again" and rank == 0:
                    px.barrier()
            sys.exit()
        pids.append(pid)
    for pid in pids:
        os.waitpid(pid, 0)

if not (server := os.fork()):
    os.close(ready)
    options = dict(wait_for_workers=False, master_listen_fd=listener.detach(), use_libuv=False)
    store = dist.TCPStore("127.0.0.1", port, is_master=True, **options)
    store.add("pxmap/tickets", 1)  # a rank of an attempt that never came together
    os.read(go, 1)
    os._exit(0)

attempt([0, 0], "first")
attempt([0, 1], "again")
"""


@pytest.mark.slow
def test_ranks_meet_again_with_different_restart_counts_and_hear_of_exits_without_libuv():
    job = run_command([*loopback_only(), sys.executable, "-c", AGENT], check=True, timeout=100)
    assert job.stdout == "first 2 first 2 again 2 again 2 "
    assert "rank 1 exited while rank 0 was waiting for it in barrier" in job.stderr
