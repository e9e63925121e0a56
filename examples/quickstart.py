"""Fit a small network on all ranks: pxmap run -n 2 examples/quickstart.py"""

import torch

import pxmap as px

torch.manual_seed(0)  # every rank builds the same model and the same data
model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
apply, params = px.functional(model)
opt = px.optimizer(torch.optim.AdamW, lr=1e-2)


def loss_fn(params, batch):
    return torch.nn.functional.mse_loss(apply(params, batch["x"]), batch["y"])


def train_step(params, opt_state, batch):
    loss, grads = px.value_and_grad(loss_fn)(params, batch)
    params, opt_state = opt.update(params, grads, opt_state, donate=True)
    return params, opt_state, loss


with px.Mesh(dp=-1) as mesh:
    step = px.pmap(train_step, axis="dp")  # each rank takes its rows of the batch
    opt_state = opt.init(params)
    for i in range(201):
        x = torch.randn(100, 8)
        params, opt_state, loss = step(params, opt_state, {"x": x, "y": x.sin().sum(1, True)})
        if mesh.rank == 0 and i % 50 == 0:
            print(f"step {i:3}  loss {loss:.4f}")
