"""px.launch and direct calls, from this process, which no launcher started."""

import dataclasses
import functools
import importlib
import os
import pickle
import random
import sys
import textwrap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from frameworks import assert_close, assert_same, to_numpy
from models import llama, mlp, module_state, next_token_loss, token_batch
from optional import mlx, mx

import pxmap as px

MESH = px.Mesh(dp=2)
SCALE = np.ones(1)


def scaled(x):
    return x * SCALE


def pmap(f, **options):
    return px.pmap(f, mesh=MESH, **options)


def test_launch_runs_a_closure_on_every_rank_after_the_framework_has_been_used(fw):
    w = fw.normal(0, 3, 3)
    product = to_numpy(w @ w)

    def work(scale, *, shift):
        return px.psum((w @ w) * scale * (MESH.rank + 1), "dp") + shift, os.getpid()

    result, pid = px.launch(work, 2, shift=1, mesh=MESH)
    assert_close(result, 6 * product + 1)
    assert pid != os.getpid()
    with MESH:
        assert px.launch(os.getpid) == pid


@pytest.mark.ranks(1, 2)
def test_under_a_launcher_launch_just_calls():
    mesh, seen = px.Mesh(dp=-1), []
    assert px.launch(lambda: seen.append(px.axis_size("dp")) or mesh.rank, mesh=mesh) == mesh.rank
    assert seen == [mesh.size]


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("transform", [px.pmap, px.shard])
def test_training_follows_one_device(fw, transform, donate):
    apply, params = px.functional(mlp(fw, 3, 200, 200, 1))
    opt = px.optimizer(fw.optim.SGD, **{fw.lr: lambda step: 0.01 / (1 + step)}, momentum=0.9)

    def train_step(params, state, x):
        loss, grads = px.value_and_grad(lambda p: (apply(p, x) ** 2).mean())(params)
        return *opt.update(params, grads, state, donate=donate), loss

    def train(step):
        own = px.tree.map(lambda p: p + 0, params)
        state, losses = opt.init(own), []
        for rows in 5, 1, 4:
            own, state, loss = step(own, state, fw.normal(rows, rows, 3))
            losses.append(loss)
        return px.gather(own), losses

    assert_close(train(transform(px.accumulate(train_step, 2), mesh=MESH)), train(train_step))


def test_a_language_model_travels(fw):
    apply, params = px.functional(llama(fw))

    def loss(params, tokens):
        return next_token_loss(fw, lambda x: apply(params, x), tokens)

    tokens = token_batch(fw, 3)
    found = px.value_and_grad(pmap(loss, out_axes="mean"))(params, tokens)
    assert_close(found, fw.value_and_grad(loss, params, tokens))


def test_mlx_functions_and_dtypes_travel():
    layer = mlx.nn.TransformerEncoderLayer(4, 2, activation=mlx.nn.relu)
    dtype, exp, stream, x = mx.bfloat16, mx.exp, mx.default_stream(mx.cpu), mx.ones((3, 2, 4))

    def f(x):
        return exp(layer(x, None), stream=stream).astype(dtype)

    assert_close(pmap(f, out_axes=0)(x), f(x), 1e-2)


def test_an_mlx_transform_is_never_taken_for_the_function_inside():
    slope = mx.grad(lambda x: (x**2).sum())
    with pytest.raises(px.PxmapError, match="Apply that transform inside"):
        pmap(lambda x: slope(x), out_axes=0)(mx.ones(2))


def test_a_compiled_torch_function_travels():
    double = torch.compile(lambda x: 2 * x)
    assert pmap(lambda x: double(x), out_axes=0)(torch.ones(3)).tolist() == [2, 2, 2]


