"""An optimizer's step on parts leaves the whole weights beside them equal on every rank."""

import pytest
import torch

import pxmap as px


@pytest.mark.ranks(2)
def test_uneven_parts_in_half_precision():
    torch.manual_seed(0)
    params = {"a": torch.randn(33, 5), "b": torch.randn(200)}
    params = {name: x.bfloat16() for name, x in params.items()}
    opt = px.optimizer(torch.optim.SGD, lr=0.37)
    step = px.tensor_parallel(opt.update, {"a": "column"})
    state = opt.init(params)
    for _ in range(20):
        grads = {name: torch.randn(x.shape).bfloat16() for name, x in params.items()}
        params, state = step(params, grads, state)
    with px.Mesh(tp=2):
        assert torch.equal(*px.all_gather(params["b"], "tp"))
