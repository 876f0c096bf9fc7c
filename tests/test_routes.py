"""Whichever way a call reaches a kernel, it gives the right result or a clear error."""

import io
import random
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import leaf, packed
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import fusedformer as ff
from fusedformer.kernels.backends import CPU, native
from fusedformer.kernels.backends.calls import SoftmaxCall

TABLE = torch.linspace(-1, 1, 20).view(5, 4)
LABELS = torch.arange(20).view(2, 2, 5) % 7
# Each takes a (2, 2, 5, 8) tensor and a (7, 8) one.
FUNCTIONS = {
    "attention": lambda x, w: ff.attention(x, x, x, bias=w[:5, :5], return_lse=True)[0],
    "lse": lambda x, w: ff.attention(x, x, x, sinks=w[0, :2], return_lse=True)[1],
    "dropout": lambda x, w: ff.masked_softmax(x, w[0], dropout_p=0.3),
    "layer_norm": lambda x, w: ff.layer_norm(x, 8, w[0], w[1]),
    "add_layer_norm": lambda x, w: ff.add_layer_norm(x, x * 2, w[0], dropout_p=0.3),
    "add_rms_norm": lambda x, w: ff.add_rms_norm(x, x * 2, w[0]),
    "linear": lambda x, w: ff.linear(x, w, w[:, 0], activation="gelu"),
    "rotary": lambda x, w: ff.rotary(x, TABLE.to(x), TABLE.to(x)) * w[0],
    "swiglu": lambda x, w: ff.swiglu(x, x * w[0]),
    "loss": lambda x, w: ff.linear_cross_entropy(x, w, LABELS, bias=w[:, 0]),
    "losses": lambda x, w: ff.linear_cross_entropy(x, w, LABELS, reduction="none"),
}
each_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, w):
        return self.function(x, w)


def inputs():
    return leaf(2, 2, 5, 8), leaf(7, 8)


def on_both(run):
    """The result on the kernels, and on the reference."""
    results = []
    for backend in ("cpu", "reference"):
        torch.manual_seed(0)
        with ff.use_backend(backend):
            results.append(run())
    return results


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@each_function
def test_gradients_that_have_no_memory(function):
    def run():
        x, w = inputs()
        lazy_zero = torch.autograd.grad(function(x, w).sgn().sum(), (x, w))
        out = function(x, w)
        (slope,) = torch.autograd.grad(F.l1_loss(out, out.detach() + 1), x, create_graph=True)
        return lazy_zero, torch.autograd.grad(slope.square().sum(), (x, w))

    assert_close(*on_both(run))


@each_function
def test_inputs_that_are_lazily_zero_or_negated(function):
    x, w = (y.detach() for y in inputs())
    for lazy, values in (
        (torch._efficientzerotensor(x.shape), torch.zeros_like(x)),
        (torch.complex(x, x).conj().imag, -x),
    ):
        assert_close(
            on_both(partial(function, lazy, w))[0], on_both(partial(function, values, w))[1]
        )


@pytest.mark.parametrize("name", ["attention", "dropout", "layer_norm", "rotary", "loss"])
@pytest.mark.parametrize("kept", [0, 16])
def test_freed_storage_is_an_error(name, kept):
    w, buffer = torch.randn(7, 8), torch.randn(170)
    x = buffer[10:].view(2, 2, 5, 8)
    for _ in range(3):
        FUNCTIONS[name](x, w)
    buffer.untyped_storage().resize_(kept)
    with pytest.raises(RuntimeError, match="storage"):
        FUNCTIONS[name](x, w)


@pytest.mark.parametrize("change", ["double", "half", "narrowed", "freed"])
@pytest.mark.parametrize("kind", [ff.LayerNorm, partial(ff.Linear, 8)])
def test_parameters_that_change_between_the_passes(kind, change):
    module, x = kind(8), leaf(4, 8)
    with ff.use_backend("cpu"):
        out = module(x)
    if change == "narrowed":
        module.weight.data = module.weight.data[:3]
    elif change == "freed":
        module.weight.untyped_storage().resize_(0)
    else:
        getattr(module, change)()
    with pytest.raises(RuntimeError, match=r"weight|storage"):
        out.sum().backward()


@each_function
def test_a_program_exported_without_gradients_can_be_differentiated(function):
    x, w = inputs()
    with torch.no_grad():
        program = torch.export.export(Call(function), (x.detach(), w.detach()))
    file = io.BytesIO()
    torch.export.save(program, file)
    results = []
    for run in (torch.export.load(file).module(), function):
        torch.manual_seed(0)
        slopes = torch.autograd.grad(run(x, w).square().sum(), (x, w), create_graph=True)
        torch.manual_seed(0)
        results.append((slopes, torch.autograd.grad(run(x, w).square().sum(), (x, w))))
    assert_close(*results)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("route", ["export", "trace"])
