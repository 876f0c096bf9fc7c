"""Builds the aarch64 library, and stands in for it by sending each call to server.cpp."""

import shlex
import subprocess
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import tvm_ffi
from building import BUILD_DIRECTORY, build_once
from tvm_ffi import libinfo

from csrc import build
from fusedformer.kernels.backends import native

# As Debian's g++-aarch64-linux-gnu and qemu-user install them.
COMPILER, NM = "aarch64-linux-gnu-g++", "aarch64-linux-gnu-nm"
QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
MEMORY_BYTES, ALIGNMENT = 1 << 31, 64


def cross_compile():
    """The library, with the flags of a real build, and the server."""
    folder = BUILD_DIRECTORY / "cpu_aarch64"
    folder.mkdir(parents=True, exist_ok=True)
    # The server supplies the one function that the library wants from libtvm_ffi.
    (folder / "libtvm_ffi.a").write_text("!<arch>\n")
    host = build.cpu_library("cpu_aarch64")
    command = [COMPILER, *host.compile[len(shlex.split(build.CXX)) :]]
    library = build_once(replace(host, compile=command, link=[*command, f"-L{folder}"]))
    includes = [f"-I{libinfo.find_include_path()}", f"-I{libinfo.find_dlpack_include_path()}"]
    source = Path(__file__).with_name("server.cpp")
    command = [COMPILER, "-std=c++20", "-rdynamic", *includes, source, "-o", folder / "server"]
    subprocess.run(command, check=True)
    return library, folder / "server"


def _bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage)


class RemoteModule:
    def __init__(self, library, server):
        self.symbols = subprocess.check_output([NM, "-D", library], text=True).split()
        self.file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.file.truncate(MEMORY_BYTES)
        self.memory = torch.from_file(self.file.name, True, MEMORY_BYTES, dtype=torch.uint8)
        command = [*QEMU, server, library, self.file.name]
        self.server = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def implements_function(self, name):
        return f"__tvm_ffi_{name}" in self.symbols

    def __getitem__(self, name):
        return partial(self.call, name)

    def shortcut(self, *_):
        """A shortcut holds addresses of this process, so it sends every call the whole way."""
        return lambda *tensors: False

    def call(self, name, *values):
        storages = {
            x.untyped_storage().data_ptr(): x.untyped_storage()
            for x in values
            if torch.is_tensor(x)
        }
        places, end = {}, 0
        for address, storage in storages.items():
            start = end + (address - end) % ALIGNMENT
            end = start + storage.nbytes()
            places[address] = self.memory[start:end].copy_(_bytes_of(storage))
        lines = [f"{name} {len(values)}", *(self.describe(value, places) for value in values)]
        print(*lines, sep="\n", file=self.server.stdin, flush=True)
        if (reply := self.server.stdout.readline()) != "\n":
            raise RuntimeError(reply.strip() or "the aarch64 library crashed")
        for address, storage in storages.items():
            if not torch.equal(places[address], _bytes_of(storage)):
                _bytes_of(storage).copy_(places[address])

    @staticmethod
    def describe(value, places):
        if torch.is_tensor(value):
            start = places[value.untyped_storage().data_ptr()].storage_offset()
            dtype = tvm_ffi.dtype(str(value.dtype).removeprefix("torch."))
            numbers = [
                start + value.storage_offset() * value.element_size(),
                dtype.type_code,
                dtype.bits,
            ]
            return " ".join(
                map(str, ["tensor", *numbers, value.dim(), *value.shape, *value.stride()])
            )
        if isinstance(value, bool):
            return f"bool {value:d}"
        if isinstance(value, str):
            return f"str {value}"
        return "none" if value is None else f"{type(value).__name__} {value}"


def load_library():
    library, server = cross_compile()
    with mock.patch.object(tvm_ffi, "load_module", return_value=RemoteModule(library, server)):
        return native.load_library(library)
