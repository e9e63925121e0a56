"""A usual data-parallel script. `ddp_before.py` and `ddp_after.py` differ in three lines.

Run either with `pxmap run -n 2`, or with `torchrun`. They print the same losses.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
torch.manual_seed(0)
x = torch.randn(512, 16)
data = TensorDataset(x, (x[:, :4].abs() + x[:, 4:8]).argmax(1))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=32, sampler=sampler)

torch.manual_seed(dist.get_rank())  # all ranks go on from rank 0's weights
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
model = DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)

for epoch in range(5):
    sampler.set_epoch(epoch)
    for inputs, labels in loader:
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    schedule.step()
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: loss {loss.item():.5f}")

dist.barrier()  # a Gloo thread that still frees its tensors at exit would abort the process
dist.destroy_process_group()
