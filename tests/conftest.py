"""`@pytest.mark.ranks(1, 2, 3)` runs a test's body on every rank of jobs of those sizes.

The jobs are started once and shared. A test that fails or is late ends its job, and the next
test starts another. The test's arguments are sent to the ranks, so they must pickle.

So that CI stays short, it runs a third of each test's cases outside the core and the docs, and only
the first of its sizes above 1. The others are marked `slow`, for `make test-slow`.

With `simulated=True` the ranks are those of another shared job, in which torch has the accelerator
of `simulated_device.py`. Only there may a test import that module, or `simulated_nccl.py`.
Under `make test-gpu` they are the usual ranks, on the real GPU, and that import skips the test.

`--launcher=torchrun` or `--launcher=openmpi` runs these tests under that launcher: those of the
files given, or else the core's on 2 ranks. `--launcher=ring` runs them on MLX's ring, and the
core's on 2, 3 and 4 ranks: torch's only on 2, since it sends the same bytes as MLX.
`--launcher=libfabric` runs them on the network layer that MPICH has on macOS.
"""

import collections
import inspect
import sys
import zlib

import pytest
from frameworks import DEVICE, FRAMEWORKS
from optional import ABSENT, lacked_in
from ranks import TEST_FOLDERS, Job

from benchmarks.hosts import Unavailable, two_hosts

CORE = ("collectives", "collective_calls", "reducer", "mesh", "gradients", "sharded")
#: On MLX's ring, which has no subgroups, these files' tests on meshes of 2 x 2 run too.
ON_TWO_AXES = ("pipeline_composed", "tensor_parallel", "distributed")
#: What `make test-gpu` runs, on one rank and on two, unless it is given files.
ON_A_GPU = (
    *("gpu", "accelerator", "transports", "reducer", "collectives", "collective_calls"),
    *("collective_gradients", "pmap", "shard", "shard_layers", "accumulate", "randomness"),
    *("distributed", "pipeline", "tensor_parallel", "checkpoint"),
)
#: Tests with these words in their names are slow, or are not about torch's devices.
NOT_ON_A_GPU = (
    "mlx",
    "compile",
    "gibibytes",
    "torchrun",
    "without_a_gpu",
    "meta_device",
    "example",
)
#: These need what the simulated device lacks: conjugate views, torch.func, an exception on
#: autograd's thread, or the device in processes that the test starts.
NOT_SIMULATED = (
    *("strides", "torch_func", "failed_backward", "bad_arguments", "cannot_be_followed"),
    *("direct_call", "on_the_pool", "must_stay_alike", "out_of_step", "learning_rate_that_differs"),
)
#: Of the tests in these files, which start many jobs or compile, `make test` runs one in so many.
#: The others are `slow`.
THINNED = {
    **dict.fromkeys(("failures", "run_hosts", "stopping", "mlx_links", "examples"), 3),
    **dict.fromkeys(("cli", "hosts", "pool_endings", "troubled_jobs", "launchers"), 2),
    **dict.fromkeys(("compiled_torch", "garbage"), 3),
    **dict.fromkeys(("compiled_mlx", "compute", "overlap", "background_saves", "generate"), 2),
    **dict.fromkeys(("pipeline_function", "pipeline_accelerator", "pipeline_families"), 2),
}

_jobs, _settings = {}, {}
sys.path += TEST_FOLDERS  # a test may use the helpers of one in another folder


def pytest_addoption(parser):
    launchers = ["pxmap", "mpiexec", "openmpi", "torchrun", "ring", "libfabric"]
    parser.addoption("--launcher", choices=launchers, default="pxmap", help="what starts the ranks")


def _only_core(config):
    return _settings["launcher"] != "pxmap" and config.args_source is not config.ArgsSource.ARGS


def pytest_ignore_collect(collection_path, config):
    by_default = config.args_source is not config.ArgsSource.ARGS
    if DEVICE != "cpu" and by_default and collection_path.suffix == ".py":
        return collection_path.stem.removeprefix("test_") not in ON_A_GPU
    if _only_core(config) and collection_path.suffix == ".py":
        files = CORE + ON_TWO_AXES * (_settings["launcher"] == "ring")
        return collection_path.stem.removeprefix("test_") not in files
    return None


