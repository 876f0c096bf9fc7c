"""A tensor that is computed only if somebody reads it."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class Deferred(Tensor):
    """Has a shape, a dtype and a device. Any operation on it gets the result of `compute()`.

    Code that knows a subclass can use what it stands for instead, and never pay for the elements.
    """

    _compute: Callable[[], Tensor]
    _value: Tensor | None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: Tensor, device: torch.device, compute: Callable[[], Tensor]) -> Self:
        """`like` is a meta tensor with the result's shape, strides and dtype."""
        self: Any = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        self._compute, self._value = compute, None
        return self

    def value(self) -> Tensor:
        if self._value is None:
            self._value = self._compute()
        return self._value

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        args, kwargs = tree_map_only(Deferred, lambda x: x.value(), (args, kwargs or {}))
        return func(*args, **kwargs)
