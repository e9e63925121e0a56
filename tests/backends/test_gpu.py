"""What `make test-gpu` adds: training over NCCL itself, watched by CUDA's own instruments."""

import copy

import pytest
import torch
from frameworks import DEVICE, assert_close
from test_accelerator import Model, batch, cases, mesh, on_one_device, trainer_for

import pxmap as px
from benchmarks import gpus

pytestmark = [
    pytest.mark.ranks(2, simulated=True),
    pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU"),
]


@cases("routed", "batchnorm", "tokens")
def test_training_over_nccl_matches_the_cpu(transform, kind):
    model, batches = Model(kind), list(map(batch, (8, 5, 1)))
    expected = on_one_device(copy.deepcopy(model), batches)
    with mesh() as entered:
        trainer = trainer_for(transform, model)
        loss = list(map(trainer, batches))[-1]
        assert_close((px.gather(trainer.params), loss), expected)
        gpus.assert_nccl(entered, DEVICE)


@pytest.mark.skipif(DEVICE != "cuda", reason="needs CUDA")
@cases("plain", "batchnorm", "tokens")
def test_the_host_does_not_wait_for_cuda_in_a_steady_step(transform, kind):
    with mesh():
        trainer, x = trainer_for(transform, Model(kind)), batch(8).to(DEVICE)
        for _ in range(7):
            trainer(x)
        torch.cuda.set_sync_debug_mode("error")
        try:
            loss = trainer(x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
