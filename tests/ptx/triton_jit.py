"""Runs Triton's own compiler and launcher, on stubs/driver.cpp. TRITON_INTERPRET must be unset."""

import ctypes
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest import mock

import torch
import triton
from building import build_once
from triton.backends.nvidia.compiler import CUDABackend
from triton.backends.nvidia.driver import CudaDriver

from fusedformer.kernels.backends import BACKENDS
from fusedformer.kernels.backends.triton import launch
from ptx import executor


class StubDriver(CudaDriver):
    """Asks the stub what the real one asks torch."""

    def __init__(self):
        super().__init__()
        machine = executor.settings()
        self.get_current_device = lambda: machine.current_device
        self.set_current_device = lambda device: setattr(machine, "current_device", device)
        self.get_current_stream = lambda device: executor.STREAM * (device == machine.device)
        self.get_device_capability = lambda device: divmod(machine.capability, 10)

        class Launcher(self.launcher_cls):
            def __call__(self, *arguments):
                executor.expose((arguments, SCRATCH))
                super().__call__(*arguments)

        self.launcher_cls = Launcher


# For tensor descriptors that a kernel makes itself.
SCRATCH = torch.empty(1 << 20, dtype=torch.uint8)


@cache
def driver():
    link = ["-Wl,--no-as-needed", executor.library_path(), "-Wl,-soname,libcuda.so.1"]
    stub = [executor.FOLDER / "stubs" / "driver.cpp"]
    path = build_once(executor.host_library("libcuda", stub, ["-O0"], link))
    if not path.with_suffix(".so.1").exists():
        path.with_suffix(".so.1").symlink_to(path.name)
    # Once it is loaded, the launcher's requests for libcuda.so.1 get it.
    ctypes.CDLL(str(path))
    triton.knobs.nvidia.libcuda_path = str(path.parent)
    return StubDriver()


@contextmanager
def on_device():
    machine = executor.settings()
    machine.current_device = machine.device
    try:
        yield
    finally:
        machine.current_device = executor.OTHER_DEVICE


@contextmanager
def activate(chip):
    """Makes the "triton" backend take CPU tensors, as if they were on that chip."""
    facts = executor.CHIPS[chip]
    # Triton keeps compiled kernels by device, so each chip has a device of its own.
    executor.choose_chip(chip, device=facts.capability)
    triton.set_allocator(lambda size, alignment, stream: SCRATCH[:size])
    hash_of = CUDABackend.hash
    with ExitStack() as stack:
        for target, name, value in [
            (triton.runtime.driver, "_active", driver()),
            # A driver takes PTX as well as a cubin, so ptxas need not run. Cached apart.
            (CUDABackend, "make_cubin", lambda backend, ptx, *_: ptx.encode()),
            (CUDABackend, "hash", lambda backend: hash_of(backend) + "-ptx"),
            (launch, "_PTXAS_CAN_MISCOMPILE", False),
            (launch, "_INTERPRETED", launch.Chip(chip, facts.multiprocessors)),
            (launch, "device_index", lambda like: facts.capability),
            (BACKENDS["triton"], "declines", lambda call: None),
        ]:
            stack.enter_context(mock.patch.object(target, name, value))
        launch.chip_of.cache_clear()
        yield
