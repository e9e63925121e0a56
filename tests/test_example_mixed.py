"""The GPT on MLX and torch ranks together."""

import pytest
from frameworks import assert_close, assert_same
from scripts import TEXT, example

import pxmap as px


@pytest.mark.ranks(2)
@pytest.mark.parametrize("transform", ["pmap", "shard"])
def test_a_mixed_mesh_follows_a_torch_mesh(transform):
    def run(axis):
        data, _ = example("corpus").load(TEXT, 16)
        sizes = {"steps": 8, "rows": 7, "width": 16, "context": 16}
        with px.Mesh(dp=axis):
            steps = example("mixed_gpt").train(data, transform=getattr(px, transform), **sizes)
            losses, weights = zip(*steps, strict=True)
            last = px.gather(weights[-1])
            assert_same(last, px.broadcast(last, "dp"))
        return losses

    losses = run(px.Axis(["cpu", "mlx"], shares=(1, 3)))
    assert losses[-1] < losses[0]
    assert_close(losses, run(["cpu", "cpu"]), 1e-4)
