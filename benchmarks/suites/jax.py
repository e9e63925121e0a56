"""`jax.pmap` beside `px.pmap` on torch. JAX runs in rank 0, on two devices, while rank 1 sleeps."""

import os
from functools import partial

import jax
import numpy as np
import optax
import torch

from benchmarks import jax_models, training, world
from benchmarks.suites import torch as torch_suite
from benchmarks.systems import Systems
from benchmarks.torch_models import build
from benchmarks.workloads import LEARNING_RATE, RANKS

SYSTEMS = Systems({name: torch_suite.SYSTEMS[name] for name in ("floor", "pmap", "shard-step")})


def jax_step(workload, *, average):
    if world.rank() != 0:
        return lambda batch: None
    optimizer = optax.adamw(LEARNING_RATE, weight_decay=0.01)

    @partial(jax.pmap, axis_name="dp", donate_argnums=(0, 1))
    def train_step(params, state, batch):
        loss, grads = jax.value_and_grad(partial(jax_models.loss, workload))(params, batch)
        if average:
            loss, grads = jax.lax.pmean((loss, grads), "dp")
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    replicate = jax.pmap(lambda params, _: (params, optimizer.init(params)), in_axes=(None, 0))
    params, state = replicate(jax_models.weights(build(workload)), np.arange(RANKS))

    def step(batch):
        nonlocal params, state
        parts = {key: x.numpy().reshape(RANKS, -1, *x.shape[1:]) for key, x in batch.items()}
        params, state, loss = train_step(params, state, parts)
        return np.asarray(loss).mean()  # waits for the step, which JAX has only queued

    return step


@SYSTEMS.add("jax-floor")
def jax_floor(workload):
    """jax-pmap without its `pmean`, which shows what XLA's compiler alone changes."""
    return jax_step(workload, average=False)


@SYSTEMS.add("jax-pmap", peer_of=["pmap", "shard-step"])
def jax_pmap(workload):
    """`jax.pmap` of the whole step, with `lax.pmean`, Optax's AdamW and donated arguments."""
    return jax_step(workload, average=True)


def main(options):
    # XLA cannot give each device a core, and its threads would spread over all that there are.
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:RANKS])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", RANKS)
    one_device = torch_suite.one_device
    training.compare(SYSTEMS, options, one_device=one_device, to_array=torch.as_tensor)