def test_arrays_arrive_bit_for_bit(fw):
    values = np.random.default_rng(0).normal(size=(3, 20_000)) * 50
    dtypes = ["bool", "int8", "int64", "float16", "bfloat16", "float64", "complex64"]
    arrays = [fw.array(values, dtype) for dtype in dtypes]
    sent = [arrays, arrays[3].T, arrays[2][0, 0], arrays[2][:0], np.array(["a"]), np.float32(2)]
    assert_same(px.launch(lambda: sent, mesh=MESH), sent)


def test_results_are_private():
    step = pmap(lambda w, x: w + 1)
    kept = [step(np.full(100_000, n), np.ones(2))[1:] for n in range(5)]
    assert [set(x.tolist()) for x in kept] == [{n + 1} for n in range(5)]


def test_nothing_goes_stale(monkeypatch, tmp_path):
    w = torch.ones(2)
    step = pmap(lambda x: scaled(x) * float(w.sum()), out_axes=0)
    assert step(np.ones(2)).tolist() == [2, 2]
    w.numpy()[:] = 3  # behind torch's back
    monkeypatch.setitem(globals(), "SCALE", np.full(1, 10))
    assert step(np.ones(2)).tolist() == [60, 60]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLOUR", "teal")
    found = px.launch(lambda: (os.getcwd(), os.environ["COLOUR"]), mesh=MESH)
    assert found == (os.getcwd(), "teal")
    px.launch(os.chdir, "..", mesh=MESH)
    assert px.launch(os.getcwd, mesh=MESH) == os.getcwd()


@pytest.fixture
def write_module(monkeypatch, tmp_path):
    """Writes a module of the user's own, and loads or reloads it."""
    monkeypatch.syspath_prepend(tmp_path)
    names = set()

    def write(name, source):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        names.add(name)
        return importlib.reload(importlib.import_module(name))

    yield write
    for name in names:
        del sys.modules[name]


def test_a_reloaded_module_is_reloaded_on_the_ranks(write_module):
    for answer in 1, 22:
        thing = write_module("edited", f"class Thing:\n    answer = {answer}").Thing()
        assert px.launch(getattr, thing, "answer", mesh=MESH) == answer


def test_so_is_one_that_only_another_module_imports(write_module):
    write_module("inner", "answer = 1")
    outer = write_module("outer", "import inner\nclass Thing:\n    get = lambda _: inner.answer")
    assert px.launch(outer.Thing().get, mesh=MESH) == 1
    write_module("inner", "answer = 22")
    assert px.launch(outer.Thing().get, mesh=MESH) == 22


SETTINGS = """
    import threading
    import numpy as np

    RATE, TOTAL, MISSING, LOCK = 1, np.zeros(1), object(), threading.Lock()

    def locked():
        return LOCK.locked()

    def rate(given=MISSING):
        return RATE if given is MISSING else given

    def set_rate(value):
        global RATE
        RATE = value

    class Model:
        def rate(self, given=MISSING):
            return RATE if given is MISSING else given
"""


def test_what_is_reached_through_a_module_does_not_go_stale(write_module):
    settings = write_module("settings", SETTINGS)
    settings.RATE = 2
    assert px.launch(lambda: settings.RATE, mesh=MESH) == 2
    settings.RATE = 3
    assert px.launch(lambda: (settings.rate(), settings.Model().rate()), mesh=MESH) == (3, 3)
    found = px.launch(lambda: (settings.rate(), settings.locked(), bool(settings.LOCK)), mesh=MESH)
    assert found == (3, False, True)
    with pytest.raises(px.PxmapError, match="changed a captured array"):
        pmap(lambda x: settings.TOTAL.fill(1))(np.ones(2))


def test_a_list_that_is_reached_through_a_module_changes_as_on_one_device(write_module):
    history = write_module("history", "SIZES = []")
    for rows in 3, 4:
        pmap(lambda x: history.SIZES.append(px.psum(len(x), "dp")))(np.ones(rows))
    assert history.SIZES == [3, 4]


