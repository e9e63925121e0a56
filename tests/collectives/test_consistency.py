"""What ranks compare on the calls between the thorough ones."""

import ml_dtypes
import numpy as np
import pytest
import torch
from frameworks import to_numpy

import pxmap as px
from pxmap import backends
from pxmap.collectives.consistency import Replicated, check_replicated
from pxmap.collectives.flat_tree import FlatTree
from pxmap.mesh.group import group_of


@pytest.mark.parametrize("dtype", ["f4", "f2", ml_dtypes.bfloat16, "i8", "u1", "?", "c8"])
def test_a_sample_holds_the_entries_at_its_positions(fw, dtype):
    whole = fw.exact((np.arange(600).reshape(20, 30) % 101).astype(dtype))
    positions = np.array([[0, 7, 299], [1, 31, 298]])
    for xs in [whole, whole[5:]], [whole.T, whole[::2]], [to_numpy(whole), to_numpy(whole).T]:
        expected = [to_numpy(x).reshape(-1)[at] for x, at in zip(xs, positions, strict=True)]
        assert backends.of(xs[0]).sample(xs, positions) == np.concatenate(expected).tobytes()


def test_a_sample_of_parameters_is_that_of_their_values():
    weight, positions = torch.nn.Parameter(torch.arange(12.0).view(3, 4)), np.array([[1, 11]])
    assert np.frombuffer(backends.of(weight).sample([weight], positions), "f4").tolist() == [1, 11]
    assert np.frombuffer(backends.of(weight).sample([weight.T], positions), "f4")[0] == 4


@pytest.mark.ranks(2)
def test_drift_in_one_large_array_shows_by_the_next_step(fw):
    def step(params, noisy, x):
        return params | {"b": params["b"] + noisy * fw.uniform(50, 50)}

    mapped, params = px.pmap(step), {name: fw.normal(0, 50, 50) for name in "abc"}
    for _ in range(4):
        params = mapped(params, 0, np.ones(2))
    with pytest.raises(px.PxmapError, match=r'\["b"\] differs between rank 0 and rank 1'):
        mapped(mapped(params, 1, np.ones(2)), 0, np.ones(2))


@pytest.mark.ranks(2)
def test_one_entry_of_a_batch_shows_on_any_call(fw):
    mesh = px.Mesh(dp=2)
    batch = np.zeros((4, 2048))
    batch[2, 77] = mesh.rank
    claim = Replicated("batch", FlatTree.of(fw.array(batch)), "Pass one batch.", always=True)
    with pytest.raises(px.PxmapError, match="batch differs between rank 0 and rank 1"):
        check_replicated(group_of(mesh, ("dp",)), "pmap", [claim], False, None)
