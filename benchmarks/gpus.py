"""NCCL between ranks that may have to share one GPU. The tests use this too."""

import os

import torch

import pxmap as px
from pxmap.mesh import job
from pxmap.mesh.group import group_of


def allow_sharing():
    """With too few GPUs, make each rank look to NCCL like a host of its own, on loopback.

    NCCL refuses two ranks on one card only if their host is the same too. Returns whether they do.
    """
    launch = job.launch()
    if shared := torch.accelerator.device_count() < launch.size:
        os.environ["NCCL_HOSTID"] = f"rank-{launch.rank}"
        os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket"}
    return shared


def assert_nccl(mesh, device):
    """Fail if pxmap would send this device's tensors through host memory. Every rank calls it."""
    group = group_of(mesh, tuple(mesh.shape))
    places = group.all_gather_object("assert_nccl", px.Mesh(dp=-1, device=device).device)
    name = group.ready(places).name
    assert name == "nccl", f'tensors on {places} travel by "{name}", not by NCCL'