def _thin(items):
    """Mark the cases that `make test` leaves out. Their names decide, so each run has the same."""
    cases = collections.defaultdict(list)
    for item in items:
        file, lot = item.path.stem.removeprefix("test_"), zlib.crc32(item.name.encode())
        if lot % THINNED.get(file, 1):
            item.add_marker("slow")
        elif file not in (*CORE, "docs") and not item.get_closest_marker("slow"):
            cases[file, item.originalname].append((lot, item))
    for found in cases.values():
        for _, item in sorted(found, key=lambda pair: pair[0])[-(-len(found) // 3) :]:
            item.add_marker("slow")


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(config, items):
    _thin(items)
    launcher = _settings["launcher"]
    if launcher == "pxmap" and DEVICE == "cpu":
        return
    # Under torchrun every transport is Gloo, and Gloo is the same under every MPI.
    repeats = {"torchrun": ("shm", "gloo"), "ring": ("shm", "gloo")}.get(launcher, ("gloo",))

    def wanted(item):
        options = item.callspec.params if (mark := item.get_closest_marker("ranks")) else {}
        size, slow = options.get("ranks", 1), "compile" in item.name or "gibibytes" in item.name
        if DEVICE != "cpu":
            words = NOT_ON_A_GPU + NOT_SIMULATED * (DEVICE == "sim")
            return size <= 2 and not any(word in item.name for word in words)
        sizes = _sizes_on_the_ring(item, mark) if launcher == "ring" else (2,)
        if launcher == "libfabric" and mark and mark.kwargs.get("simulated"):
            return False  # it needs a job of its own, and its data takes no MPI
        chosen = size in sizes and not slow if _only_core(config) else size > 1
        return chosen and options.get("transport") not in repeats

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


def _sizes_on_the_ring(item, mark):
    if mark and mark.kwargs.get("simulated"):  # it needs jobs of its own, and takes no ring
        return ()
    if item.path.stem.removeprefix("test_") in CORE:
        return (2,) if "torch" in item.name else (2, 3, 4)
    # Four ranks would take long to import a library of models.
    return (4,) if "mlx" in item.name and "llama" not in item.name else ()


def pytest_configure(config):
    _settings["launcher"] = config.getoption("launcher")
    config.addinivalue_line("markers", "ranks(*sizes, timeout=60, simulated=False): run on jobs")
    config.addinivalue_line("markers", "slow: `make test` leaves it to `make test-slow`")


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("ranks"):
        if "ranks" not in metafunc.fixturenames:
            metafunc.fixturenames.append("ranks")
        in_core = metafunc.definition.path.stem.removeprefix("test_") in CORE
        further = [] if in_core else [size for size in mark.args if size > 1][1:]
        sizes = [pytest.param(x, marks=[pytest.mark.slow] * (x in further)) for x in mark.args]
        metafunc.parametrize("ranks", sizes, ids=lambda size: f"{size}ranks")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    mark = pyfuncitem.get_closest_marker("ranks")
    size = pyfuncitem.callspec.params["ranks"] if mark else 1
    simulated = bool(mark) and mark.kwargs.get("simulated", False)
    if size == 1 and not simulated:
        return None  # pytest runs it here
    test = pyfuncitem.function
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    run_on(size, test, mark.kwargs.get("timeout", 60), simulated, **arguments)
    return True


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _skip_if_lacking((yield), collector.path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _skip_if_lacking((yield), item.path)


def pytest_runtest_setup(item):
    if "mlx" in ABSENT and "mlx" in item.name:
        pytest.skip("needs mlx")


def _skip_if_lacking(report, path):
    if report.failed and (package := lacked_in(str(report.longrepr))):
        report.outcome, report.longrepr = "skipped", (str(path), 0, f"needs {package}")
    return report


def run_on(size, test, timeout=60, simulated=False, /, **arguments):
    key = size, simulated and DEVICE == "cpu"
    job = _jobs.pop(key, None) or Job(size, _settings["launcher"], key[1])
    try:
        skipped = job.run(test.__module__, test.__name__, arguments, timeout, simulated)
    except BaseException:
        job.close()
        raise
    _jobs[key] = job
    if skipped:
        pytest.skip(skipped)


@pytest.fixture
def on_ranks():
    """`on_ranks(2, fn, **arguments)` runs a module-level function on the shared job of 2."""
    return run_on


@pytest.fixture(scope="module")
def hosts():
    """Two hosts on this machine, where it allows network namespaces."""
    try:
        with two_hosts() as made:
            yield made
    except Unavailable as reason:
        pytest.skip(str(reason))


def pytest_sessionfinish():
    while _jobs:
        _jobs.popitem()[1].close()


@pytest.fixture(params=list(FRAMEWORKS), scope="session")
def fw(request):
    """torch, then MLX, behind the few names in `frameworks.py`."""
    return FRAMEWORKS[request.param]
