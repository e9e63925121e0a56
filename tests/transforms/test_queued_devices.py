"""On a GPU the host must not read arrays in a steady step. Here the CPU takes that path."""

from unittest import mock

import pytest
import torch
from frameworks import assert_close

import pxmap as px
from pxmap import backends
from pxmap.collectives import flat_tree


@pytest.mark.ranks(3)
@pytest.mark.parametrize("queued", [(0, 1, 2), (1,)], ids=["all", "one"])
def test_the_loss_and_aux_are_reduced_without_being_read(queued):
    def loss_fn(w, x):
        return (w * x).mean(), {"rows": px.Sum((x > 0).sum()), "top": x.abs().mean()}

    x, rank = torch.tensor([1.0, 3.0]), px.Mesh(dp=3).rank  # rank 2 has no rows
    step = px.pmap(px.value_and_grad(loss_fn, has_aux=True))
    flat_tree._signatures.cache_clear()  # plans remember which arrays are read on every call
    with (
        mock.patch("pxmap.backends.devices.is_async", return_value=rank in queued),
        mock.patch("pxmap.backends.number", side_effect=backends.number) as number,
    ):
        found = [step(torch.tensor(2.0), x)]
        number.reset_mock()  # the first call's check does read
        found += [step(torch.tensor(2.0), x) for _ in range(2)]
    flat_tree._signatures.cache_clear()
    assert_close(found, [((4.0, {"rows": 2, "top": 2.0}), 2.0)] * 3)
    if len(queued) == 3:
        assert not [call for call in number.call_args_list if torch.is_tensor(call.args[0])]
