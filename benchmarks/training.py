"""Compare training steps: check that the systems compute the same, then time them."""

import gc
from itertools import cycle

import numpy as np

from benchmarks import tables, timing, workloads, world

WARM_UP_STEPS = 3
FULL = {"rounds": 11, "turn_seconds": 0.2, "min_calls": 2}
# Two ranks that share a GPU talk through sockets, and a large step may then take seconds.
ON_GPU = {"rounds": 9, "turn_seconds": 0.3, "min_calls": 2}
QUICK = {"rounds": 3, "turn_seconds": 0.1, "min_calls": 2}
CHECK_INTERVAL = 128  # calls between pxmap's sameness checks of large arrays


class Run:
    """One system in one setting, built and warmed up on one workload."""

    def __init__(self, step, batches):
        self._step, self._batches = step, cycle(batches)
        self.losses, self.warm_up_seconds = [], []
        for _ in range(WARM_UP_STEPS):
            self.warm_up_seconds.append(timing.turn(self, 1))
            mine = None if self._loss is None else self._loss.item()
            found = [loss for loss in world.comm().allgather(mine) if loss is not None]
            self.losses.append(np.mean(found))

    def __call__(self):
        self._loss = self._step(next(self._batches))


def compare(systems, options, *, one_device, to_array):
    """Print a suite's tables. `one_device` builds the plain step that all must agree with."""
    names = systems.chosen(options.systems and ["floor", *options.systems])
    results, notes = {}, []
    for column, workload in workloads.chosen(options).items():
        batches = [{key: to_array(a) for key, a in b.items()} for b in workload.batches()]
        expected = Run(one_device(workload), batches).losses
        runs = {}
        for name in names:
            if workload.name in (systems[name].workloads or [workload.name]):
                setting, runs[name] = best_run(
                    name, systems[name], workload, batches, expected, options
                )
                if setting:
                    notes.append(f"- Fastest setting of {name} on {column}: {setting}.")
        if options.check:
            results[column] = {"one device": expected} | {n: run.losses for n, run in runs.items()}
        else:
            turns = QUICK if options.quick else FULL if options.device == "cpu" else ON_GPU
            results[column] = timing.rotate(runs, **turns)
            notes += _check_costs(column, runs, results[column])
        del runs
        gc.collect()

    if options.check:
        _print_losses(results)
    else:
        _print_times(results, {name: systems[name] for name in names}, notes)


def matches(losses, expected, workload):
    """A GPU's kernels add in an order that depends on the batch's size, and sometimes on chance."""
    return np.allclose(losses, expected, rtol=1e-5 if workload.device == "cpu" else 1e-4, atol=0)


def best_run(name, system, workload, batches, expected, options):
    runs = {}
    for setting in system.settings:
        label = ", ".join(f"{key}={value}" for key, value in setting.items())
        runs[label] = run = Run(system.build(workload, **setting), batches)
        # The floor's ranks never exchange gradients, so its losses drift away.
        if not name.endswith("floor") and not matches(run.losses, expected, workload):
            raise RuntimeError(
                f"{name}({label}) does not train {workload.name} as one device does, so its time "
                f"would mean nothing: its losses are {run.losses}, not {expected}."
            )
    if not options.check:
        label = timing.fastest(runs, rounds=1 if options.quick else 3)
    return label, runs[label]


def _check_costs(column, runs, times):
    """A median over short turns can miss a cost that is paid once in many calls, so state it."""
    if "pmap" not in runs:
        return []
    checked, usual = runs["pmap"].warm_up_seconds[1], np.median(times["pmap"])
    share = max(checked / usual - 1, 0) / CHECK_INTERVAL
    return [
        f"- pmap checks large arrays on its first 2 calls and every {CHECK_INTERVAL}th, which the "
        f"medians can miss. On {column} its second call, warm-up included, took "
        f"{tables.figure(checked * 1e3)} ms: {share:.1%} more per step over a long run."
    ]


def _print_losses(losses):
    rows = [
        [column, name, *(f"{loss:.7f}" for loss in curve)]
        for column, curves in losses.items()
        for name, curve in curves.items()
    ]
    steps = [f"Loss {i + 1}" for i in range(WARM_UP_STEPS)]
    world.say(tables.table(["Workload", "System", *steps], rows))


def _lost(times, pairs):
    lost = [
        f"{peer} beats {ours} on {column}"
        for peer, ours in pairs
        for column, t in times.items()
        if peer in t and ours in t and np.median(t[peer] / t[ours]) < 1
    ]
    return f"**Where pxmap loses:** {'; '.join(lost)}." if lost else ""


def _print_times(times, systems, notes):
    over_floor = [(name, "floor") for name in systems if name != "floor"]
    over_floor += [(name, "jax-floor") for name in systems if name == "jax-pmap"]
    over_ours = [(name, ours) for name, system in systems.items() for ours in system.peer_of]
    over_bare = [(ours, name) for name, system in systems.items() for ours in system.bound_of]
    world.say(tables.medians("Step time, ms", times, systems, scale=1e3))
    world.say(tables.ratios("Over the floor", times, over_floor))
    world.say(tables.ratios("Over the bare loop", times, over_bare))
    world.say(tables.ratios("Peer over pxmap", times, over_ours))
    world.say(_lost(times, over_ours))
    world.say("\n".join(f"- **{name}**: {system.about}" for name, system in systems.items()))
    world.say("\n".join(sorted(notes, key=lambda note: note.startswith("- pmap"))))
