"""A job whose ranks run tests on request. `conftest.py` is its client."""

import contextlib
import importlib
import os
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Client, Connection, wait
from pathlib import Path

import pytest
from jobs import job_command, started

from pxmap.launch.environment import rank_environment

START_SECONDS = 180
TEST_FOLDERS = {str(path.parent) for path in Path(__file__).parent.glob("*/test_*.py")}


class Job:
    def __init__(self, size, launcher="pxmap", simulated=False):
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self.log = stack.enter_context(open(folder / "log", "a+", errors="replace"))
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(str(folder / "socket"))
            listener.listen(size)
            listener.settimeout(0.2)
            imports = ["frameworks", "simulated_nccl"] if simulated else ["frameworks"]
            command = job_command(
                __file__, folder / "socket", *imports, ranks=size, launcher=launcher
            )
            env = None if launcher == "pxmap" else rank_environment(size, os.environ)
            options = {"stdin": subprocess.DEVNULL, "stdout": self.log, "stderr": self.log}
            process = stack.enter_context(started(command, env=env, **options))
            self.ranks, deadline = {}, time.monotonic() + START_SECONDS
            while len(self.ranks) < size:
                if process.poll() is not None or time.monotonic() > deadline:
                    self.fail("the ranks did not start")
                with contextlib.suppress(TimeoutError):
                    connection = stack.enter_context(Connection(listener.accept()[0].detach()))
                    self.ranks[connection] = connection.recv()
            self.close = stack.pop_all().close

    def run(self, module, name, arguments, timeout, names_devices=False):
        """Return the reason if the ranks skipped the test, which all of them must do alike.

        A test that `names_devices` makes its other tensors on the CPU, whatever the default is.
        """
        self.log.truncate(0)
        for connection in self.ranks:
            connection.send((module, name, arguments, names_devices))
        busy, deadline, skipped = list(self.ranks), time.monotonic() + timeout, None
        while busy:
            ready = wait(busy, max(0, deadline - time.monotonic()))
            if not ready:
                self.fail(f"ranks {[self.ranks[c] for c in busy]} still ran after {timeout} s")
            for connection in ready:
                busy.remove(connection)
                try:
                    failure, skipped = connection.recv()
                except EOFError:
                    failure = "its process ended"
                if failure:
                    self.fail(f"on rank {self.ranks[connection]}: {failure}")
        return skipped

    def fail(self, message):
        self.log.seek(0)
        pytest.fail(f"{message}\n{self.log.read()}", pytrace=False)


class Server:
    """A pytest plugin, so that failed assertions on the ranks show their values."""

    def __init__(self, address, *imports):
        self.address, self.imports = address, imports

    def pytest_collection(self):
        for module in self.imports:  # slow imports belong to no test's time limit
            importlib.import_module(module)

        import torch
        from frameworks import DEVICE

        import pxmap as px
        from pxmap.transport import mlx_transport

        mlx_transport.SMALLEST_BYTES["ring"] = 4096  # or few tests' arrays would reach MLX's ring

        sys.path += TEST_FOLDERS
        with Client(self.address) as connection, contextlib.suppress(EOFError):
            connection.send(px.Mesh(all=-1).rank)
            while True:
                module, name, arguments, names_devices = connection.recv()
                on_cpu = names_devices and DEVICE != "cpu"
                try:
                    with torch.device("cpu") if on_cpu else contextlib.nullcontext():
                        getattr(importlib.import_module(module), name)(**arguments)
                    connection.send((None, None))
                except pytest.skip.Exception as skip:
                    connection.send((None, skip.msg))
                except BaseException:
                    connection.send((traceback.format_exc(), None))
        return True


if __name__ == "__main__":
    options = ["-qs", "--noconftest", "-p", "no:cacheprovider", "-p", "no:faulthandler"]
    pytest.main(options, plugins=[Server(*sys.argv[1:])])
