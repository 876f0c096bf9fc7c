"""Compiles the native libraries with ninja. setup.py and the tests both build through here."""

import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import ninja
from tvm_ffi import libinfo

CSRC = Path(__file__).resolve().parent
BINDINGS = CSRC / "common" / "bindings.cpp"
HOPPER = CSRC / "cuda" / "attention" / "hopper"
CXX = os.environ.get("CXX", "c++")
NVCC = os.environ.get("NVCC", "nvcc")
HOST_FLAGS = ("-std=c++20", "-O3", "-fPIC", "-fvisibility=hidden", "-fno-math-errno")
AVX2_FLAGS = ("-mavx2", "-mfma", "-mf16c")
AVX512_FLAGS = (*AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")


@dataclass(frozen=True)
class Library:
    """One shared library, and the commands that compile and link it."""

    name: str
    sources: Sequence[Path]
    compile: Sequence[str]
    link: Sequence[str]
    # For the sources that `compile` does not suit.
    exceptions: Mapping[Path, Sequence[str]] = field(default_factory=dict)
    needs: Sequence[str] = ()  # other libraries


def cpu_library(name: str, flags: Sequence[str] = ()) -> Library:
    sources = [BINDINGS, *sorted((CSRC / "cpu").glob("*.cpp"))]
    command = [*shlex.split(CXX), *HOST_FLAGS, "-ffp-contract=fast", *flags]
    return Library(name, sources, command, command, needs=["-l:libgomp.so.1"])


def _nvcc(*flags: str) -> list[str]:
    return [NVCC, "-std=c++20", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden", *flags]


def _compiles(command: Sequence[str], source: str, what: str) -> bool:
    """An nvcc that is too old, or rejects the host compiler, must not stop the installation."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trial.cu").write_text(source)
        trial = subprocess.run(
            [*command, "-c", "trial.cu"], cwd=folder, capture_output=True, text=True
        )
    if trial.returncode:
        warnings.warn(f"building without {what}: {trial.stderr}", stacklevel=2)
    return not trial.returncode


def cuda_sources() -> list[Path]:
    return [BINDINGS, *sorted((CSRC / "cuda").rglob("*.cu"))]


def cuda_library() -> Library | None:
    """nvcc also links, so it finds its own runtime, and links that statically."""
    targets = sorted(os.environ.get("FUSEDFORMER_CUDA_ARCHS", "80 90").split(), key=int)
    # Every chip gets its machine code from the same PTX, which the driver compiles for later ones.
    codes = ",".join(f"sm_{target}" for target in targets)
    command = _nvcc(f"-gencode=arch=compute_80,code=[{codes},compute_80]")
    if not shutil.which(NVCC) or not _compiles(command, "", "the cuda backend"):
        return None
    link = [*command, "-cudart=static"]
    sources = [source for source in cuda_sources() if source.parent != HOPPER]
    hopper = _nvcc("-gencode=arch=compute_90a,code=[sm_90a,compute_90a]")
    # The runtime has this function from CUDA 12.5 on.
    trial = "auto needed = cudaGetDriverEntryPointByVersion;"
    if "90" not in targets or not _compiles(hopper, trial, "the Hopper kernels"):
        return Library("cuda_kernels", sources, command, link)
    exceptions = dict.fromkeys(sorted(HOPPER.glob("*.cu")), hopper)
    return Library(
        "cuda_kernels", [*sources, *exceptions], [*command, "-DFF_HOPPER"], link, exceptions
    )


def libraries() -> list[Library]:
    """What an installation holds. The baseline is SSE2 on x86-64 and NEON on Arm."""
    found = [cpu_library("cpu_baseline")]
    if platform.machine() == "x86_64":
        found += [cpu_library("cpu_avx2", AVX2_FLAGS), cpu_library("cpu_avx512", AVX512_FLAGS)]
    cuda = cuda_library()
    return [*found, cuda] if cuda else found


def build(wanted: Sequence[Library], directory: Path) -> list[Path]:
    """Brings the libraries up to date in `directory` and returns their paths."""
    directory.mkdir(parents=True, exist_ok=True)
    includes = [CSRC, libinfo.find_include_path(), libinfo.find_dlpack_include_path()]
    ffi_directory = Path(libinfo.find_libtvm_ffi()).parent

    def command(*words: str) -> str:
        return ninja.escape(shlex.join(words))

    with (directory / "build.ninja").open("w") as file:
        writer = ninja.Writer(file, width=1 << 16)  # type: ignore[arg-type]
        writer.rule("compile", "$run -MMD -MF $out.d -c $in -o $out", depfile="$out.d", deps="gcc")
        writer.rule("link", "$run -shared $in $libraries $needs -o $out")
        writer.variable("libraries", command(f"-L{ffi_directory}", "-ltvm_ffi"))
        for library in wanted:
            objects = [f"{library.name}/{source.stem}.o" for source in library.sources]
            for target, source in zip(objects, library.sources, strict=True):
                compiler = library.exceptions.get(source, library.compile)
                run = command(*compiler, *(f"-I{path}" for path in includes))
                writer.build([target], "compile", [str(source)], variables={"run": run})
            linking = {"run": command(*library.link), "needs": command(*library.needs)}
            writer.build([f"{library.name}.so"], "link", objects, variables={**linking})
    jobs = str(len(os.sched_getaffinity(0)))
    subprocess.run([Path(ninja.BIN_DIR) / "ninja", "-j", jobs], cwd=directory, check=True)
    return [directory / f"{library.name}.so" for library in wanted]
