"""Builds the native libraries. The rest of the packaging is declared in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent))
from csrc import build as native

LIBRARIES = native.libraries()
PACKAGE = "fusedformer.kernels.backends"


class BuildWithNinja(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        # These are not Python modules, so their names carry no interpreter tag.
        return str(Path(*fullname.split("."))) + ".so"

    def build_extensions(self) -> None:
        for path in native.build(LIBRARIES, Path(self.build_temp).resolve()):
            target = self.get_ext_fullpath(f"{PACKAGE}.{path.stem}")
            self.mkpath(str(Path(target).parent))
            self.copy_file(str(path), target)


setup(
    ext_modules=[Extension(f"{PACKAGE}.{library.name}", sources=[]) for library in LIBRARIES],
    cmdclass={"build_ext": BuildWithNinja},
)
