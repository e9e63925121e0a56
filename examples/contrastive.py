"""Match pairs across the whole batch, on MLX: pxmap run -n 2 examples/contrastive.py"""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers

import pxmap as px

LEARNING_RATE = 0.02


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(6, 8), nn.Linear(10, 8)

    def __call__(self, a, b):
        return [x / mx.linalg.norm(x, axis=1, keepdims=True) for x in (self.left(a), self.right(b))]


def contrastive_loss(u, v):
    """Each of this rank's rows must pick its partner among the rows of all ranks."""
    all_u, all_v = px.all_gather((u, v), "dp", tiled=True)  # the ranks' row counts may differ
    # The partner's score needs no label. The usual `rank * len(u) + arange(len(u))` is wrong as
    # soon as the batch does not divide evenly.
    partner = 10 * (u * v).sum(axis=1)
    totals = mx.logsumexp(10 * u @ all_v.T, axis=1) + mx.logsumexp(10 * v @ all_u.T, axis=1)
    return (totals / 2 - partner).mean()


def model_and_batches():
    mx.random.seed(0)
    a = mx.random.normal((75, 6))
    b = mx.tanh(a @ mx.random.normal((6, 10)))
    return Towers(), [(a[i : i + 32], b[i : i + 32]) for i in range(0, 75, 32)]  # 32, 32, 11 rows


def train(epochs):
    """Each epoch's last loss."""
    model, batches = model_and_batches()
    apply, params = px.functional(model)
    opt = px.optimizer(mlx.optimizers.Adam, learning_rate=LEARNING_RATE)

    @px.pmap(axis="dp")
    def step(params, state, batch):
        loss, grads = px.value_and_grad(lambda p: contrastive_loss(*apply(p, *batch)))(params)
        return *opt.update(params, grads, state, donate=True), loss

    state, losses = opt.init(params), []
    for _ in range(epochs):
        for batch in batches:
            params, state, loss = step(params, state, batch)
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    with px.Mesh(dp=-1) as mesh:
        for epoch, loss in enumerate(train(epochs=10)):
            if mesh.rank == 0:
                print(f"epoch {epoch}  loss {loss:.4f}")
