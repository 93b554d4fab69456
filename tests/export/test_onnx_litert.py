"""ONNX and LiteRT files, and the ONNX export's runner."""

import functools
from pathlib import Path

import cv2
import keras
import numpy as np
import pytest

import agriseg_tf as ag
from agriseg_tf.camera import Camera
from agriseg_tf.errors import DataError
from agriseg_tf.models.presets import dinov2
from agriseg_tf.models.weight_transfer import find_encoders
from agriseg_tf.prediction import Stream
from agriseg_tf.runtime import Segmenter

pytestmark = pytest.mark.slow

ROS_NODE = Path(__file__).parents[2] / "examples" / "ros2_node.py"
CLIENT_SCRIPTS = {
    "onnx": """
import onnxruntime
session = onnxruntime.InferenceSession(model)
outputs = dict(zip([output.name for output in session.get_outputs()], session.run(None, {"images": images})))
""",
    "litert": """
from ai_edge_litert.interpreter import Interpreter
outputs = Interpreter(model).get_signature_runner()(images=images)
""",
}
RUNNER_SCRIPT = """
import sys, numpy
sys.path.insert(0, sys.argv[1])
from segmenter import Segmenter
labels, confidence = zip(*map(Segmenter(sys.argv[1]), numpy.load(sys.argv[2] + "/video.npy")))
numpy.savez(sys.argv[2] + "/results.npz", labels=labels, confidence=confidence)
assert "tensorflow" not in sys.modules
"""
# Mocks only the ROS modules that the node may import, which exclude cv_bridge.
ROS_NODE_SCRIPT = """
import array, runpy, sys, numpy
from types import SimpleNamespace
from unittest.mock import Mock
export_directory, node_path, data_directory = sys.argv[1:]
sys.path.insert(0, export_directory)
published = {}

class Node:
    def __init__(self, name): pass
    def declare_parameter(self, name, default): return SimpleNamespace(value=export_directory)
    def create_publisher(self, kind, topic, qos): return Mock(publish=published.setdefault(topic, []).append)
    def create_subscription(self, kind, topic, callback, qos): self.callback = callback

def spin(node):
    for index, frame in enumerate(numpy.load(data_directory + "/video.npy")):
        node.callback(SimpleNamespace(
            header=SimpleNamespace(stamp=SimpleNamespace(sec=5, nanosec=index * 10**8)),
            height=frame.shape[0], width=frame.shape[1], step=3 * frame.shape[1], encoding="bgr8", is_bigendian=0,
            data=array.array("B", frame[..., ::-1].tobytes()),
        ))

messages = Mock(Image=SimpleNamespace, LabelInfo=SimpleNamespace, VisionClass=SimpleNamespace)
sys.modules.update({"rclpy": Mock(spin=spin), "rclpy.node": Mock(Node=Node), "rclpy.qos": Mock()})
sys.modules.update(dict.fromkeys(["sensor_msgs.msg", "std_msgs.msg", "vision_msgs.msg"], messages))
runpy.run_path(node_path, run_name="__main__")
masks = [numpy.reshape(mask.data, (mask.height, mask.step)) for mask in published["segmentation/mask"]]
numpy.save(data_directory + "/masks.npy", masks)
"""


def run_client(run_isolated, format, path, images):
    np.save(path.parent / "images.npy", images)
    script = (
        "import sys, numpy\nmodel, directory = sys.argv[1:]\nimages = numpy.load(directory + '/images.npy')"
        f"{CLIENT_SCRIPTS[format]}numpy.savez(directory + '/outputs.npz', **outputs)\n"
        "assert 'tensorflow' not in sys.modules"
    )
    run_isolated("python", "-c", script, path, path.parent)
    return np.load(path.parent / "outputs.npz")


@pytest.fixture(scope="module")
def camera_model(run_directory):
    model = ag.models.load(run_directory)
    model.camera = Camera.load("gopro-hero3")
    return model


@pytest.fixture(params=["onnx", "litert"])
def format(request):
    pytest.importorskip({"onnx": "tf2onnx", "litert": "ai_edge_litert"}[request.param])
    return request.param


@pytest.fixture(scope="module")
def get_export(camera_model, tmp_path_factory):
    """A function that returns the export in a format, and creates it once."""
    return functools.cache(
        lambda format: camera_model.export(tmp_path_factory.mktemp(format), format, size=(72, 128))
    )


@pytest.fixture(scope="module")
def onnx_export(get_export):
    pytest.importorskip("tf2onnx")
    return get_export("onnx")


@pytest.fixture(scope="module")
def video(images):
    """A noisy pan at another size than the export's, followed by a black frame."""
    panorama, rng = cv2.resize(images[0], (400, 180)), np.random.default_rng(0)
    frames = [
        panorama[:, 3 * index : 3 * index + 320] + rng.normal(0, 6, (180, 320, 3)) for index in range(8)
    ]
    return np.clip([*frames, 0 * frames[0]], 0, 255).astype(np.uint8)


def test_raw_frames_are_undistorted_and_labeled_without_tensorflow(
    format, get_export, camera_model, images, run_isolated
):
    exported, raw = get_export(format), images[:1, 12:84]
    outputs = run_client(run_isolated, format, exported.path, raw)

    undistorted = camera_model.camera.undistort_image(raw[0])[None]
    assert np.mean(outputs["labels"] == camera_model.predict_on_batch(undistorted)) >= 0.99
    assert np.mean(outputs["labels"] == camera_model.predict_on_batch(raw)) < 0.98
    assert np.abs(outputs["grid_scores"] - camera_model.scores(undistorted)).mean() < 0.005
    np.testing.assert_array_equal(outputs["grid_confidence"], outputs["grid_scores"].max(-1))
    assert not run_client(run_isolated, format, exported.path, 0 * raw)["grid_confidence"].any()
    assert f"{exported.milliseconds:.1f} ms a frame" in repr(exported)


