"""Builds and steers the executor."""

import ctypes
import os
import shlex
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from building import build_once

from csrc import build
from ptx import counts

FOLDER = Path(__file__).parent
# Triton ships CUDA's headers and binary tools.
TOOLKIT = Path(find_spec("triton").origin).parent / "backends" / "nvidia"
ORDERS = ["first to last", "last to first", "shuffled"]
# Not the null stream, so that a launch which forgets the caller's is caught.
STREAM = 0x5EA
# The device that is current when a call begins, and never the one that holds its tensors.
OTHER_DEVICE = 1


class Chip(NamedTuple):
    capability: int
    shared_bytes: int  # the most for one block
    multiprocessors: int


CHIPS = {
    "sm_80": Chip(80, 163 << 10, 108),
    "sm_89": Chip(89, 99 << 10, 128),
    "sm_90": Chip(90, 227 << 10, 132),
}


class Settings(ctypes.Structure):
    """Mirrors the struct in stubs/device.h."""

    _fields_ = (
        *((name, ctypes.c_int) for name in Chip._fields),
        *((name, ctypes.c_int) for name in ("device", "current_device", "order")),
        *((name, ctypes.c_int) for name in ("counting", "racing", "launches")),
        ("stream", ctypes.c_void_p),
    )


def host_library(name, sources, flags=(), link=()):
    compiler = shlex.split(build.CXX)
    command = [*compiler, "-std=c++20", "-O2", "-fPIC", f"-I{FOLDER}", f"-I{TOOLKIT / 'include'}"]
    return build.Library(name, sources, [*command, *flags], [*compiler, *map(str, link)])


@cache
def library_path():
    sources = [*FOLDER.glob("machine/*.cpp"), *FOLDER.glob("instructions/*.cpp")]
    flags = ["-march=native", "-fvect-cost-model=dynamic", "-fno-semantic-interposition", "-fwrapv"]
    flags += ["-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing"]
    return build_once(
        host_library("executor", [*sorted(sources), FOLDER / "stubs/device.cpp"], flags)
    )


@cache
def library():
    loaded = ctypes.CDLL(str(library_path()))
    loaded.ptx_take_counts.restype = loaded.ptx_run.restype = ctypes.c_char_p
    return loaded


@cache
def settings():
    found = Settings.in_dll(library(), "ptx_settings")
    found.stream = STREAM
    found.order = ORDERS.index(os.environ["PTX_ORDER"]) if "PTX_ORDER" in os.environ else -1
    return found


def choose_chip(chip, device):
    """Makes `device` a GPU of that kind, and the one that holds the tensors."""
    machine = settings()
    machine.capability, machine.shared_bytes, machine.multiprocessors = CHIPS[chip]
    machine.device, machine.current_device, machine.launches = device, OTHER_DEVICE, 0


def _tensors_in(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)
    elif hasattr(value, "block_shape"):  # one of Triton's tensor descriptors
        yield value.base


def expose(arguments):
    """Lets the next launches touch the tensors among these arguments, and nothing else."""
    bounds = []
    for tensor in _tensors_in(arguments):
        if tensor.numel():
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            elements = 1 + sum((size - 1) * stride for size, stride in steps)
            bounds += [tensor.data_ptr(), tensor.data_ptr() + elements * tensor.element_size()]
    library().ptx_set_tensors((ctypes.c_uint64 * len(bounds))(*bounds), len(bounds) // 2)


def run(text, *tensors, blocks=1, threads=32):
    """Runs a kernel of hand-written PTX, whose parameters are the tensors' addresses."""
    choose_chip("sm_90", OTHER_DEVICE)
    expose(tensors)
    addresses = [ctypes.c_uint64(tensor.data_ptr()) for tensor in tensors]
    arguments = (ctypes.c_void_p * len(tensors))(*map(ctypes.addressof, addresses))
    if fault := library().ptx_run(text.encode(), blocks, threads, arguments):
        raise RuntimeError(fault.decode())


@contextmanager
def _setting(name, value):
    before = getattr(settings(), name)
    setattr(settings(), name, value)
    try:
        yield
    finally:
        setattr(settings(), name, before)


def ordered(order):
    """Runs warps and blocks in one of `ORDERS`. Otherwise launches take them in turn."""
    return _setting("order", ORDERS.index(order))


def racing():
    """Lets races in global memory pass, for inputs whose result is undefined."""
    return _setting("racing", 1)


@contextmanager
def counting():
    """Yields a list, which after the block holds a `counts.Launch` for each launch."""
    launches = []
    try:
        with _setting("counting", 1):
            yield launches
    finally:
        launches += counts.parse(library().ptx_take_counts().decode())


@contextmanager
def editing(edit):
    """Passes the text of each kernel through `edit` before it runs, to plant a fault."""
    edited = []

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
    def editor(text):
        edited.append(ctypes.create_string_buffer(edit(text.decode()).encode()))
        return ctypes.addressof(edited[-1])

    library().ptx_set_editor(editor)
    try:
        yield
    finally:
        library().ptx_set_editor(None)
