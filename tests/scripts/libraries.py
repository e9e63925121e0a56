"""Other libraries' loops in one job of 2 ranks, each against plain torch on all the rows."""

import os
import sys
from pathlib import Path

import accelerate
import lightning
import psutil
import pytest
import torch
import torch.distributed as dist
import torchmetrics
import transformers
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import pxmap as px

FOLDER, RANK = Path(sys.argv[1]), int(os.environ["RANK"])
X = torch.randn(16, 3, generator=torch.Generator().manual_seed(0))
ROWS = [{"row": k} for k in range(16)]


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.w, self.batches = nn.Parameter(torch.ones(3)), []

    def forward(self, row):
        self.batches.append(row.tolist())
        return {"loss": (X[row] @ self.w - 1).square().mean()}

    def training_step(self, batch):
        return self(**batch)["loss"]

    def configure_optimizers(self, **options):
        return px.distributed(torch.optim.SGD(self.parameters(), lr=0.1), **options)


def check(model, accumulate=1):
    """Each row was trained once, and the weights are those of one process with the same batches."""
    rows = px.all_gather(torch.tensor(model.batches).view(-1, 4 * accumulate), "dp", axis=1)
    assert sorted(rows.flatten().tolist()) == list(range(16))
    plain = Model()
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for batch in rows:
        plain(batch.flatten())["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(model.w, plain.w)


def train(model, optimizer, loader):
    for batch in loader:
        model(**batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()


def listening():
    return {x.laddr.ip for x in psutil.Process().net_connections() if x.status == "LISTEN"}


def fit(model, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, default_root_dir=FOLDER / "lightning", **quiet, **options
    )
    trainer.fit(model, DataLoader(ROWS, 4))
    return trainer


def forget_accelerate():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_items_of_a_sweep_are_alone():
    def item(_):
        size = accelerate.Accelerator().num_processes, lightning.Trainer(logger=False).world_size
        forget_accelerate()
        return size

    assert px.parallel_map(item, range(2)) == [(1, 1)] * 2
    assert listening() == set()


def test_torch_and_torchmetrics():
    address = f"tcp://{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    dist.init_process_group(init_method=address, rank=RANK, world_size=2)
    dist.destroy_process_group()
    dist.init_process_group()
    assert (dist.get_rank(), dist.get_world_size()) == (px.axis_index("dp"), 2)
    assert listening() == {"127.0.0.1"}
    loader = DataLoader(ROWS, 4, sampler=DistributedSampler(ROWS))
    train(model := Model(), model.configure_optimizers(), loader)
    check(model)
    (metric := torchmetrics.SumMetric()).update(torch.tensor(model.batches))
    assert metric.compute() == sum(range(16))

    wrapped = DistributedDataParallel(model := Model(), gradient_as_bucket_view=True)
    train(wrapped, optimizer := model.configure_optimizers(), loader)
    check(model)
    optimizer.weight = 2
    for refused in optimizer, model.configure_optimizers(accumulate=2):
        with pytest.raises(px.PxmapError, match=r"accumulate= and optimizer\.weight cannot apply"):
            train(wrapped, refused, loader)
    from torch.distributed.fsdp import fully_shard

    with pytest.raises(px.PxmapError, match="FSDP has split"):
        fully_shard(Model()).configure_optimizers()
    dist.barrier()
    dist.destroy_process_group()


def test_accelerate():
    accelerator, model = accelerate.Accelerator(gradient_accumulation_steps=2), Model()
    assert (accelerator.process_index, accelerator.num_processes) == (RANK, 2)
    wrapped, optimizer, loader = accelerator.prepare(
        model, model.configure_optimizers(), DataLoader(ROWS, 4)
    )
    for batch in loader:
        with accelerator.accumulate(wrapped):
            accelerator.backward(wrapped(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
    check(model, accumulate=2)
    accelerator.save(model.state_dict(), FOLDER / f"accelerate-{RANK}")
    forget_accelerate()

    accelerate.PartialState()  # which, with no GPU, takes this rank for the whole job
    accelerator, model = accelerate.Accelerator(), Model()
    prepared = accelerator.prepare(model, model.configure_optimizers(), DataLoader(ROWS, 4))
    with pytest.raises(px.PxmapError, match=r"Accelerate counts 1.*cpu=True"):
        train(*prepared)
    forget_accelerate()


def test_trainer():
    arguments = transformers.TrainingArguments(
        FOLDER / f"trainer-{RANK}",
        per_device_train_batch_size=4,
        num_train_epochs=1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        disable_tqdm=True,
    )
    optimizers = (model := Model()).configure_optimizers(), None
    transformers.Trainer(model, arguments, train_dataset=ROWS, optimizers=optimizers).train()
    check(model)


def test_lightning():
    trainer = fit(model := Model())
    assert (trainer.global_rank, trainer.world_size) == (RANK, 2)
    check(model)
    with pytest.raises(px.PxmapError, match=r"Lightning counts 1.*devices="):
        fit(Model(), devices=1, enable_checkpointing=False)
    assert listening() == {"127.0.0.1"}


for name, test in list(globals().items()):
    if name.startswith("test_"):
        test()
dist.barrier()
dist.destroy_process_group()
