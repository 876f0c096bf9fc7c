from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import backends
import pytest
import torch

from fusedformer.kernels.backends import BACKENDS
from fusedformer.kernels.backends.native import KERNEL_NAMES
from fusedformer.kernels.ops import shortcut
from fusedformer.testing.accuracy import compare


def on_backends(*families):
    """Runs a test with the `backend` fixture on these backends and their variants only."""
    names = [name for name in backends.ALL if name.partition("-")[0] in families]
    return pytest.mark.parametrize("backend", names, indirect=True)


def leaf(*shape, dtype=torch.float32, scale=1.0, mean=0.0):
    return (torch.randn(shape) * scale + mean).to(dtype).requires_grad_()


def qkv(
    batch=2,
    heads=2,
    queries=37,
    keys=53,
    dim=16,
    *,
    kv_heads=None,
    value_dim=None,
    dtype=None,
    scale=1.0,
):
    kv_heads, dtype = kv_heads or heads, dtype or backends.attention_dtype
    return {
        "q": leaf(batch, heads, queries, dim, dtype=dtype, scale=scale),
        "k": leaf(batch, kv_heads, keys, dim, dtype=dtype, scale=scale),
        "v": leaf(batch, kv_heads, keys, value_dim or dim, dtype=dtype),
    }


def packed(query_lengths, key_lengths, heads=2, kv_heads=2, dim=16, dtype=None):
    dtype = dtype or backends.attention_dtype

    def offsets(lengths):
        return torch.tensor([0, *lengths]).cumsum(0).int()

    return {
        "q": leaf(sum(query_lengths), heads, dim, dtype=dtype),
        "k": leaf(sum(key_lengths), kv_heads, dim, dtype=dtype),
        "v": leaf(sum(key_lengths), kv_heads, dim, dtype=dtype),
        "cu_seqlens_q": offsets(query_lengths),
        "cu_seqlens_k": offsets(key_lengths),
        "max_seqlen_q": max(query_lengths),
        "max_seqlen_k": max(key_lengths),
    }


def check(op, arguments, sizes=None, **options):
    """Holds an op and its gradients to the tolerance rule."""
    verdicts = compare(op, arguments | options, sizes)
    failures = {name: verdict for name, verdict in verdicts.items() if not verdict.share <= 1}
    assert not failures, failures


def restrided(x, kind):
    """The same values, stored awkwardly."""
    x = x.detach()
    if kind == "strided columns":
        return torch.stack((x, x), -1)[..., 0]
    if kind == "odd offset":
        return torch.cat((x.flatten()[:1], x.flatten()))[1:].view(x.shape)
    if kind == "padded rows":
        return torch.cat((x, x[..., :3]), -1)[..., : x.shape[-1]]
    assert kind == "reversed axes"
    axes = list(range(x.dim()))[::-1]
    return x.permute(axes).contiguous().permute(axes)


LAYOUTS = ["strided columns", "odd offset", "padded rows", "reversed axes"]


@contextmanager
def kernels_run():
    """Counts the calls that reach the CPU library, by kernel."""
    counts, library = Counter(), BACKENDS["cpu"].library

    def counting(name):
        return lambda *arguments: counts.update([name]) or getattr(library, name)(*arguments)

    # Whether `linear` is chosen depends on the processor, so it is not counted.
    spy = SimpleNamespace(**vars(library) | {name: counting(name) for name in KERNEL_NAMES})
    no_shortcuts = mock.patch.object(shortcut, "watched", return_value=True)
    with mock.patch.object(BACKENDS["cpu"], "library", spy), no_shortcuts:
        yield counts