def test_a_modules_functions_and_classes_share_their_globals(write_module):
    settings = write_module("shared_settings", SETTINGS)
    set_rate, model = settings.set_rate, settings.Model()
    assert px.launch(lambda: set_rate(5) or model.rate(), mesh=MESH) == 5
    assert px.launch(model.rate, mesh=MESH) == 1
    px.explain(lambda: set_rate(7))
    assert settings.RATE == 1


def test_a_scripts_cached_functions_travel_and_its_classes_pickle_on_the_ranks():
    @functools.cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    members = {"__module__": "__main__", "size": functools.cached_property(lambda _: fibonacci(10))}
    batch = type("Batch", (), members)()
    assert px.launch(lambda: pickle.loads(pickle.dumps(batch)).size, mesh=MESH) == 55


def test_a_local_class_comes_back_as_itself():
    scale = 1

    @dataclasses.dataclass
    class Batch:
        x: np.ndarray

        def total(self):
            return self.x.sum() * scale

    result = pmap(lambda batch: Batch(batch.x * 2), out_axes=0)(Batch(np.ones(3)))
    scale = 10
    assert type(result) is Batch
    assert result.total() == 60


def test_grad_mode_and_autocast_go_along():
    layer = torch.nn.Linear(2, 2)
    step, x = pmap(lambda x: layer(x), out_axes=0), torch.ones(3, 2)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert (step(x).dtype, step(x).requires_grad) == (torch.bfloat16, False)
    with torch.inference_mode():
        assert not step(x).requires_grad
    assert (step(x).dtype, step(x).requires_grad) == (torch.float32, True)
    with torch.device("meta"):
        assert px.launch(lambda: torch.ones(1).is_meta, mesh=MESH)


def test_matmul_precision_and_cudnns_flags_go_along():
    def settings():
        cudnn = torch.backends.cudnn
        return torch.get_float32_matmul_precision(), cudnn.allow_tf32, cudnn.benchmark

    def choose(precision, allow_tf32, benchmark):
        torch.set_float32_matmul_precision(precision)
        torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = allow_tf32, benchmark

    usual = settings()
    try:
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        assert px.launch(lambda: torch.backends.cuda.matmul.fp32_precision, mesh=MESH) == "tf32"
        choose("medium", False, True)
        assert px.launch(settings, mesh=MESH) == ("medium", False, True)
    finally:
        choose(*usual)
    assert px.launch(settings, mesh=MESH) == usual


def test_native_autodiff_from_outside_is_refused(fw):
    mean = pmap(lambda w, x: (w * x).mean(), out_axes="mean")
    with pytest.raises(px.PxmapError, match="native autodiff cannot see through"):
        fw.grad(lambda w: mean(w, fw.array([1.0, 2.0])) + w, fw.array(1.0))


def test_draws_follow_the_callers_seed(fw):
    step, x = pmap(lambda x: fw.uniform(*x.shape), out_axes=0), fw.array([0.0, 0.0])

    def draws():
        fw.seed(7)
        random.seed(7)
        return [*step(x).tolist(), *step(x).tolist(), px.launch(lambda: random.random(), mesh=MESH)]

    first = draws()
    assert len({*first, random.random()}) == 6
    assert draws() == first


def test_numpys_generator_moves_as_on_one_device():
    def draws(draw):
        np.random.seed(3)
        return [(draw(), draw(), np.random.normal()) for _ in range(3)]

    assert draws(lambda: px.launch(lambda: np.random.normal(), mesh=MESH)) == draws(
        np.random.normal
    )


def test_captured_generators_move_as_on_one_device():
    def draws(transform):
        own = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
        generator = torch.Generator().manual_seed(0)
        step = transform(
            lambda x: [*(g.random() for g in own), torch.rand((), generator=generator).item()]
        )
        return [step(np.ones(2)) for _ in range(3)]

    assert draws(pmap) == draws(lambda f: f)


