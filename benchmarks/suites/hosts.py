"""Training steps on torch between two hosts: namespaces of one machine, joined at 1 Gbit/s."""

import random
from functools import partial
from pydoc_data.topics import topics

import numpy as np
import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import pxmap as px
from benchmarks import estimate, gloo, hosts, tables, timing, training, world
from benchmarks.suites.torch import adamw, floor, native_step, one_device, pxmap_step
from benchmarks.systems import Systems
from benchmarks.torch_models import build
from benchmarks.workloads import RANKS, WORKLOADS, Workload

SYSTEMS = Systems()
SYSTEMS.add("floor")(floor)
# The other workloads' labels are random, so they cannot show what compression costs in loss.
TEXT = Workload("gpt", depth=2, width=128, rows=16, tokens=32, heads=4)
TURNS, STEPS_A_TURN, HELD_OUT = 10, 20, 40
POWER_RANK = 4
PAIRS = [("ddp", "pmap"), ("ddp", "pmap-int8")]
PAIRS += [("ddp-bf16", "pmap-bf16"), ("ddp-powersgd", "pmap-int8")]


def pmap_with(workload, **options):
    return pxmap_step(workload, px.pmap(mesh=px.Mesh(dp=RANKS, config=px.Config(**options))))


def ddp_with(workload, state=None, hook=None, **setting):
    model = DistributedDataParallel(
        build(workload), gradient_as_bucket_view=True, static_graph=True, **setting
    )
    if hook:
        model.register_comm_hook(state, hook)
    return native_step(model, adamw(model.parameters()), split=True)


@SYSTEMS.add("pmap")
def pmap(workload):
    """The default `Config`."""
    return pmap_with(workload)


@SYSTEMS.add("pmap-bf16")
def bf16(workload):
    """`compression="bf16"`."""
    return pmap_with(workload, compression="bf16")


@SYSTEMS.add("pmap-int8")
def int8(workload):
    """`compression="int8"`."""
    return pmap_with(workload, compression="int8")


@SYSTEMS.add("ddp", settings=[{"bucket_cap_mb": mb} for mb in (0.25, 4, 25)])
def ddp(workload, **setting):
    """Over Gloo, with bucket views and a static graph."""
    return ddp_with(workload, **setting)


@SYSTEMS.add("ddp-bf16", settings=SYSTEMS["ddp"].settings)
def ddp_bf16(workload, **setting):
    """With torch's `bf16_compress_hook`."""

    def hook(state, bucket):  # DDP takes a hook of that name only with NCCL, but Gloo can run it
        return default_hooks.bf16_compress_hook(state, bucket)

    return ddp_with(workload, None, hook, **setting)


@SYSTEMS.add("ddp-powersgd")
def ddp_powersgd(workload):
    """With torch's `powerSGD_hook`."""
    start = TURNS * STEPS_A_TURN // 10 if workload is TEXT else 2  # torch advises a tenth
    state = powerSGD_hook.PowerSGDState(
        None, POWER_RANK, start_powerSGD_iter=start, batch_tensors_with_same_shape=True
    )
    # One bucket: the hook waits on Gloo's own threads, so several could wait for each other.
    return ddp_with(workload, state, powerSGD_hook.powerSGD_hook, bucket_cap_mb=1024)


def tensors(batches):
    return [px.tree.map(torch.from_numpy, batch) for batch in batches]


def best_run(name, workload, batches, expected):
    """The system's fastest setting, and its warmed-up run."""
    system, runs = SYSTEMS[name], []
    for setting in system.settings:
        runs.append(run := training.Run(system.build(workload, **setting), batches))
        if name != "floor":  # its ranks never exchange gradients
            np.testing.assert_allclose(run.losses, expected, rtol=1e-2 if "-" in name else 1e-5)
    # Where a step takes long, the last step of the warm-up is trial enough.
    seconds = [run.warm_up_seconds[-1] for run in runs]
    slow = min(seconds) > 0.3
    best = np.argmin(seconds) if slow else timing.fastest(dict(enumerate(runs)), rounds=3)
    return system.settings[best], runs[best]


def measure(workload, names, quick):
    batches = tensors(workload.batches())
    expected = training.Run(one_device(workload), batches).losses
    runs = {name: best_run(name, workload, batches, expected)[1] for name in names}
    rounds = 3 if quick else 5 if workload.name == "wide" else 9
    return timing.rotate(runs, rounds=rounds, turn_seconds=0.15, min_calls=1)


def learn(names):
    """Each system's times, and its loss on the last batches of one pass over Python's manual."""
    text = np.frombuffer("".join(dict.fromkeys(topics.values())).encode(), np.uint8)
    rows = text[: len(text) - len(text) % (TEXT.tokens + 1)].reshape(-1, TEXT.tokens + 1)
    rows = np.random.default_rng(0).permutation(rows.astype(np.int64))
    cut = np.split(rows[: TURNS * STEPS_A_TURN * TEXT.rows], TURNS * STEPS_A_TURN)
    batches = tensors({"x": x[:, :-1].copy(), "y": x[:, 1:].copy()} for x in cut)
    expected = training.Run(one_device(TEXT), batches).losses
    losses, times, steps = {name: [] for name in names}, {name: [] for name in names}, {}

    def advance(step, seen):
        seen.append(step(batches[len(seen)]).item())

    for name in names:
        setting = best_run(name, TEXT, batches, expected)[0]
        steps[name] = partial(advance, SYSTEMS[name].build(TEXT, **setting), losses[name])
    for turn in range(TURNS):
        for name in random.Random(turn).sample(names, len(names)):
            times[name].append(timing.turn(steps[name], STEPS_A_TURN))
    last = {name: np.mean(world.comm().allgather(x[-HELD_OUT:])) for name, x in losses.items()}
    return {name: np.array(x[1:]) for name, x in times.items()}, last


def main(options):
    if not (names := SYSTEMS.chosen(options.systems)):
        return
    workloads, losses = {column: WORKLOADS[column] for column in options.workloads}, {}
    with gloo.process_group(hosts.LINK):
        times = {column: measure(x, names, options.quick) for column, x in workloads.items()}
        if workloads == WORKLOADS:
            times["text"], losses = learn(names)
            workloads["text"] = TEXT
    rows = [
        [
            name,
            *(tables.figure(np.median(t[name]) * 1e3) for t in times.values()),
            f"{losses[name]:.4f}" if name in losses and name != "floor" else "",
        ]
        for name in names
    ]
    world.say(tables.table(["Step time, ms", *times, "Held-out loss on text"], rows))
    world.say(tables.ratios("Peer over pxmap", times, PAIRS))
    world.say(
        f"DDP runs over Gloo, with the fastest of three bucket sizes, or PowerSGD of rank "
        f"{POWER_RANK}. `text` is a small GPT that takes {TURNS * STEPS_A_TURN} steps over "
        f"Python's manual. Its loss is that of the last {HELD_OUT} batches, which are new to it."
    )
    nbytes = {name: sum(p.nbytes for p in build(x).parameters()) for name, x in workloads.items()}
    world.say(estimate.report(times, nbytes))
