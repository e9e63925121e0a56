"""The MLX suite's steps, in a job whose only link is MLX's ring, over loopback.

It is a job of its own because the link is chosen when a job starts.
"""

from functools import partial

import mlx.core as mx

from benchmarks import training, world
from benchmarks.suites import mlx
from benchmarks.systems import Systems

SYSTEMS = Systems({name: mlx.SYSTEMS[name] for name in ("floor", "pmap")})
ON_THE_RING = [setting for setting in mlx.AVERAGING if setting["backend"] == "ring"]
SYSTEMS.add("mlx-dp-compiled", settings=ON_THE_RING, peer_of=["pmap"])(mlx.mlx_dp_compiled)


def main(options):
    world.say(f"All on {mx.default_device().type.name}, with the ring's addresses on loopback.")
    one_device = partial(mlx.native_step, split=False)
    training.compare(SYSTEMS, options, one_device=one_device, to_array=mx.array)