def test_a_stored_program_checks_its_inputs(route):
    def function(x, mask):
        return ff.masked_softmax(ff.attention(x, x, x, mask=mask, causal=True))

    x, mask = torch.randn(2, 2, 5, 8), torch.rand(5, 5) < 0.8
    if route == "export":
        graph = torch.export.export(Call(function), (x, mask)).graph_module
        run = lambda *inputs: graph(*inputs)[0]  # noqa: E731
    else:
        run = torch.jit._trace.trace(function, (x, mask))
    longer = torch.randn(3, 2, 70, 8), torch.rand(70, 70) < 0.8
    for good in (longer, (x[:0], mask)):
        assert_close(run(*good), function(*good))
    for bad in ((x.double(), mask), (x, mask.float()), (x, mask[:4, :4]), (x[..., :0], mask)):
        with pytest.raises(RuntimeError, match=r"float64|mask|empty"):
            run(*bad)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_traced_drop_ins_need_only_torch():
    def function(x, w):
        x = ff.scaled_dot_product_attention(x, x, x, is_causal=True)
        return ff.linear(ff.rms_norm(ff.layer_norm(x, 8), 8), w, relu=True)

    x, w = inputs()
    for traced in (torch.jit._trace.trace(function, (x, w)), torch.fx.symbolic_trace(function)):
        assert "fusedformer::" not in str(traced.graph)
        assert_close(traced(x, w), function(x, w))


@pytest.mark.parametrize("name", ["attention", "linear", "loss", "losses"])
def test_flops_are_those_of_the_plain_formula(name):
    def count():
        with FlopCounterMode(display=False) as counter:
            FUNCTIONS[name](*inputs()).sum().backward()
        return counter.get_total_flops()

    found, expected = on_both(count)
    # Losses that are not summed compute their logits twice.
    assert found == (expected * 4 // 3 if name == "losses" else expected) > 0


def test_a_library_refuses_a_call_that_is_described_otherwise():
    x, names = torch.zeros(3), native.argument_names("softmax_forward")
    values = (*SoftmaxCall(x, None, 9, 9, True, 1.0, False, None, 0, 1.0), x.clone(), None, 1)
    run = CPU.library.softmax_forward.func
    run(names, *values)
    for message, arguments in {
        "number of values": (names, *values[:-1]),
        "scale is missing": (names.replace("scale", "factor"), *values),
        "x is not a tensor": (names, 1, *values[1:]),
        "x has a dtype": (names, x.double(), *values[1:]),
        "scale has the wrong type": (names, *values[:5], x, *values[6:]),
        "seed has the wrong dtype": (names, *values[:7], x, *values[8:]),
        "novelty is not implemented": (f"{names} novelty", *values, True),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            run(*arguments)


def recorded_calls():
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "fusedformer":
                defaults = [x.default_value for x in op._schema.arguments[len(args) :]]
                calls.append(
                    (op, [x.detach() if torch.is_tensor(x) else x for x in args] + defaults)
                )
            return op(*args, **kwargs or {})

    table, lengths = torch.tensor([[1, 0], [0, 0]]).int(), torch.tensor([9, 3]).int()
    cached = {"block_table": table, "key_lengths": lengths, "alibi_slopes": torch.ones(2)}
    with ff.use_backend("cpu"), Record():
        for function in FUNCTIONS.values():
            function(*inputs()).sum().backward()
        ff.varlen_attention(**packed([3, 4], [5, 2]), dropout_p=0.1).sum().backward()
        ff.attention(*[leaf(2, 2, 5, 8)] * 3, mask=torch.rand(10) < 0.9, **cached).sum().backward()
    return calls


def spoilt(x, other, draw):
    if isinstance(x, bool):
        return not x
    if isinstance(x, int):
        return draw.choice([-1, 0, 1, 2, 3, 7, 1 << 30, 1 << 40, -(1 << 40)])
    if isinstance(x, float):
        return draw.choice([0.0, -1.0, 0.5, 1e39, float("nan")])
    if isinstance(x, str):
        return draw.choice(["cuda", "torch", "reference", "", "nonsense"])
    if x is None or not x.dim():
        return other
    axis, size = draw.randrange(x.dim()), draw.choice([0, 1, 2, 3, 40])
    dtypes = [torch.float64, torch.float32, torch.float16, torch.int32, torch.int64, torch.bool]
    return draw.choice(
        [
            lambda: None,
            lambda: other,
            lambda: x.to(draw.choice(dtypes)),
            lambda: x.new_ones(*x.shape[:axis], size, *x.shape[axis + 1 :]),
            lambda: x.as_strided(x.shape, [0] * x.dim()),
            lambda: torch.stack((x, x), -1)[..., 0],
            lambda: x.transpose(0, axis),
            lambda: x.unsqueeze(axis),
            lambda: x.sum(axis).to(x.dtype),
            lambda: (x * -1000).to(x.dtype),
        ]
    )()


def fuzz(rounds):
    draw, outcomes = random.Random(0), {"ran": 0, "refused": 0}
    for op, valid in recorded_calls():
        tensors = [x for x in valid if torch.is_tensor(x)]
        for _ in range(rounds):
            arguments = list(valid)
            for place in draw.sample(range(len(valid)), draw.choice([1, 1, 2, 3])):
                arguments[place] = spoilt(valid[place], draw.choice(tensors), draw)
            try:
                op(*arguments)
                outcomes["ran"] += 1
            except (ff.ArgumentError, TypeError, IndexError):
                outcomes["refused"] += 1
    return outcomes


def test_wrong_arguments_to_the_ops_end_in_errors_and_never_in_a_signal():
    script = "import test_routes; print(min(test_routes.fuzz(400).values()))"
    done = subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path[:0] = {sys.path}; {script}"],
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 1000
