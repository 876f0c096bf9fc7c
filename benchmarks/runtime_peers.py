"""A forward pass in ONNX Runtime and in OpenVINO, in fp32 on the CPU.

Each runs in a process of its own, since its threads would compete with torch's.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.benchmarks.race import Skipped
from fusedformer.benchmarks.timing import Elsewhere, Session, Work

_loaded: dict[str, Callable[[], Any]] = {}  # in a runtime's process


class _FirstOutput(nn.Module):
    def __init__(self, model: Callable[..., Any], names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def _onnx_runtime(path: str, inputs: dict, threads: int) -> Callable[[], Any]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Otherwise its threads would spin through the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    used = {x.name: inputs[x.name] for x in session.get_inputs()}
    return lambda: session.run(None, used)[0]


def _openvino(path: str, inputs: dict, threads: int) -> Callable[[], Any]:
    # Where this import fails, OpenVINO takes a stub that sends nothing.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    options = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,
    }
    model = openvino.Core().compile_model(path, "CPU", options)
    request, used = (
        model.create_infer_request(),
        {x.any_name: inputs[x.any_name] for x in model.inputs},
    )
    return lambda: request.infer(used, share_inputs=True, share_outputs=True)[0]


_RUNTIMES = {"ONNX Runtime": _onnx_runtime, "OpenVINO": _openvino}


def _load(runtime: str, *arguments: Any) -> Any:
    _loaded["model"] = _RUNTIMES[runtime](*arguments)
    return _loaded["model"]()


def _time(calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        _loaded["model"]()
    return time.perf_counter() - start


def in_runtimes(
    write: Callable[[str], object],
    inputs: dict[str, Tensor],
    finish: Callable[[Tensor], object],
    session: Session,
    repeats: int = 1,
) -> dict[str, Callable[[], Work]]:
    """`write` saves an ONNX model at a path. `finish` makes a result of its output."""
    folder = tempfile.TemporaryDirectory()

    def prepare(runtime: str) -> Work:
        if session.quick:
            raise Skipped("not started under --quick")
        if any(x.requires_grad or x.dtype.itemsize == 2 for x in inputs.values()):
            raise Skipped("runs only the fp32 forward pass")
        path = Path(folder.name, "model.onnx")
        if not path.exists():
            write(str(path))
        process = ProcessPoolExecutor(1, get_context("spawn"))
        arrays = {name: x.contiguous().numpy() for name, x in inputs.items()}
        first = process.submit(_load, runtime, str(path), arrays, torch.get_num_threads())
        result = finish(torch.from_numpy(first.result()))
        return Elsewhere(result, lambda calls: process.submit(_time, calls * repeats).result())

    return {} if session.on_gpu else {name: partial(prepare, name) for name in _RUNTIMES}


def export(model: Callable[..., Any], inputs: dict[str, Tensor], path: str) -> None:
    """For exactly these shapes, which is the runtimes' best case. The first output is kept."""
    wrapped = _FirstOutput(model, list(inputs)).eval()
    torch.onnx.export(wrapped, (*inputs.values(),), path, input_names=[*inputs], dynamo=False)
