"""The benchmark's own view of its ranks, independent of the systems under test."""

from functools import cache


@cache
def comm():
    # Imported late: MLX can only join MPI if it is the first to initialise it.
    from mpi4py import MPI

    return MPI.COMM_WORLD.Dup()


def rank():
    return comm().rank


def say(text):
    if text and rank() == 0:
        print(text, end="\n\n", flush=True)
