"""Every kind of generator differs between data ranks, is replayed, and can be made the same."""

import random

import numpy as np
import pytest
import torch
from frameworks import assert_close, assert_same
from optional import mlx, mx

import pxmap as px
from pxmap.backends import generators
from pxmap.transforms.randomness import Streams, same_random

OBJECTS = {
    "torch": (
        lambda: torch.Generator().manual_seed(0),
        lambda g: torch.rand(1, generator=g, device="cpu"),
    ),
    "Generator": (lambda: np.random.default_rng(0), lambda g: g.random()),
    "Philox": (lambda: np.random.Generator(np.random.Philox(0)), lambda g: g.random()),
    "RandomState": (lambda: np.random.RandomState(0), lambda g: g.normal()),
    "Random": (lambda: random.Random(0), lambda g: g.gauss(0, 1)),
}


def seed_host(seed):
    """Seed numpy and Python, and leave each with a spare normal draw."""
    np.random.seed(seed)
    random.seed(seed)
    host_draws()


def host_draws():
    return np.array([np.random.normal(), random.gauss(0, 1)])


def test_the_quick_states_follow_the_public_ones():
    """They read memory whose layout neither numpy nor Python documents."""
    draws = np.random.normal, np.random.rand, lambda: random.gauss(0, 1), random.random
    seed_host(0)
    seen = set()
    for draw in [each for each in draws for _ in range(3)]:
        snapshot = generators.Snapshot()
        seen.add(b"".join(s.random_bytes(state) for s, state in snapshot.states))
        first = draw()
        snapshot.restore()
        assert draw() == first
    assert len(seen) == 12


@pytest.mark.ranks(2)
def test_the_host_generators_differ_by_rank_and_by_call():
    draw = px.pmap(lambda x: host_draws()[None], out_axes=0)
    seed_host(0)
    found = np.concatenate([draw(np.ones(2)), draw(np.ones(2))])
    assert len(set(found.flat)) == 8
    with px.Mesh(dp=2):
        assert_same(*px.all_gather(host_draws(), "dp"))
    seed_host(0)
    assert_same(draw(np.ones(2)), found[:2])


@pytest.mark.ranks(2)
def test_a_call_that_draws_nothing_leaves_the_host_generators():
    seed_host(0)
    expected = [host_draws() for _ in range(3)]
    seed_host(0)
    for each in expected:
        px.pmap(lambda x: None)(np.ones(2))
        assert_same(host_draws(), each)


@pytest.mark.parametrize("kind", OBJECTS)
def test_streams_of_a_generator_object(kind):
    make, draw = OBJECTS[kind]

    def two_calls(label):
        generator, found = make(), []
        for _ in range(2):
            with Streams(label, ["text", generator, generator]) as streams:
                found.append(float(draw(generator)))
            streams.advance(set(streams.drawn))
        return found, float(draw(generator))

    (first, after), (second, other_after) = two_calls("dp 0"), two_calls("dp 1")
    assert len({*first, *second, after}) == 5
    assert after == other_after
    assert two_calls("dp 0") == (first, after)


@pytest.mark.ranks(2)
def test_same_random_is_alike_on_ranks_and_new_at_each_use(fw):
    def draws():
        return np.array([fw.uniform(1).item(), *host_draws()])

    def step(x):
        with same_random():
            first = draws()
        own = draws()
        with same_random():
            return np.stack([first, draws()]), own[None]

    with px.Mesh(dp=2) as mesh:
        fw.seed(mesh.rank)
        seed_host(mesh.rank)
        mapped = px.pmap(step, out_axes=(None, 0))
        found = np.concatenate([*mapped(np.ones(2)), *mapped(np.ones(2))])
        assert len(set(found.flat)) == found.size
    with same_random():  # outside a step too
        outside = draws()
    with px.Mesh(dp=2):
        assert_same(*px.all_gather(outside, "dp"))


class Masked(mlx.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = mx.ones(64)

    def __call__(self, x):
        return x * self.w * mx.array(np.random.rand(*x.shape) + random.random())


@pytest.mark.ranks(2)
def test_a_recomputed_layer_draws_the_same_host_numbers():
    apply, params = px.functional(mlx.nn.Sequential(Masked(), Masked()))

    def loss(p, x):
        y = apply(p, x)
        return y.sum(1).mean(), px.Mean(y.mean(0), len(x))

    grads, masks = px.shard(px.grad(loss, has_aux=True), gather="layer")(params, mx.ones((2, 64)))
    assert_close(list(px.gather(grads).values()), [masks, masks])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", OBJECTS)
def test_items_do_not_repeat_the_draws_of_a_captured_generator(kind):
    make, draw = OBJECTS[kind]

    def run(**options):
        holder = {"generator": make()}
        calls = [
            px.parallel_map(lambda _: float(draw(holder["generator"])), range(4), **options)
            for _ in range(2)
        ]
        return [*calls[0], *calls[1]]

    found = run(placement=lambda n, _: n % 2)
    assert len(set(found)) == 8
    assert run(placement=lambda *_: 1) == found
    own = [make() for _ in range(3)]
    assert px.parallel_map(lambda n: float(draw(own[n])), range(3)) == [float(draw(make()))] * 3


@pytest.mark.ranks(2)
def test_a_recomputed_layer_that_does_not_repeat_itself_is_an_error():
    own = np.random.default_rng(0)
    layer = px.gathered(lambda w, x: x * w * mx.array(own.random(x.shape)))
    step = px.shard(px.grad(lambda w, x: layer(w, x).mean()), gather="layer")
    with pytest.raises(px.PxmapError, match="another result the second time"):
        step(mx.ones(64), mx.ones((2, 64)))


@pytest.mark.ranks(2)
def test_noise_on_sharded_weights_is_that_of_whole_ones(fw):
    def step(w, x):
        w = w - px.grad(lambda w: (x @ w).mean())(w)
        with same_random():
            return w + (torch.randn_like(w) if fw.name == "torch" else mx.random.normal(w.shape))

    def run(transform):
        fw.seed(0)
        return px.gather(transform(step)(fw.normal(0, 3, 8), fw.normal(1, 4, 3)))

    assert_close(run(px.shard), run(px.pmap))
