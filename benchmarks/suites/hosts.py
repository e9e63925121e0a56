"""Training steps on torch between two hosts: namespaces of one machine, joined at 1 Gbit/s."""

import torch
from torch.nn.parallel import DistributedDataParallel

import pxmap as px
from benchmarks import estimate, gloo, hosts, tables, timing, training, world
from benchmarks.suites.torch import adamw, floor, native_step, one_device, pxmap_step
from benchmarks.systems import Systems
from benchmarks.torch_models import build
from benchmarks.workloads import RANKS, WORKLOADS

SYSTEMS = Systems()
SYSTEMS.add("floor")(floor)


def pmap_with(workload, **options):
    return pxmap_step(workload, px.pmap(mesh=px.Mesh(dp=RANKS, config=px.Config(**options))))


@SYSTEMS.add("pmap")
def pmap(workload):
    """`px.pmap` with the default `Config`, which overlaps."""
    return pmap_with(workload)


@SYSTEMS.add("no-overlap")
def no_overlap(workload):
    """The same with `overlap=False`."""
    return pmap_with(workload, overlap=False)


@SYSTEMS.add("bf16")
def bf16(workload):
    """The same with `compression="bf16"`."""
    return pmap_with(workload, compression="bf16")


@SYSTEMS.add("int8")
def int8(workload):
    """The same with `compression="int8"`."""
    return pmap_with(workload, compression="int8")


@SYSTEMS.add("ddp", settings=[{"bucket_cap_mb": mb} for mb in (1, 4, 25)])
def ddp(workload, **setting):
    """DistributedDataParallel over Gloo on the same link, with bucket views and a static graph."""
    model = DistributedDataParallel(
        build(workload), gradient_as_bucket_view=True, static_graph=True, **setting
    )
    return native_step(model, adamw(model.parameters()), split=True)


def measure(workload, names, quick, notes):
    batches = [px.tree.map(torch.from_numpy, batch) for batch in workload.batches()]
    expected, runs = torch.tensor(training.Run(one_device(workload), batches).losses), {}
    for name in names:
        system, tried = SYSTEMS[name], {}
        for setting in system.settings:
            tried[str(setting)] = run = training.Run(system.build(workload, **setting), batches)
            tolerance = 1e-2 if name in ("bf16", "int8") else 1e-5
            if name != "floor":  # its ranks never exchange gradients
                losses = torch.tensor(run.losses)
                torch.testing.assert_close(losses, expected, rtol=tolerance, atol=0)
        best = timing.fastest(tried, rounds=1 if quick else 3)
        runs[name] = tried[best]
        if len(tried) > 1:
            notes.append(f"- Fastest setting of {name} on {workload.name}: {best}.")
    sent = {}
    for name, run in runs.items():
        world.comm().Barrier()
        before = hosts.link_bytes()
        timing.turn(run, 1)
        sent[name] = [hosts.link_bytes() - before]
    times = timing.rotate(runs, rounds=3 if quick else 7, turn_seconds=0.3, min_calls=1)
    return times, sent


def main(options):
    names, notes, times, sent = SYSTEMS.chosen(options.systems), [], {}, {}
    if not names:
        return
    with gloo.process_group(hosts.LINK):
        for column in options.workloads:
            times[column], sent[column] = measure(WORKLOADS[column], names, options.quick, notes)
    pairs = [("pmap", "no-overlap"), ("ddp", "pmap"), ("pmap", "bf16"), ("pmap", "int8")]
    world.say(tables.medians("Step time, ms", times, names, scale=1e3))
    world.say(tables.ratios("Ratio of step times", times, pairs))
    world.say(tables.medians("Sent by one host, MB a step", sent, names, scale=1e-6))
    world.say("\n".join([*(f"- **{name}**: {SYSTEMS[name].about}" for name in names), *notes]))
    nbytes = {name: sum(p.nbytes for p in build(WORKLOADS[name]).parameters()) for name in times}
    world.say(estimate.report(times, nbytes))
