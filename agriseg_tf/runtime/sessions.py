"""ONNX Runtime sessions, and the choice of execution provider."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

CPU_PROVIDER = "CPUExecutionProvider"
#: The providers that are used if installed, in order of preference. TensorRT must be requested by name, since it
#: compiles the network for minutes at every start unless its engine cache is configured.
ACCELERATOR_PROVIDERS = (
    "CUDAExecutionProvider",
    "MIGraphXExecutionProvider",
    "ROCMExecutionProvider",
    "OpenVINOExecutionProvider",
    "DmlExecutionProvider",
    "CoreMLExecutionProvider",
)

_logger = logging.getLogger(__name__)


def import_onnxruntime() -> Any:
    """Import ONNX Runtime with its telemetry disabled."""
    # The official builds send telemetry for each model that they open, unless this is set before the import.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def open_session(
    model: Path | bytes,
    threads: int = 0,
    providers: Sequence[Any] | None = (),
    dimensions: Mapping[str, int] | None = None,
) -> Any:
    """Open an ONNX model with the first execution provider that works, and log a warning for each that does not.

    Args:
        model: A file, or its content.
        threads: The size of the session's thread pool. 0 is one thread for each core.
        providers: Names or (name, options) pairs in order of preference, or None for the installed
            `ACCELERATOR_PROVIDERS`. The CPU is the last fallback.
        dimensions: Values for the graph's symbolic dimensions, with which ONNX Runtime folds all shape computations.

    Returns:
        An `onnxruntime.InferenceSession`. The first of its `get_providers()` runs the graph.
    """
    onnxruntime, source = import_onnxruntime(), model if isinstance(model, bytes) else str(model)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Between runs the pool would spin on the cores that OpenCV and the other session need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for name, length in (dimensions or {}).items():
        options.add_free_dimension_override_by_name(name, length)

    installed = onnxruntime.get_available_providers()
    if providers is None:
        providers = [name for name in ACCELERATOR_PROVIDERS if name in installed]
    candidates = [providers] if isinstance(providers, str) else list(providers)
    for index, provider in enumerate(candidates):
        name = _get_provider_name(provider)
        if name == CPU_PROVIDER:
            return onnxruntime.InferenceSession(source, options, providers=[provider])
        reason = f"this build of ONNX Runtime has only {', '.join(installed)}"
        if name in installed:
            # The later providers run the nodes that this one does not support.
            usable = [entry for entry in candidates[index:] if _get_provider_name(entry) in installed]
            try:
                session = onnxruntime.InferenceSession(source, options, providers=usable)
            except Exception as error:  # ONNX Runtime's exceptions have no other common base class.
                reason = str(error)
            else:
                if session.get_providers()[0] == name:
                    return session
                reason = "it failed to initialize"
        fallback = _get_provider_name([*candidates, CPU_PROVIDER][index + 1])
        _logger.warning("Cannot use %s: %s. Falling back to %s.", name, reason, fallback)
    return onnxruntime.InferenceSession(source, options, providers=[CPU_PROVIDER])


def run_session(session: Any, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Run a session and return all of its outputs by name."""
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs)))


def _get_provider_name(provider: Any) -> str:
    return provider if isinstance(provider, str) else provider[0]
