"""The behaviour that pxmap needs from each private name of torch's."""

import numpy as np
import pytest
import torch
from optional import mx

from pxmap import backends
from pxmap.backends.torch import private
from pxmap.transport.process_groups import gloo_group


def test_flatten_copies_in_logical_order():
    xs = [torch.arange(4).reshape(2, 2).T, torch.tensor(7), torch.zeros(0, 2, dtype=torch.long)]
    flat = private.flatten(xs)
    assert flat.tolist() == [0, 2, 1, 3, 7]
    flat.zero_()
    assert xs[1] == 7


def test_unflatten_gives_views_shaped_like_the_tensors():
    flat = torch.zeros(3)
    parts = private.unflatten(flat, [torch.empty(1, 2), torch.empty(0, 2), torch.empty(())])
    flat += torch.arange(3)
    assert [part.tolist() for part in parts] == [[[0, 1]], [], 2]
    parts[0].add_(1)
    assert (private.version(parts[0]), private.version(parts[2])) == (1, 0)


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_frames_are_watched_only_under_compile():
    seen = []

    @torch.compiler.disable(recursive=False)
    def look():
        seen.append(private.watching_frames())

    torch.compile(lambda x: (look(), x + 1), backend="eager")(torch.ones(1))
    assert (seen, private.watching_frames()) == ([True], False)


def test_batchnorm_is_the_base_of_batch_norms_only():
    for name in "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "SyncBatchNorm":
        assert issubclass(getattr(torch.nn, name), private.BatchNorm)
    assert not issubclass(torch.nn.InstanceNorm2d, private.BatchNorm)
    lazy = torch.nn.LazyBatchNorm1d()
    lazy(torch.ones(2, 3))
    assert isinstance(lazy, private.BatchNorm)


def test_inside_torch_func():
    seen = [private.inside_torch_func()]
    for transform in torch.func.grad, torch.func.vmap:
        transform(lambda x: seen.append(private.inside_torch_func()) or x.sum())(torch.ones(2))
    assert seen == [False, True, True]


def test_any_autocast():
    assert not private.any_autocast()
    with torch.autocast("cpu"):
        assert private.any_autocast()


def test_no_autocast():
    x = torch.ones(2, 2)
    with torch.autocast("cpu"):
        with private.no_autocast():
            assert (x @ x).dtype == torch.float32
        assert (x @ x).dtype == torch.bfloat16


def test_the_parameter_table_takes_plain_tensors():
    layer = torch.nn.Linear(1, 1, bias=False)
    private.parameter_table(layer)["weight"] = torch.full((1, 1), 3.0)
    assert layer(torch.ones(1)).item() == 3


def test_after_backward_runs_once_every_gradient_is_there():
    x, seen = torch.ones((), requires_grad=True), []
    y = x * 3
    y.register_hook(lambda _: private.after_backward(lambda: seen.append(x.grad.item())))
    y.backward()
    assert seen == [3]


def test_a_matcher_notices_shapes_dtypes_and_devices():
    match = private.matcher([torch.ones(2, 3), torch.ones(())])
    assert match(torch.zeros(2, 3), torch.zeros(()))
    for other in torch.ones(3, 2), torch.ones(2, 3).half(), torch.ones(2, 3, device="meta"):
        assert not match(other, torch.ones(()))


def test_has_saved_tensor_hooks():
    assert not private.has_saved_tensor_hooks()
    with torch.autograd.graph.save_on_cpu():
        assert private.has_saved_tensor_hooks()


def test_base_and_version():
    x = torch.ones(2, 2)
    assert private.base(x.T[0]) is private.base(x) is x
    before = private.version(x)
    x.T.add_(1)
    assert private.version(x.detach()) == before + 1


def test_each_run_of_an_arena_is_one_user_of_its_memory():
    runs = private.unflatten(torch.zeros(3), [torch.empty(1)] * 3)
    assert private.most_memory_users([torch.zeros(1), runs[0]]) == 3


def test_owns_its_memory():
    x = torch.zeros(3)
    for share in torch.detach, torch.Tensor.numpy, torch.Tensor.__dlpack__, lambda x: x[1:]:
        assert private.owns_its_memory(x)
        other = share(x)
        assert not private.owns_its_memory(x)
        del other


def test_grad_leaves_no_trace_and_allows_unused_leaves():
    used, unused, other = (torch.ones(2, requires_grad=True) for _ in range(3))
    found = private.grad([(3 * used * other).sum()], [torch.tensor(2.0)], [used, unused])
    assert (found[0].tolist(), found[1], used.grad, other.grad) == ([6, 6], None, None, None)


