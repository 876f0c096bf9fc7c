"""What users have asked of dispatch, and how a checkpoint replays a function under the same."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

from fusedformer.kernels.backends.torch_private import CHECKPOINT_FUNCTIONS


class _Thread(threading.local):
    def __init__(self) -> None:
        self.forced: str | None = None  # the backend named in `use_backend`
        self.routed: bool | None = None  # during a replay, whether its first run was routed
        self.inferred: list | None = None  # collects calls, while a shortcut is being made


class _Process:
    routed = False  # whether `enable` is in force
    # Keeps torch's functions pointing at ours while a replay needs them. `enable` sets it.
    holding_routes: Callable[[], AbstractContextManager] = nullcontext


thread, process = _Thread(), _Process()


def is_routed() -> bool:
    return process.routed if thread.routed is None else thread.routed


@contextmanager
def steered(forced: str | None, routed: bool | None) -> Iterator[None]:
    before = thread.forced, thread.routed
    thread.forced, thread.routed = forced, routed
    try:
        yield
    finally:
        thread.forced, thread.routed = before


class _Replay(NamedTuple):
    function: Callable[..., Any]
    forced: str | None
    routed: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        routes = process.holding_routes() if self.routed else nullcontext()
        with routes, steered(self.forced, self.routed):
            return self.function(*args, **kwargs)


class _ReplayedAttribute(NamedTuple):
    """Stands on the attribute in which a checkpoint keeps its function.

    A replay on another backend would save other tensors, and torch's attention drops other weights
    than ours. So the function is stored with the steering of its first run.
    """

    name: str

    def __set__(self, owner: Any, function: Callable[..., Any]) -> None:
        vars(owner)[self.name] = _Replay(function, thread.forced, is_routed())

    def __get__(self, owner: Any, _: type) -> Any:
        if owner is None:
            return self
        stored = vars(owner)[self.name]
        # A plain function was stored before anything had been steered.
        return stored if isinstance(stored, _Replay) else _Replay(stored, None, False)


def steer_replays() -> None:
    """Must come before any steering. Until then, torch's checkpoints are left alone."""
    for owner, name in CHECKPOINT_FUNCTIONS:
        if name not in vars(owner):
            setattr(owner, name, _ReplayedAttribute(name))
