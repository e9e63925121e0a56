"""`@pytest.mark.ranks(1, 2, 3)` runs a test's body on every rank of jobs of those sizes.

The jobs are started once and shared. A test that fails or is late ends its job, and the next
test starts another. The test's arguments are sent to the ranks, so they must pickle.
"""

import inspect

import pytest
from frameworks import FRAMEWORKS
from ranks import Job

_jobs = {}


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*sizes, timeout=60): run on jobs of these sizes")


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("ranks"):
        if "ranks" not in metafunc.fixturenames:
            metafunc.fixturenames.append("ranks")
        metafunc.parametrize("ranks", mark.args, ids=lambda size: f"{size}ranks")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    mark = pyfuncitem.get_closest_marker("ranks")
    size = pyfuncitem.callspec.params["ranks"] if mark else 1
    if size == 1:
        return None  # pytest runs it here
    test = pyfuncitem.function
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    run_on(size, test, mark.kwargs.get("timeout", 60), **arguments)
    return True


def run_on(size, test, timeout=60, /, **arguments):
    job = _jobs.pop(size, None) or Job(size)
    try:
        job.run(test.__module__, test.__name__, arguments, timeout)
    except BaseException:
        job.close()
        raise
    _jobs[size] = job


@pytest.fixture
def on_ranks():
    """`on_ranks(2, fn, **arguments)` runs a module-level function on the shared job of 2."""
    return run_on


def pytest_sessionfinish():
    while _jobs:
        _jobs.popitem()[1].close()


@pytest.fixture(params=list(FRAMEWORKS), scope="session")
def fw(request):
    """torch, then MLX, behind the few names in `frameworks.py`."""
    return FRAMEWORKS[request.param]
