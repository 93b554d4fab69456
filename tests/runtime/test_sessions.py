"""The choice of execution provider, against a mock of ONNX Runtime."""

import sys
from unittest.mock import Mock

import pytest

from agriseg_tf.runtime.sessions import open_session

CPU, CUDA, OPENVINO = "CPUExecutionProvider", "CUDAExecutionProvider", "OpenVINOExecutionProvider"


@pytest.mark.parametrize(
    ("installed", "requested", "cuda_failure", "expected", "warning"),
    [
        (["AzureExecutionProvider", CPU], None, None, CPU, None),
        ([CUDA, CPU], None, None, CUDA, None),
        ([CUDA, CPU], [CPU], None, CPU, None),
        ([CUDA, CPU], [(CUDA, {"device_id": 1})], None, CUDA, None),
        ([CPU], [CUDA], None, CPU, f"has only {CPU}. Falling back to {CPU}"),
        ([CUDA, OPENVINO, CPU], None, "raises", OPENVINO, f"no driver. Falling back to {OPENVINO}"),
        ([CUDA, CPU], None, "is dropped", CPU, f"failed to initialize. Falling back to {CPU}"),
    ],
)
def test_first_working_provider_is_used(
    monkeypatch, capsys, installed, requested, cuda_failure, expected, warning
):
    def create_session(path, options, providers):
        names = [provider if isinstance(provider, str) else provider[0] for provider in providers]
        if cuda_failure == "raises" and CUDA in names:
            raise RuntimeError("no driver")
        return Mock(
            get_providers=lambda: [name for name in (*names, CPU) if not cuda_failure or name != CUDA]
        )

    onnxruntime = Mock(get_available_providers=lambda: installed, InferenceSession=create_session)
    monkeypatch.setitem(sys.modules, "onnxruntime", onnxruntime)
    assert open_session("model.onnx", providers=requested).get_providers()[0] == expected
    log = capsys.readouterr().err
    assert (f"Cannot use {CUDA}" in log and warning in log) if warning else not log


def test_telemetry_is_disabled_before_onnx_runtime_is_imported(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime.py").write_text(
        "import os\nraise ImportError(os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "onnxruntime", raising=False)
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    with pytest.raises(ImportError, match=r"^1$"):
        open_session(tmp_path / "model.onnx")