@pytest.mark.parametrize("draw", [random.random, random.gauss, np.random.normal])
def test_a_function_imported_from_random_uses_the_global_generator(draw):
    assert len({*px.parallel_map(lambda _: draw(), range(4), mesh=MESH)}) == 4
    assert px.launch(draw, mesh=MESH) != px.launch(draw, mesh=MESH)


def test_buffers_are_copied_back(fw):
    ours, theirs = batchnorm(fw), batchnorm(fw)
    apply, params = px.functional(ours)
    for seed in 0, 1:
        x = fw.normal(seed, 5, 3)
        assert_close(pmap(apply, out_axes=0)(params, x), theirs(x))
    assert_close(module_state(ours), module_state(theirs))


def batchnorm(fw):
    return fw.nn.Sequential((fw.nn.BatchNorm1d if fw.name == "torch" else fw.nn.BatchNorm)(3))


def test_buffers_are_copied_back_from_every_stage(fw):
    modules = [batchnorm(fw), batchnorm(fw)]
    ours, theirs = fw.nn.Sequential(*modules), fw.nn.Sequential(batchnorm(fw), batchnorm(fw))
    layers, params = zip(*(px.functional(m, sync_batchnorm=False) for m in modules), strict=True)
    with px.Mesh(pp=2):
        loss = px.pipeline(list(layers), microbatches=2, loss=lambda y, _: y.mean())
        for seed in 0, 1:
            x = fw.normal(seed, 6, 3)
            px.value_and_grad(loss)(list(params), (x, x))
            theirs(x[:3]), theirs(x[3:])
    assert_close(module_state(ours), module_state(theirs))


def test_a_pipeline_sees_the_present_values_of_what_its_layers_capture():
    with px.Mesh(pp=2):
        scale = 2
        f = px.pipeline([lambda _, x: x * scale] * 2, microbatches=1)
        assert f([{}, {}], torch.ones(1)).item() == 4
        scale = 3
        assert f([{}, {}], torch.ones(1)).item() == 9


def test_a_buffer_that_two_stages_change_is_an_error(fw):
    apply, params = px.functional(norm := batchnorm(fw), sync_batchnorm=False)
    with px.Mesh(pp=2), pytest.raises(px.PxmapError, match=r'running_mean" .* on two stages'):
        px.pipeline([apply, apply], microbatches=1)([params, params], fw.normal(0, 4, 3))
    assert_same(module_state(norm), module_state(batchnorm(fw)))


def test_buffers_that_differ_between_replicas_come_from_rank_0(fw):
    ours, theirs, x = batchnorm(fw), batchnorm(fw), fw.normal(0, 6, 3)
    apply, params = px.functional(ours, sync_batchnorm=False)
    pmap(apply, out_axes=0)(params, x)
    theirs(x[:3])
    assert_close(module_state(ours), module_state(theirs))


def test_generators_are_copied_back_from_every_stage():
    def draws(stages):
        first, second = np.random.default_rng(0), torch.Generator().manual_seed(0)
        layers = [
            lambda _, x: x + first.random(),
            lambda _, x: x + torch.rand((), generator=second),
        ]
        with px.Mesh(pp=stages):
            f = px.pipeline(layers, microbatches=1)
            return [f([{}, {}], torch.zeros(1)).item() for _ in range(3)]

    assert draws(2) == draws(1)


def test_a_change_to_a_captured_array_is_an_error(fw):
    totals = {"seen": fw.array([0.0])}

    def in_place(x):
        totals["seen"] += 1

    def replace_on_one_rank(x):
        if MESH.rank == 1:
            totals["seen"] = totals["seen"] + 1

    with pytest.raises(px.PxmapError, match=r"changed .* `totals.seen`.*px\.launch"):
        pmap(in_place)(np.ones(2))
    with pytest.raises(px.PxmapError, match=r"totals\[.seen.\] differs.*in place"):
        pmap(replace_on_one_rank)(np.ones(2))
    assert totals["seen"].tolist() == [0]


