"""The parent of one pool rank. It says how the rank died, and kills it when the caller goes.

A rank could do neither for itself: it may be stuck in native code. This file runs as a script,
with the standard library alone, so that it costs little time and memory.
"""

import contextlib
import json
import os
import re
import signal
import socket
import sys
import threading

# The caller may have found pxmap through a path of its own.
_WORKER = """
import json, sys
sys.path[:] = json.loads(sys.argv[1])["path"]
from pxmap.launch.pool.worker import main
main(sys.argv[1])
"""


def main(description: str) -> None:
    files, rank = json.loads(description), int(os.environ["PMI_RANK"])
    command = [sys.executable, "-P", "-c", _WORKER, description]
    child = os.posix_spawn(sys.executable, command, os.environ)
    lifeline = socket.socket(fileno=files["lifeline"])

    def report_death() -> None:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with contextlib.suppress(OSError):
            lifeline.sendall(f"{rank} {status}\n".encode())
            # mpiexec holds a copy of the channel, so the caller would not see it close.
            socket.socket(fileno=files["channels"][rank]).shutdown(socket.SHUT_RDWR)

    threading.Thread(target=report_death, daemon=True).start()
    with contextlib.suppress(OSError):
        lifeline.recv(1)
    # Between their creation and their unlinking, MPICH's files would outlive the job.
    with contextlib.suppress(OSError), open(f"/proc/{child}/maps") as maps:
        os.kill(child, signal.SIGSTOP)
        for name in set(re.findall(r"/dev/shm/mpich_\w+$", maps.read(), re.MULTILINE)):
            with contextlib.suppress(OSError):
                os.unlink(name)
    os.killpg(0, signal.SIGKILL)  # mpiexec gives each rank a process group, with its children


if __name__ == "__main__":
    main(sys.argv[1])