def test_onnx_graph_meets_the_requirements_of_tensorrt(onnx_export):
    import onnx

    graph = onnx.shape_inference.infer_shapes(onnx.load(onnx_export.path)).graph
    assert not {node.op_type for node in graph.node} & {"Loop", "If", "Scan", "NonZero", "Shape"}
    shapes = [value.type.tensor_type.shape for value in (*graph.input, *graph.output)]
    assert min(dimension.dim_value for shape in shapes for dimension in shape.dim) > 0
    assert {node.op_type for node in graph.node if "images" in node.input} == {"Cast"}
    types = {value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    assert onnx.TensorProto.UINT8 not in types | {array.data_type for array in graph.initializer}


def test_runner_matches_stream_without_this_package(onnx_export, camera_model, video, run_isolated, tmp_path):
    np.save(tmp_path / "video.npy", video)
    log = run_isolated("python", "-c", RUNNER_SCRIPT, onnx_export.path.parent, tmp_path)
    assert log.count("ExecutionProvider") == 1
    actual, stream = np.load(tmp_path / "results.npz"), Stream(camera_model)
    labels, confidence = map(np.stack, zip(*(stream(frame)[:2] for frame in video), strict=True))
    assert actual["labels"].dtype == labels.dtype == np.uint8 and labels.shape == video.shape[:3]
    assert np.mean(actual["labels"] == labels) >= 0.995
    assert np.abs(actual["confidence"] - confidence).mean() < 0.005
    assert confidence[:-1].min() > 0 and not confidence[-1].any() and not actual["confidence"][-1].any()


def test_ros_node_publishes_labels_and_255_for_a_covered_camera(onnx_export, video, run_isolated, tmp_path):
    np.save(tmp_path / "video.npy", video[[0, -1]])
    run_isolated("python", "-c", ROS_NODE_SCRIPT, onnx_export.path.parent, ROS_NODE, tmp_path)
    visible_mask, covered_mask = np.load(tmp_path / "masks.npy")
    np.testing.assert_array_equal(visible_mask, Segmenter(onnx_export.path.parent)(video[0]).labels)
    assert (covered_mask == 255).all()


def test_stream_equals_predict_on_its_first_frame_only(model, video):
    expected = model.predictor(video[:3])
    smoothed, frame_by_frame = Stream(model), Stream(model, frame_by_frame=True)
    matches = [
        [np.array_equal(stream(video[index]).labels, expected.labels[index]) for index in range(3)]
        for stream in (smoothed, frame_by_frame)
    ]
    assert matches == [[True, False, False], [True, True, True]]
    smoothed.reset()
    np.testing.assert_allclose(smoothed(video[2]).confidence, expected.confidence[2], atol=1e-4)


def test_runner_recovers_from_invalid_frames_and_size_changes(onnx_export, video, tmp_path):
    with pytest.raises(FileNotFoundError, match="ONNX export"):
        Segmenter(tmp_path)
    segmenter = Segmenter(onnx_export.path.parent)
    expected = segmenter(video[0])
    for frame, message in (video[0, :, :200], "aspect ratio of the camera"), (video[0, ..., 0], "uint8 RGB"):
        with pytest.raises(ValueError, match=message):
            segmenter(frame)
    assert segmenter(cv2.resize(video[0], (1920, 1080))).labels.shape == (1080, 1920)
    np.testing.assert_array_equal(segmenter(video[0]).labels, expected.labels)


def test_size_with_another_aspect_ratio_than_the_camera_is_rejected(format, camera_model, tmp_path):
    with pytest.raises(DataError, match="camera has the aspect ratio"):
        camera_model.export(tmp_path, format, size=(96, 128))


def test_dinov2_backbone_converts(format, data, tmp_path, monkeypatch, capsys):
    # One block has every op type that twelve have, and 13 rows of patches make two tiles.
    monkeypatch.setattr(dinov2, "_OUTPUT_BLOCKS", (1,))
    keras.utils.set_random_seed(0)
    model = ag.models.Softmax(data.classes, image_size=(182, 28), weights=None, tiled=True)
    for weight in next(find_encoders(model)).weights:
        weight.assign(keras.random.normal(weight.shape, stddev=0.05))
    exported = model.export(tmp_path, format, size=(160, 48))
    assert exported.agreement.pixels > 0.998 and len(exported.agreement.by_class) > 1
    assert exported.synthetic and "synthetic frames only" in capsys.readouterr().err


def test_medium_backbone_is_saved_and_converts(format, data, hub_weights, tmp_path):
    keras.utils.set_random_seed(0)
    model = ag.models.Softmax(data.classes, backbone="medium", image_size=(64, 96))
    model.save(tmp_path / "model.keras")
    loaded, images = ag.models.load(tmp_path / "model.keras"), data.frames("train")[0].image()[None]
    np.testing.assert_array_equal(loaded(images)["unary"], model(images)["unary"])
    exported = loaded.export(tmp_path / "export", format, size=(64, 96))
    assert exported.agreement.pixels > 0.998 and len(exported.agreement.by_class) > 1
