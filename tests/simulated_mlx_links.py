"""A stand-in for JACCL and MLX's NCCL, with the restrictions that their source shows.

Importing it replaces `mx.distributed`'s functions. The bytes cross Unix sockets in the working
folder, and a send returns only once its receive has taken it.
"""

import collections
import json
import os
import socket
import threading
import time
from multiprocessing.connection import Client, Listener
from pathlib import Path

import mlx.core as mx
import numpy as np

#: How often each operation was called.
CALLS = collections.Counter()
mx.default_stream = lambda _, stream=mx.default_stream: stream(mx.cpu)  # there is no GPU


class Group:
    def __init__(self, backend):
        self.own, env = int(os.environ["MLX_RANK"]), os.environ
        if backend == "nccl":
            self.count, self.device = int(env["MLX_WORLD_SIZE"]), mx.gpu
            host, port, self.reachable = env["NCCL_HOST_IP"], env["NCCL_PORT"], set()
        else:
            assert backend == "jaccl"
            devices = json.loads(Path(env["MLX_IBV_DEVICES"]).read_text())
            self.count, self.device = len(devices), mx.cpu
            host, port = env["MLX_JACCL_COORDINATOR"].split(":")
            whole = all(sum(map(bool, row)) == self.count - 1 for row in devices)
            steps = range(1, self.count) if whole and "MLX_JACCL_RING" not in env else (1, -1)
            self.reachable = {(self.own + step) % self.count for step in steps}
        if self.own == 0:
            socket.create_server((host, int(port))).close()  # pxmap must have left the port free
        self.busy, self.peers = threading.Lock(), {}
        with Listener(f"socket{self.own}", backlog=self.count) as listener:
            Path(f"ready{self.own}").touch()
            for peer in range(self.own):
                while not Path(f"ready{peer}").exists():
                    time.sleep(0.01)
                self.peers[peer] = Client(f"socket{peer}")
                self.peers[peer].send(self.own)
            for _ in range(self.own + 1, self.count):
                connection = listener.accept()
                self.peers[connection.recv()] = connection

    def rank(self):
        return self.own

    def size(self):
        return self.count

    def put(self, peer, operation, x):
        self.peers[peer].send((operation, x))
        self.peers[peer].recv()

    def get(self, peer, operation, shape):
        its_operation, x = self.peers[peer].recv()
        assert (its_operation, x.shape) == (operation, tuple(shape))
        self.peers[peer].send(None)
        return x

    def gather(self, operation, x):
        parts = []
        for root in range(self.count):
            for peer in self.peers if root == self.own else ():
                self.put(peer, operation, x)
            parts.append(x if root == self.own else self.get(root, operation, x.shape))
        return parts


def operation(function):
    def call(*args, group, stream):
        assert stream == group.device
        assert group.busy.acquire(blocking=False), "two threads use the group at once"
        CALLS[function.__name__] += 1
        try:
            return mx.array(function(group, *args))
        finally:
            group.busy.release()

    setattr(mx.distributed, function.__name__, call)


@operation
def all_sum(group, x):
    return sum(group.gather("all_sum", np.array(x)))


@operation
def all_gather(group, x):
    return np.concatenate(group.gather("all_gather", np.array(x)))


@operation
def send(group, x, peer):
    assert peer in group.reachable
    group.put(peer, "send", np.array(x))
    return x


@operation
def recv(group, shape, dtype, peer):
    assert peer in group.reachable
    return group.get(peer, "send", shape)


mx.distributed.init = lambda strict, backend: Group(backend)
