"""Time `plants` beside VegAnn's published network, a U-Net on ResNet-34, in ONNX Runtime on a 512x512 image.

    python benchmarks/plants_speed.py IMAGE [--export DIR]

The U-Net has the layers of `segmentation_models_pytorch.Unet("resnet34")`, with batch normalization folded into the
convolutions. Its weights are random, which does not change its time. It is timed without pre- or postprocessing,
and `plants` from uint8 pixels to labels and confidence. The two alternate, so that load affects both alike.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx
import onnxruntime

import agriseg_tf as ag
from agriseg_tf.runtime.segmenter import Segmenter

IMAGE_SIDE = 512
ROUND_COUNT, CALLS_PER_ROUND = 10, 3
# (channels, residual blocks) of each stage of ResNet-34, and the channels of each decoder block.
ENCODER_STAGES = (64, 3), (128, 4), (256, 6), (512, 3)
DECODER_CHANNELS = 256, 128, 64, 32, 16


class GraphBuilder:
    """Collects the nodes and constants of an ONNX graph. Each method returns the name of its output."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._rng = np.random.default_rng(0)

    def add_node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(onnx.helper.make_node(operator, inputs, [f"node{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def add_constant(self, values: np.ndarray) -> str:
        self.constants.append(
            onnx.numpy_helper.from_array(np.float32(values), f"constant{len(self.constants)}")
        )
        return self.constants[-1].name

    def add_convolution(self, x: str, inputs: int, outputs: int, size: int = 3, stride: int = 1) -> str:
        kernel = self._rng.normal(0, (inputs * size * size) ** -0.5, (outputs, inputs, size, size))
        weights = self.add_constant(kernel), self.add_constant(np.zeros(outputs))
        return self.add_node("Conv", x, *weights, strides=[stride] * 2, pads=[size // 2] * 4)


def build_unet() -> onnx.ModelProto:
    graph, channels = GraphBuilder(), 64
    x = graph.add_node("Relu", graph.add_convolution("image", 3, channels, 7, 2))
    skips = [(x, channels)]
    x = graph.add_node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for width, block_count in ENCODER_STAGES:
        for _ in range(block_count):
            stride = 1 if width == channels else 2
            shortcut = x if stride == 1 else graph.add_convolution(x, channels, width, 1, stride)
            x = graph.add_node("Relu", graph.add_convolution(x, channels, width, 3, stride))
            x = graph.add_node(
                "Relu", graph.add_node("Add", graph.add_convolution(x, width, width), shortcut)
            )
            channels = width
        skips.append((x, channels))
    skips.pop()
    for width in DECODER_CHANNELS:
        scales = graph.add_constant(np.array([1, 1, 2, 2]))
        x = graph.add_node(
            "Resize", x, "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
        )
        if skips:
            skip, skip_channels = skips.pop()
            x, channels = graph.add_node("Concat", x, skip, axis=1), channels + skip_channels
        for _ in range(2):
            x, channels = graph.add_node("Relu", graph.add_convolution(x, channels, width)), width
    x = graph.add_convolution(x, channels, 1)
    image, logits = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, (1, count, IMAGE_SIDE, IMAGE_SIDE))
        for name, count in (("image", 3), (x, 1))
    )
    unet = onnx.helper.make_graph(graph.nodes, "unet", [image], [logits], graph.constants)
    return onnx.helper.make_model_gen_version(unet, opset_imports=[onnx.helper.make_opsetid("", 17)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("image", type=Path)
    parser.add_argument("--export", type=Path, help="an existing ONNX export of plants")
    args = parser.parse_args()
    image = cv2.resize(ag.data.read_image(args.image), (IMAGE_SIDE, IMAGE_SIDE))
    with tempfile.TemporaryDirectory() as directory:
        if not args.export:
            ag.export.export(ag.models.load("plants"), directory, "onnx", samples=[image])
        segmenter = Segmenter(args.export or directory)
    unet = build_unet()
    print(
        f"The U-Net has {sum(np.prod(constant.dims) for constant in unet.graph.initializer) / 1e6:.1f} M weights."
    )
    session = onnxruntime.InferenceSession(unet.SerializeToString())
    feed = {"image": np.float32(image).transpose(2, 0, 1)[None].copy() / 255}

    functions = {"plants": lambda: segmenter(image), "U-Net": lambda: session.run(None, feed)}
    seconds: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(ROUND_COUNT):
        for name, function in functions.items():
            # The other session's threads spin for a moment after its last call.
            time.sleep(0.2)
            for _ in range(CALLS_PER_ROUND):
                start = time.perf_counter()
                function()
                seconds[name].append(time.perf_counter() - start)
    ours, theirs = (1000 * np.median(values) for values in seconds.values())
    print(f"plants: {ours:.1f} ms; U-Net: {theirs:.1f} ms; ratio: {theirs / ours:.1f}")


if __name__ == "__main__":
    main()
