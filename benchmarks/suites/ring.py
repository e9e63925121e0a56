"""The MLX suite's steps, in a job whose only link is MLX's ring, over loopback.

It is a job of its own because the link is chosen when a job starts.
"""

from benchmarks import world
from benchmarks.suites import mlx
from benchmarks.systems import Systems

SYSTEMS = Systems(pmap=mlx.SYSTEMS["pmap"])
ON_THE_RING = [setting for setting in mlx.AVERAGING if setting["backend"] == "ring"]
SYSTEMS.add("mlx-dp", settings=ON_THE_RING, peer_of=["pmap"])(mlx.mlx_dp)


def main(options):
    mlx.compare(SYSTEMS, options)
    world.say("Here the only link of both is MLX's ring, over loopback.")