@pytest.mark.parametrize("cls", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "lr": torch.tensor(0.1)}])
def test_fused_adam_gives_the_bits_of_its_class(cls, options):
    theirs = [torch.arange(5.0, dtype=dtype, device="cpu") for dtype in (torch.float, torch.half)]
    ours, optimizer = (
        [p.clone() for p in theirs],
        cls(theirs, weight_decay=0.1, fused=True, **options),
    )
    moments = [list(map(torch.zeros_like, ours)) for _ in range(2 + ("amsgrad" in options))]
    for step in torch.arange(1.0, 4.0, device="cpu"):
        for p in theirs:
            p.grad = (p + 1).sin()
        optimizer.step()
        private.fused_adam(
            [p.grad for p in theirs], [ours, *moments], step, optimizer.param_groups[0]
        )
    assert all(map(torch.equal, ours, theirs))


def test_swap_keeps_the_object_and_its_hooks_but_not_under_a_graph():
    x, other = (torch.full((2,), value, requires_grad=True) for value in (1.0, 2.0))
    x.register_hook(torch.neg)
    assert list(map(bool, private.gradient_settings(x))) == [True, True, False]
    assert private.swap(x, other)
    loss = (x * x).sum()
    assert not private.swap(x, other)
    loss.backward()
    assert (x.grad.tolist(), other.tolist()) == ([-4, -4], [1, 1])


def test_a_modules_tables_are_its_own():
    layer = torch.nn.BatchNorm1d(2)
    assert private.child_table(torch.nn.Sequential(layer)) == {"0": layer}
    assert private.buffer_table(layer)["running_mean"] is layer.running_mean
    layer.register_buffer("table", torch.ones(1), persistent=False)
    assert private.cache_names(layer) == {"table"}
    assert private.is_built_module(layer)
    assert not private.is_built_module(object.__new__(torch.nn.Linear))


def test_what_the_end_of_a_loss_s_graph_shows():
    import torch.nn.functional as F

    from pxmap.backends.torch import losses

    def read(loss):
        return [(x.kind, float(x.count)) for x in losses.read(loss, True).averages]

    x, y = torch.randn(4, 3, requires_grad=True), torch.tensor([0, 1, -100, 2])
    none = torch.zeros(4, 3, dtype=torch.bool)
    assert read(F.cross_entropy(x, y)) == [("labels", 3)]
    assert read(F.cross_entropy(x.T[None], y[None], label_smoothing=0.1)) == [("labels", 3)]
    assert read(x.mean(0).mean() + F.mse_loss(x[1:], x[:3].detach())) == [("size", 12), ("size", 9)]
    assert read(x.sum() / 5 - x.sum() / torch.tensor(7)) == [("number", 5), ("divisor", 7)]
    one = torch.tensor(1)
    for empty in x * none, x.masked_fill(~none, 0), x.where(none, 0), x[none]:
        assert read(empty.sum() / one) == [("divisor", 0)]
    assert read(F.cross_entropy(x, y * 0 - 100, reduction="sum") / one) == [("divisor", 0)]


def test_what_mlx_s_drawing_of_a_graph_shows():
    import mlx.core as mx

    from pxmap.backends.mlx import losses

    x, mask = mx.array([1.0, 2.0]), mx.array([1, 0])
    assert losses.divides_by(2 * (x * mask).sum() / mask.sum() + x.mean(), [x, mask]) == [1]
    assert losses.divides_by((x / mask).mean(), [x, mask]) == []


def test_a_process_group_gathers_into_and_scatters_from_one_flat_tensor():
    """NCCL's group has these methods from the same base class as Gloo's."""
    group = gloo_group(torch.distributed.HashStore(), 0, 1, "127.0.0.1")
    for method in group._allgather_base, group._reduce_scatter_base:
        method(out := torch.zeros(3), torch.arange(3.0)).wait()
        assert out.tolist() == [0, 1, 2]


def test_a_paused_compiler_can_be_resumed():
    def inner():
        compiled, _ = backends.resumed(lambda x: (backends.compiling(), x + 1))(torch.ones(1))
        return backends.dynamo.callback() is None, compiled

    assert torch.compile(backends.eager(inner), backend="eager")() == (True, True)
    assert backends.eager(inner)() == (True, False)


def test_mlx_reads_what_numpy_wrote_into_a_compiled_graph():
    compiling = backends.of(mx.ones(1)).compiling

    def f(token):
        memory, [x] = compiling.blanks(token, [((2,), np.dtype("f4"))])
        other, [y] = compiling.blanks(token, [((2,), np.dtype("f4"))])
        return memory, other, x - y

    first, second, result = compiling.native(f)(compiling.TOKEN)
    mx.eval(first, second)
    compiling.fill(first, [mx.array([5.0, 7.0])])
    compiling.fill(second, [mx.ones(2)])
    assert result.tolist() == [4, 6]


def test_mlx_tells_changed_and_differentiated_arrays():
    a, b, seen = mx.ones(2), mx.ones(2), []
    backend = backends.of(a)
    pairs = [(x, backend.copy(x)) for x in (a, b)]
    b += 1
    assert backend.compiling.unchanged(pairs) == [True, False]
    mx.grad(lambda x: seen.extend(map(backend.compiling.is_transformed, ([x], [a]))) or x.sum())(b)
    assert seen == [True, False]
