"""The torch suite's training step through `px.pipeline`."""

import torch

import pxmap as px
from benchmarks.torch_models import Model, build, cross_entropy
from benchmarks.workloads import LEARNING_RATE, RANKS


def pipeline_step(workload, microbatches, *, each):
    """Half of the layers on each stage, with one `px.functional` for each "layer" or "stage"."""
    modules = list(build(workload).layers)
    middle = len(modules) // 2
    split = [middle, len(modules) - middle]
    if each == "stage":
        modules, split = [Model(modules[:middle]), Model(modules[middle:])], None
    layers, params = zip(*map(px.functional, modules), strict=True)
    loss_fn = px.pipeline(
        layers, microbatches=microbatches, loss=cross_entropy, split=split, mesh=px.Mesh(pp=RANKS)
    )
    params = loss_fn.place(params)
    opt = px.optimizer(torch.optim.AdamW, lr=LEARNING_RATE, fused=True)
    state, gradient = opt.init(params), px.value_and_grad(loss_fn)

    def step(batch):
        nonlocal params, state
        loss, grads = gradient(params, (batch["x"], batch["y"]))
        params, state = opt.update(params, grads, state, donate=True)
        return loss

    return step
