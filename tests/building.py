"""Builds the native libraries that only the tests need."""

import fcntl
from pathlib import Path

from csrc import build

BUILD_DIRECTORY = Path(__file__).parents[1] / "build" / "tests"


def build_once(library):
    """Returns its path. Of several test processes, one builds while the others wait."""
    directory = BUILD_DIRECTORY / library.name
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return build.build([library], directory)[0]
