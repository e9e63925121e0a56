"""A cost model of a `pmap` step: checked against two hosts, then applied to clusters of GPUs."""

import math
from dataclasses import dataclass

import numpy as np

from benchmarks import tables

BACKWARD_SHARE = 2 / 3
BUCKET_BYTES, WANTED_BUCKETS, SMALLEST_BUCKET_BYTES = 25 * 2**20, 16, 2**20


@dataclass(frozen=True)
class Network:
    """Speeds are bytes a second each way: a host's to the others, and a rank's within its host."""

    between: float
    within: float
    ranks_per_host: int
    hop_seconds: float


# TCP carries 1,448 bytes in each frame of 1,514.
TWO_HOSTS = Network(1e9 / 8 * 1448 / 1514, math.inf, 1, 100e-6)
CLUSTERS = {
    "3,200 Gbit/s": Network(3200e9 / 8, 300e9, 8, 10e-6),
    "100 Gbit/s": Network(100e9 / 8, 300e9, 8, 10e-6),
}
PARAMETERS, FLOPS, TOKENS, GPUS = 1.3e9, 400e12, (4096, 32768), (8, 64, 512)


def step_seconds(floor, nbytes, ranks, network, *, overlap=True):
    """A step that computes for `floor` seconds, and sums `nbytes` of gradient over `ranks`."""
    near = min(ranks, network.ranks_per_host)
    hosts = ranks // near
    bucket = min(max(nbytes / WANTED_BUCKETS, SMALLEST_BUCKET_BYTES), BUCKET_BYTES)
    buckets = math.ceil(nbytes / bucket)
    transfer = 2 * nbytes * ((1 - 1 / near) / network.within + (1 - 1 / hosts) / network.between)
    transfer += buckets * 2 * math.log2(ranks) * network.hop_seconds
    hidden = min(BACKWARD_SHARE * floor, transfer * (1 - 1 / buckets)) if overlap else 0
    return floor + transfer - hidden


def report(times, nbytes):
    """Markdown. `times[workload][system]` is seconds by round, `nbytes[workload]` the gradient."""
    if not all({"floor", "pmap"} <= found.keys() for found in times.values()):
        return ""
    columns = []
    for column, found in times.items():
        floor, measured = np.median(found["floor"]), np.median(found["pmap"])
        wire = nbytes[column] / TWO_HOSTS.between
        model = step_seconds(floor, nbytes[column], 2, TWO_HOSTS)
        columns.append(
            map(tables.figure, (wire * 1e3, measured / max(floor, wire), model / measured))
        )
    labels = "Wire time, ms", "Step / the larger of floor and wire", "Cost model / step"
    return "\n\n".join(
        [
            tables.table(["pmap", *times], zip(labels, *columns, strict=True)),
            "The cost model is given the floor, the gradient's size, the link's rate and "
            f"{TWO_HOSTS.hop_seconds * 1e6:.0f} us a hop; nothing is fitted. For GPUs it gives "
            "**an estimate, not a measurement**:",
            _efficiencies(),
        ]
    )


def _efficiencies():
    rows = []
    for label, network in CLUSTERS.items():
        for tokens in TOKENS:
            floor = 6 * PARAMETERS * tokens / FLOPS
            shares = (floor / step_seconds(floor, 4 * PARAMETERS, n, network) for n in GPUS)
            rows.append([label, f"{tokens:,}", *(f"{share:.0%}" for share in shares)])
    header = ["Network of a host", "Tokens a GPU in a step", *(f"{n} GPUs" for n in GPUS)]
    return (
        f"{tables.table(header, rows)}\n\nEfficiency is the floor over the step time, for `pmap`. "
        f"It assumes {PARAMETERS / 1e9} B parameters, float32 gradients, 6 operations a parameter "
        f"and token at {FLOPS / 1e12:.0f} TFLOP/s, {network.ranks_per_host} GPUs a host joined at "
        f"{network.within / 1e9:.0f} GB/s, and {network.hop_seconds * 1e6:.0f} us a hop."
    )