def test_replacing_a_captured_sharded_value_is_an_error():
    state = {"ema": px.scatter(np.ones(3), mesh=MESH)}
    assert pmap(lambda x: (state["ema"] + 1).sum())(np.ones(2)) == 6
    with pytest.raises(px.PxmapError, match="replaced a captured array, a Sharded"):
        pmap(lambda x: state.update(ema=state["ema"] + 1))(np.ones(2))


def test_an_array_put_into_an_argument_must_be_returned():
    def update(params, x):
        params["w"] = params["w"] + 1

    assert pmap(lambda p, x: update(p, x) or p)({"w": np.ones(1)}, np.ones(2))["w"] == 2
    with pytest.raises(px.PxmapError, match=r"put a new array into an argument, `args\.0\.w`"):
        pmap(update)({"w": np.ones(1)}, np.ones(2))


def test_a_native_training_step_is_an_error_but_a_native_gradient_is_not():
    layer, other = torch.nn.Linear(1, 1), mlx.nn.Linear(1, 1)
    with pytest.raises(px.PxmapError, match=r"\.grad of a captured array, `layer\.weight`"):
        pmap(lambda x: layer(x).sum().backward())(torch.ones(2, 1))

    def gradient(x):
        return px.pmean(mlx.nn.value_and_grad(other, lambda: other(x).mean())()[1], "dp")

    assert pmap(gradient)(mx.array([[1.0], [3.0]]))["weight"].item() == 2


def test_arguments_change_in_place_as_on_one_device(fw):
    def step(w, x):
        w += px.psum(x.sum(), "dp")
        return w

    w = fw.array(np.zeros(10_000))
    assert pmap(step)(w, fw.array([1.0, 2.0, 3.0])) is w
    assert set(w.tolist()) == {6}


def test_rows_changed_in_place_reach_the_caller():
    x = np.ones(10_000)
    pmap(lambda x: x.fill(0))(x)
    assert not x.any()


def test_what_cannot_be_sent_is_explained():
    lock = threading.Lock()
    with pytest.raises(px.PxmapError, match=r"does not pickle .*lock"):
        px.launch(lambda: lock.locked(), mesh=MESH)
    with pytest.raises(px.PxmapError, match=r"sent back .*lock"):
        px.launch(lambda: threading.Lock(), mesh=MESH)
    with pytest.raises(px.PxmapError, match="Pass the whole batch"):
        pmap(np.sum)(px.local(np.ones(2)))
    with pytest.raises(px.PxmapError, match="takes a function first"):
        px.launch(MESH)


def test_calls_after_the_first_are_not_first_calls():
    def outer(x):
        inner(x)
        return inner.history.calls

    inner = px.pmap(lambda x: None, "tp", in_axes=None)
    step = px.pmap(outer, mesh=px.Mesh(dp=2, tp=1))
    assert [step(np.ones(2)) for _ in range(3)] == [1, 2, 3]


def test_stats_show_rank_0s_communication():
    mesh = px.Mesh(dp=2)
    for _ in range(2):
        px.launch(px.psum, np.ones(4), "dp", mesh=mesh)
    found = mesh.stats(reset=True)["dp"]["psum"]
    assert (found["calls"], found["bytes"], mesh.stats()) == (2, 64, {})


def test_prints_reach_sys_stdout(capsys):
    def talk():
        print(f"é{MESH.rank}")
        os.write(2, b"x" * 200_000)  # more than a pipe holds

    px.launch(talk, mesh=MESH)
    out, err = capsys.readouterr()
    assert (sorted(out.split()), err) == (["é0", "é1"], "x" * 400_000)


