import os
import re
from collections import defaultdict
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available() and "triton-sm_" not in os.environ.get("BACKENDS", ""):
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    # Threads that spin while they wait would starve the other test processes.
    torch.set_num_threads(1)

import backends
import interpreter
import ptx
import skips

import fusedformer as ff
from fusedformer.kernels.backends import dispatch

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
if INTERPRETING:
    interpreter.speed_up()
if INTERPRETING or backends.GPU:
    collect_ignore = backends.NEED_TRITONS_COMPILER

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("EXAMPLES", 25)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.pluginmanager.register(skips)


def pytest_collection_modifyitems(config, items):
    """A slow backend takes each case in one dtype, in rotation, unless EVERY_DTYPE is set."""
    if os.environ.get("EVERY_DTYPE"):
        return
    groups, declined = defaultdict(list), set()
    for item in items:
        parameters = dict(getattr(item, "callspec", SimpleNamespace(params={})).params)
        name = parameters.get("backend") or parameters.get("kernel_backend")
        if name not in backends.SLOW or not (dtype := parameters.pop("dtype", None)):
            continue
        if name.startswith("cuda") and dtype == torch.float32 and "attention" in item.nodeid:
            declined.add(item)
        else:
            groups[item.function, repr(parameters)].append(item)
    surplus = declined | {
        item
        for turn, group in enumerate(groups.values())
        for item in group
        if item is not group[turn % len(group)]
    }
    config.hook.pytest_deselected(items=list(surplus))
    items[:] = [item for item in items if item not in surplus]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """The CUDA backend is allowed to decline attention in fp32 and a few other cases."""
    try:
        return (yield)
    except ff.BackendError as error:
        shared = {"backend", "kernel_backend"} & set(item.fixturenames)
        if shared and re.match(skips.CUDA_DECLINES, str(error)):
            pytest.skip(str(error))
        raise


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
    dispatch.plans.clear()  # tests change what backends accept


@pytest.fixture(autouse=True)
def _allow_races(request):
    """Offsets that decrease make sequences overlap, and their blocks then write the same rows."""
    executed = "bad_offsets" in request.node.name and "-sm_" in request.node.name
    with ptx.racing() if executed else nullcontext():
        yield


@pytest.fixture(params=backends.ALL)
def backend(request):
    """Runs the test under each backend, with new tensors on that backend's device."""
    with backends.activate(request.param):
        yield request.param


@pytest.fixture(params=backends.KERNELS)
def kernel_backend(request):
    with backends.activate(request.param):
        yield request.param


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture
def threads():
    """Sets torch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
