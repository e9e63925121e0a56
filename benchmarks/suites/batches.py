"""A pass of `px.batches` into a `pmap` that does nothing, beside torch's `DataLoader`."""

import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import pxmap as px
from benchmarks import tables, timing, world
from benchmarks.workloads import RANKS

SIZE, BATCHES = 64, 40
NOTES = f"""\
A pass of {BATCHES} shuffled batches of {SIZE} rows into `pmap`.
The loader has a `DistributedSampler`."""


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return SIZE * BATCHES

    def __getitem__(self, index):
        return torch.rand(3, 32, 32).flip(2), index


def pad(rows):
    ids = [torch.tensor(row) for row in rows]
    return {"input_ids": torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)}


def measure(rows, collate, options, rounds):
    step = px.pmap(lambda batch: None)
    ours = px.batches(rows, SIZE, collate=collate, seed=0, **options)
    sampler = DistributedSampler(rows, RANKS, world.rank())
    theirs = DataLoader(rows, SIZE // RANKS, sampler=sampler, collate_fn=collate, **options)
    passes = {
        "batches": lambda: [step(batch) for batch in ours],
        "DataLoader": lambda: [step(px.local(batch)) for batch in theirs],
    }
    for run in passes.values():
        run()
    return timing.rotate(passes, rounds=rounds, turn_seconds=0.03, min_calls=1)


def main(options):
    torch.manual_seed(0)
    count = SIZE * BATCHES
    cases = {
        "tensors": (TensorDataset(torch.rand(count, 256), torch.arange(count)), None, {}),
        "padded tokens": ([[k] * (64 + k % 64) for k in range(count)], pad, {}),
        "images": (Images(), None, {}),
        "images, a worker": (Images(), None, {"num_workers": 1}),
    }
    with px.Mesh(dp=RANKS):
        times = {name: measure(*x, 5 if options.quick else 11) for name, x in cases.items()}
    world.say(tables.survey("Batches", times, [("batches", "DataLoader")]))
    world.say(NOTES)
