"""Lists the packages and builds the native libraries. The rest is declared in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent))
from csrc import build as native

LIBRARIES = native.libraries()
PACKAGE = "fusedformer.kernels.backends"
# These folders stay at the top of the repository but install only beneath `fusedformer`: a
# top-level `kernels` would shadow Hugging Face's package of that name.
FOLDERS = {f"fusedformer.{name}": name for name in ("benchmarks", "kernels", "transformer")}


def packages() -> list[str]:
    found = {*find_packages("src"), *FOLDERS}
    for package, folder in FOLDERS.items():
        found |= {f"{package}.{inner}" for inner in find_packages(folder)}
    return sorted(found)


class BuildWithNinja(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        # These are not Python modules, so their names carry no interpreter tag.
        return str(Path(*fullname.split("."))) + ".so"

    def build_extensions(self) -> None:
        # The objects outlast the build, so the next is quick and the tests can link them again.
        for path in native.build(LIBRARIES, Path("build/native").resolve()):
            target = self.get_ext_fullpath(f"{PACKAGE}.{path.stem}")
            self.mkpath(str(Path(target).parent))
            self.copy_file(str(path), target)


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    packages=packages(),
    package_dir={"": "src"} | FOLDERS,
    ext_modules=[Extension(f"{PACKAGE}.{library.name}", sources=[]) for library in LIBRARIES],
    cmdclass={"build_ext": BuildWithNinja, "bdist_wheel": WheelForAnyPython},
)