def test_an_exception_keeps_its_type_rank_and_traceback_and_the_pool_lives():
    class Odd(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")
            self.lock = threading.Lock()

    def fail(x):
        if MESH.rank == 1:
            raise Odd(1, 2) from KeyError("the cause")
        return px.psum(x, "dp")

    kept = px.scatter(np.arange(3.0), mesh=MESH)
    with pytest.raises(Odd) as caught:
        pmap(fail)(np.ones(2))
    [note] = caught.value.__notes__
    assert str(caught.value) == "1 and 2"
    for part in "rank 1 of 2", __file__, "raise Odd(1, 2)", "KeyError: 'the cause'":
        assert part in note
    assert px.gather(kept).tolist() == [0, 1, 2]


def test_a_rank_that_calls_exit_does_not_end_the_caller():
    with pytest.raises(px.PxmapError, match="rank 0 raised SystemExit: 0"):
        px.launch(sys.exit, 0, mesh=MESH)


def test_threads_take_turns():
    with ThreadPoolExecutor(3) as threads:
        sums = threads.map(lambda n: px.launch(px.psum, n, "dp", mesh=MESH), range(9))
        assert list(sums) == list(range(0, 18, 2))


def test_closures_keep_their_shared_variables_recursion_and_submodules():
    import xml.dom.minidom

    count = 0

    def add(n=1):
        nonlocal count
        count += 1
        return n and add(n - 1)

    def work():
        add(2)
        return count, xml.dom.minidom.parseString("<a/>").firstChild.tagName

    assert px.launch(work, mesh=MESH) == (3, "a")


def test_captured_arrays_are_freed_after_each_call(tmp_path):
    weight = np.ones(2)

    def recursive(n):  # it is in a cycle, with what it captures
        weakref.finalize(weight, (tmp_path / str(MESH.rank)).touch)
        return n and recursive(n - 1)

    px.launch(recursive, 0, mesh=MESH)
    assert px.launch(lambda: (tmp_path / "0").exists(), mesh=MESH)


def test_a_modules_own_weights_travel_only_if_something_else_reaches_them(fw):
    module, x = mlp(fw, 3, 2, 1), fw.normal(0, 4, 3)
    apply, params = px.functional(module)
    first = (module if fw.name == "torch" else module.layers)[0]
    params = px.tree.map(lambda p: p + 1, params)

    def both(params, x):
        return apply(params, x), first(x)

    def without_values(_):
        own = apply.weights.read().values()
        return [getattr(w, "is_meta", False) or bool(np.isnan(to_numpy(w)).all()) for w in own]

    assert_close(pmap(both, out_axes=0)(params, x), both(params, x))
    assert pmap(without_values)(x) == [True] * 4


class Cache:
    """Like a key-value cache, it starts empty, and then grows or is written in place."""

    def __init__(self):
        self.keys, self.total, self.offset = None, None, 0

    def add(self, x):
        if self.keys is None:
            self.keys, self.total = [], x * 0
        self.keys.append(x * 2)
        self.total += x
        self.offset += 1
        return self.total.sum() + sum(each.sum() for each in self.keys) + self.offset


def test_an_object_among_the_arguments_changes_as_on_one_device(fw):
    def generate(forward):
        caches = [Cache()]
        outputs = [
            forward({"w": fw.array([[2.0, 1]] * 2)}, fw.normal(n, 2), caches) for n in range(3)
        ]
        return outputs, vars(caches[0])

    def forward(params, x, caches):
        return caches[0].add(x) + px.linear(x, params["w"]).sum()

    split = px.tensor_parallel(forward, {"w": "column_gather"}, mesh=px.Mesh(tp=2))
    assert_close(generate(split), generate(forward))


def test_captured_objects_change_as_on_one_device():
    marker, calls = Cache(), 0
    log, table = [marker], {"old": 1, "kept": marker}

    def step(x):
        nonlocal calls
        calls += 1
        log.append(px.psum(x.sum(), "dp").item())
        table.pop("old", None)
        return log

    for _ in range(2):
        assert pmap(step)(np.ones(3)) is log
    assert (calls, log, table) == (2, [marker, 3, 3], {"kept": marker})


def test_a_variable_that_the_ranks_delete_is_deleted():
    scratch = 1

    def step(x):
        nonlocal scratch
        del scratch

    pmap(step)(np.ones(2))
    with pytest.raises(NameError):
        print(scratch)


def test_an_edit_that_cannot_come_back_is_an_error():
    kept = []
    with pytest.raises(px.PxmapError, match=r"arrays into a list .* differ on ranks.*px\.launch"):
        pmap(lambda x: kept.append(x + 1))(np.arange(2))
    with pytest.raises(px.PxmapError, match=r"into a list .* cannot be sent back"):
        pmap(lambda x: kept.append(threading.Lock()))(np.arange(2))
    assert kept == []


def test_a_method_sees_the_present_globals_and_class_attributes(write_module):
    config = write_module("method_config", "OPTIONS = {'scale': 1}")
    source = """
        import threading
        import method_config

        RATE, LOCK = 1, threading.Lock()

        def helper():
            return method_config.OPTIONS["scale"]

        class Model:
            shift = 1

            def read(self):
                return RATE, helper(), self.shift, LOCK.locked()
    """
    settings = write_module("method_settings", source)
    model = settings.Model()
    for n in 1, 2, 3:
        settings.RATE = settings.Model.shift = config.OPTIONS["scale"] = n
        assert px.launch(lambda: model.read(), mesh=MESH) == (n, n, n, False)
    settings.helper = lambda: "patched"
    assert px.launch(lambda: model.read(), mesh=MESH)[1] == "patched"


@pytest.mark.parametrize("wraps", [False, True])
def test_a_patch_to_an_installed_class_lasts_as_long_as_the_callers(fw, wraps, monkeypatch):
    layer, x = fw.nn.Linear(2, 2), fw.normal(0, 2, 2)
    name = "forward" if fw.name == "torch" else "__call__"
    step, plain, expected = (
        pmap(lambda x: layer(x), out_axes=0),
        getattr(type(layer), name),
        layer(x),
    )

    def doubled(self, x):
        return 2 * plain(self, x)

    assert_close(step(x), expected)
    with monkeypatch.context() as patch:
        patch.setattr(type(layer), name, functools.wraps(plain)(doubled) if wraps else doubled)
        assert_close(step(x), 2 * expected)
        lock = threading.Lock()
        patch.setattr(type(layer), name, lambda self, x: lock and x)
        with pytest.raises(px.PxmapError, match=rf"Linear\.{name} has been patched.*px\.launch"):
            step(x)
    assert_close(step(x), expected)


@pytest.mark.parametrize("transform", [px.pmap, px.shard])
def test_the_callers_module_and_donated_arrays_retire(fw, transform):
    module, x = mlp(fw, 3, 2), fw.normal(0, 4, 3)
    apply, first = px.functional(module)
    opt = px.optimizer(fw.optim.SGD, **{fw.lr: 0.1})
    gradient = px.grad(lambda p, x: apply(p, x).mean() * module.training)
    step = transform(lambda p, s, x: opt.update(p, gradient(p, x), s, donate=True), mesh=MESH)
    transform(gradient, mesh=MESH)(first, x)
    assert_same(module(x), apply(first, x))
    params, state = first, opt.init(first)
    for _ in range(2):
        params, state = step(params, state, x)
        with pytest.raises(px.PxmapError, match=r"px\.assign"):
            module(x)
        params, state = step(params, state, x)
        px.assign(module, params)
        assert_close(module(x), apply(params, x))
    if fw.name == "torch" and transform is px.pmap:
        with pytest.raises(px.PxmapError, match="donate=True"):
            apply(first, x)


def test_a_ranks_note_shows_the_members_of_an_exception_group():
    def fail():
        raise ExceptionGroup("several", [KeyError("first"), ValueError("second")])

    with pytest.raises(ExceptionGroup) as caught:
        px.launch(fail, mesh=MESH)
    [note] = caught.value.__notes__
    assert "KeyError: 'first'" in note
    assert "ValueError: second" in note
