"""Choosing where the model runs."""

import os

import torch

from fusedformer.transformer.errors import InputError


def choose_device(name: str | torch.device | None) -> torch.device:
    """By default a GPU if there is one: under `torchrun`, this process's own."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"cannot use the device {name!r}: {error}") from None
    return device
