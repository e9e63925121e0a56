"""The bytes that a rank hands to MPI for one all-reduce, as the ranks grow in number."""

from unittest import mock

import numpy as np

import pxmap as px
from benchmarks import tables, world
from pxmap.transport.mpi import MpiTransport

LEAVES, LEAF_BYTES = 16, 2**18
NOTES = f"""\
`px.psum` of {LEAVES} numpy arrays with `transport="mpi"`, counted where the transport posts its
messages, the ranks' agreement included. The figure is bounded, not flat: an all-reduce of *n*
ranks must send at least 2(*n* - 1)/*n* times the data from each, which rises towards 2."""


def bytes_sent(ranks):
    """The most that any rank sends, along an axis of `ranks`."""
    tree = [np.ones(LEAF_BYTES // 4, np.float32) for _ in range(LEAVES)]
    post, sent = MpiTransport.post, []

    def counting(transport, peer, note, buffers=()):
        sent.append(len(note or b"") + sum(buffer.nbytes for buffer in buffers))
        post(transport, peer, note, buffers)

    with px.Mesh(others=-1, dp=ranks, config=px.Config(transport="mpi")):
        px.barrier("dp")  # connects
        with mock.patch.object(MpiTransport, "post", counting):
            np.testing.assert_array_equal(px.psum(tree, "dp"), ranks)
        return int(px.pmax(np.array(sum(sent)), ("others", "dp")))


def main(options):
    rows = []
    for ranks in 2, 4, 8, 16:
        sent = bytes_sent(ranks)
        figures = sent / 2**20, sent / (LEAVES * LEAF_BYTES), 2 * (ranks - 1) / ranks
        rows.append([ranks, *map(tables.figure, figures)])
    world.say(tables.table(["Ranks", "MiB sent by a rank", "Over the data", "Least"], rows))
    world.say(NOTES)
