"""Calibrating activation ranges on sample frames, and quantizing an ONNX model's convolutions."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from agriseg_tf.concurrency import get_cpu_count
from agriseg_tf.export.onnx_builder import OnnxGraphBuilder
from agriseg_tf.runtime.sessions import import_onnxruntime, open_session

type ModelInputs = dict[str, np.ndarray]

# A smaller convolution gains less than its conversions cost. This also keeps class scores, edge weights and the
# visibility test in float32.
_MIN_CONVOLUTION_WEIGHTS = 4000


class ChannelStats(NamedTuple):
    """The statistics of each channel of an activation, over all calibration frames."""

    minimum: np.ndarray
    maximum: np.ndarray
    mean: np.ndarray

    @property
    def center(self) -> np.ndarray:
        """The midpoint of each channel's range."""
        return (self.minimum + self.maximum) / 2

    @property
    def radius(self) -> np.ndarray:
        """Half of each channel's range."""
        return (self.maximum - self.minimum) / 2


def measure_activations[Key](
    model: onnx.ModelProto, tensors: Mapping[Key, str], inputs: Sequence[ModelInputs]
) -> dict[Key, ChannelStats]:
    """Run a model on each of `inputs`, and return the statistics of `tensors`, which have rank 3 and channels last."""
    builder, instrumented = OnnxGraphBuilder("calibration"), onnx.ModelProto()
    names = [
        builder.add_node(op_type, tensor, axes=[0, 1], keepdims=0)
        for tensor in tensors.values()
        for op_type in ("ReduceMin", "ReduceMax", "ReduceMean")
    ]
    instrumented.CopyFrom(model)
    instrumented.graph.node.extend(builder.nodes)
    instrumented.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    session = open_session(instrumented.SerializeToString(), get_cpu_count())
    results = [
        np.array(values, float) for values in zip(*(session.run(names, feed) for feed in inputs), strict=True)
    ]
    return {
        key: ChannelStats(minima.min(0), maxima.max(0), means.mean(0))
        for key, minima, maxima, means in zip(
            tensors, results[::3], results[1::3], results[2::3], strict=True
        )
    }


def quantize_convolutions(model: onnx.ModelProto, inputs: Sequence[ModelInputs]) -> onnx.ModelProto:
    """Return `model` with its large convolutions in static int8, calibrated on `inputs`. The solver has none."""
    import_onnxruntime()
    from onnxruntime import quantization

    class InputReader(quantization.CalibrationDataReader):
        remaining = iter(inputs)

        def get_next(self) -> ModelInputs | None:
            return next(self.remaining, None)

    weight_counts = {initializer.name: math.prod(initializer.dims) for initializer in model.graph.initializer}
    nodes = [
        node
        for node in model.graph.node
        if node.op_type == "Conv" and weight_counts.get(node.input[1], 0) >= _MIN_CONVOLUTION_WEIGHTS
    ]
    if not nodes:
        return model
    # A listed ReLU is absorbed into its convolution's output range.
    outputs = {node.output[0] for node in nodes}
    nodes += [node for node in model.graph.node if node.op_type == "Relu" and node.input[0] in outputs]
    with tempfile.TemporaryDirectory() as directory:
        float_path, int8_path = Path(directory, "float32.onnx"), Path(directory, "int8.onnx")
        quantization.quant_pre_process(model, float_path, skip_optimization=True, skip_symbolic_shape=True)
        quantization.quantize_static(
            float_path,
            int8_path,
            InputReader(),
            op_types_to_quantize=["Conv", "Relu"],
            nodes_to_quantize=[node.name for node in nodes],
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            # 7-bit weights, which cannot overflow on x86 without VNNI.
            reduce_range=True,
        )
        return onnx.load(int8_path)
