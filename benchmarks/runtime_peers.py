"""A model's forward pass in ONNX Runtime and in OpenVINO, in fp32 on the CPU.

Each runs in a process of its own, since its threads would compete with torch's.
"""

import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cached_property
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.benchmarks.timing import Work

_loaded: dict[str, Callable[[], Any]] = {}  # in a runtime's process


class _FirstOutput(nn.Module):
    def __init__(self, model: nn.Module, names: list[str]) -> None:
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


RUNTIMES = {"ONNX Runtime": _onnx_runtime, "OpenVINO": _openvino}


def _load(runtime: str, *arguments: Any) -> Any:
    _loaded["model"] = RUNTIMES[runtime](*arguments)
    return _loaded["model"]()


def _run(repeats: int) -> None:
    for _ in range(repeats):
        _loaded["model"]()


class Exported:
    """Exports for exactly these shapes, which is the runtimes' best case."""

    def __init__(self, model: nn.Module, inputs: dict[str, Tensor]) -> None:
        self._model, self._inputs, self._folder = model, inputs, tempfile.TemporaryDirectory()

    @cached_property
    def _path(self) -> str:
        path, names = str(Path(self._folder.name, "model.onnx")), list(self._inputs)
        wrapped = _FirstOutput(self._model, names).eval()
        torch.onnx.export(
            wrapped, tuple(self._inputs.values()), path, input_names=names, dynamo=False
        )
        return path

    def prepare(self, runtime: str, repeats: int) -> Work:
        """The result crosses between the processes once, so that copying it is not timed."""
        process = ProcessPoolExecutor(1, get_context("spawn"))
        arrays = {name: x.numpy() for name, x in self._inputs.items()}
        first = process.submit(_load, runtime, self._path, arrays, torch.get_num_threads())
        result = torch.from_numpy(first.result())

        def work() -> Tensor:
            process.submit(_run, repeats).result()
            return result

        return work
