"""Measurements through `predict_files`, `Stream`, an export's runner and the ROS node."""

import json
import runpy
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import keras
import numpy as np
import pytest
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

import agriseg_tf as ag
from agriseg_cli.main import main
from agriseg_tf import runtime
from agriseg_tf.camera import Camera, Mount
from agriseg_tf.camera.frame_geometry import create_measurer
from agriseg_tf.data import write_image
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.inference.predictor import Predictor
from agriseg_tf.media.rosbag.reader import BagSource
from agriseg_tf.prediction import Stream, predict_files
from agriseg_tf.prediction.measurements import render_overlay
from agriseg_tf.runtime.occupancy_grid import list_occupied_points
from tests.helpers import rosbag_factory
from tests.helpers.ground_scenes import get_matrix, render_scene

CAMERA = Camera((48, 80), (60, 60), (40, 23), (-0.1, 0.01, 0, 0, 0), "pinhole")
MOUNT = Mount(1.5, 30)
NAMES = "cover", "obstacles", "rows", "edge"
ROS_TYPES = get_typestore(Stores.ROS2_JAZZY).types


@pytest.fixture(scope="module")
def model():
    roles = "drivable", "crop", "living"
    keras.utils.set_random_seed(0)
    classes = ag.classes.ClassSet.from_names(["soil", "wheat", "person"], roles)
    model = ag.models.Softmax(classes, backbone="paper", image_size=(16, 24))
    rng = np.random.default_rng(0)
    for weight in model.trainable_weights:
        weight.assign_add(rng.normal(0, 0.02, weight.shape))
    return model


@pytest.fixture(scope="module")
def image(scenes):
    return scenes.frames("train")[0].image()


def read_records(directory):
    return [json.loads(line) for line in (directory / "measurements.jsonl").read_text().splitlines()]


def create_camera_info(camera, is_ros1=False):
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_JAZZY)
    projection = np.pad(get_matrix(camera.get_undistorted_camera()), ((0, 0), (0, 1)))
    matrices = {
        "d": np.array(camera.distortion[:5]),
        "k": get_matrix(camera),
        "r": np.eye(3),
        "p": projection,
    }
    fields = {name.upper() if is_ros1 else name: matrix.ravel() for name, matrix in matrices.items()}
    roi = store.types["sensor_msgs/msg/RegionOfInterest"](0, 0, 0, 0, False)
    return fields | {
        "height": 48,
        "width": 80,
        "distortion_model": "plumb_bob",
        "binning_x": 0,
        "binning_y": 0,
        "roi": roi,
    }


def write_calibrated_bag(path, image, bag_format="mcap"):
    topics = {
        "/rear/camera_info": [create_camera_info(replace(CAMERA, focal=(99, 99)), bag_format == "ros1")],
        "/front/image_raw": [
            rosbag_factory.create_image_message(np.roll(image, shift, 1), "rgb8") for shift in (0, 1)
        ],
        "/front/camera_info": [create_camera_info(CAMERA, bag_format == "ros1")],
    }
    return rosbag_factory.write_bag(path, topics, bag_format)


@pytest.mark.parametrize("bag_format", ["mcap", "sqlite", "ros1"])
def test_camera_info_beside_the_image_topic_is_read(tmp_path, image, bag_format):
    source = BagSource(write_calibrated_bag(tmp_path / "drive", image, bag_format))
    assert source.read_camera(is_rectified=False) == CAMERA
    assert source.read_camera(is_rectified=True) == CAMERA.get_undistorted_camera()


@pytest.mark.slow
def test_images_and_bags_get_records_and_ros_messages(tmp_path, model, image):
    write_image(tmp_path / "a.png", image)
    options = {"measure": NAMES, "mount": MOUNT, "overlay": True}
    with pytest.raises(UsageError, match="Pass `camera`"):
        predict_files(model, tmp_path / "a.png", tmp_path / "images", **options)
    predict_files(model, tmp_path / "a.png", tmp_path / "images", camera=CAMERA, **options)
    # `camera` does not undistort the frame, so the record is that of the raw image's prediction.
    raw_result = runtime.SegmentationResult(*(array[0] for array in Predictor(model)(image[None])[:2]))
    expected = Stream(model, camera=CAMERA, mount=MOUNT).measure(raw_result, NAMES)
    assert read_records(tmp_path / "images") == [
        {"file": "a.png", "labels": "a.png", "time": None, **expected}
    ]
    assert not (tmp_path / "images" / "camera.json").exists()

    summary = predict_files(
        model, write_calibrated_bag(tmp_path / "drive", image), tmp_path / "bag", **options
    )
    first, second = read_records(tmp_path / "bag")
    assert not summary.errors
    assert (second["file"], second["labels"], second["time"]) == ("drive", "drive/000001.png", 0.1)
    assert first["cover_area"] == pytest.approx(expected["cover_area"], rel=0.02)
    with AnyReader([tmp_path / "bag" / "drive_bag"]) as reader:
        messages = {
            connection.topic.removeprefix("/segmentation/"): reader.deserialize(data, connection.msgtype)
            for connection, _, data in reader.messages()
        }
    grid, cloud, info = messages["grid"], messages["obstacles"], messages["camera_info"]
    assert (grid.header.frame_id, cloud.header.frame_id, info.header.frame_id) == (
        "base_link",
        "base_link",
        "optical",
    )
    assert (grid.info.origin.position.x, grid.info.resolution) == pytest.approx((-20, 0.1))
    points = cloud.data.view("<f4").reshape(cloud.width, 3)
    assert len(points)
    np.testing.assert_allclose(
        points[:, :2], list_occupied_points(grid.data.reshape(400, 400), 0.1), atol=1e-5
    )
    np.testing.assert_allclose(info.k, get_matrix(CAMERA).ravel())
    assert (info.distortion_model, tuple(info.d)) == ("plumb_bob", CAMERA.distortion[:5])

    with pytest.raises(UsageError, match=r"measurements\.jsonl already exists"):
        predict_files(model, tmp_path / "a.png", tmp_path / "bag", measure="cover")


@pytest.mark.slow
def test_failed_recording_leaves_no_records(tmp_path, model, image):
    write_image(tmp_path / "a.png", image)
    messages = [
        rosbag_factory.create_image_message(pixels, "rgb8") for pixels in (image, image, image, image[:20])
    ]
    inputs = tmp_path / "a.png", rosbag_factory.write_bag(tmp_path / "drive", {"/image": messages})
    summary = predict_files(model, inputs, tmp_path / "out", measure="cover", camera=CAMERA, mount=MOUNT)
    assert "aspect ratio" in summary.errors[0]
    assert [record["file"] for record in read_records(tmp_path / "out")] == ["a.png"]


def test_overlay_shows_lines_boxes_and_the_top_down_view():
    camera, mount = replace(CAMERA, size=(360, 600), focal=(450, 450), centre=(300, 180)), Mount(2, 15)
    labels = render_scene(camera, mount, lambda x, y: y < -1, [(2, 6, (0.5, 1), (0, 1.7))]).clip(0, 2)
    classes = ag.classes.ClassSet.from_names(["soil", "wheat", "person"], ["drivable", "crop", "living"])
    measurer = create_measurer(classes.names, classes.roles, camera, mount)
    prediction = runtime.SegmentationResult(
        np.where(np.arange(360)[:, None] < 80, 0, labels), np.ones(labels.shape)
    )
    record = measurer.measure(prediction, NAMES)
    overlay = render_overlay(np.zeros((360, 600, 3), np.uint8), prediction, classes, measurer, record)
    x, y = np.array(record["edge"]["line"][20], int)
    left, top, _, bottom = record["obstacles"][0]["box"]
    assert (overlay[y, x].tolist(), overlay[(top + bottom) // 2, left].tolist()) == (
        [0, 230, 255],
        [255, 60, 60],
    )
    assert (overlay[-120:, -120:] == (215, 235, 215)).all(axis=-1).mean() > 0.1


def test_uncalibrated_camera_info_is_rejected(tmp_path, image):
    info = create_camera_info(CAMERA) | {"k": np.zeros(9)}
    topics = {"/image": [rosbag_factory.create_image_message(image, "rgb8")], "/camera_info": [info]}
    with pytest.raises(DataError, match="/camera_info is unusable, so pass `camera`"):
        BagSource(rosbag_factory.write_bag(tmp_path / "drive", topics)).read_camera(is_rectified=False)


@pytest.mark.slow
def test_exported_runner_and_ros_node_measure_as_stream_does(tmp_path, model, image, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("model.keras")
    CAMERA.write_file("camera.json")
    MOUNT.write_file("mount.json")
    options = "--format onnx --size 48x80 --min-agreement 0.9 --camera camera.json --mount mount.json"
    assert not main(["export", "model.keras", "-o", "vehicle", *options.split()])
    segmenter, stream = runtime.Segmenter("vehicle"), Stream(model, camera=CAMERA, mount=MOUNT)
    result = segmenter(image)
    assert segmenter.measure(result, NAMES) == stream.measure(result, NAMES)
    grid = segmenter.compute_occupancy_grid(result)
    np.testing.assert_array_equal(grid, stream.compute_occupancy_grid(result))

    # The mocked messages are the dataclasses of `rosbags`, which reject a missing or unknown field.
    node_class = type("Node", (), {"__init__": Mock(return_value=None), "create_subscription": Mock()})
    node_class.declare_parameter = lambda _node, _name, default: SimpleNamespace(value=default)
    node_class.create_publisher = lambda *_: Mock()
    modules = {
        "rclpy": Mock(),
        "rclpy.node": Mock(Node=node_class),
        "rclpy.qos": Mock(),
        "vision_msgs.msg": Mock(),
    }
    for package in "std_msgs", "sensor_msgs", "nav_msgs", "geometry_msgs":
        types = {
            name.rpartition("/")[2]: value for name, value in ROS_TYPES.items() if name.startswith(package)
        }
        modules[f"{package}.msg"] = SimpleNamespace(**types | {"Image": SimpleNamespace})
    for name, module in (modules | {"segmenter": runtime}).items():
        monkeypatch.setitem(sys.modules, name, module)
    node = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "ros2_node.py"))["SegmentationNode"]()
    header = SimpleNamespace(stamp=SimpleNamespace(sec=1, nanosec=0), frame_id="optical")
    node.handle_image(SimpleNamespace(header=header, **rosbag_factory.create_image_message(image, "rgb8")))
    published = {
        name: publisher.publish.call_args[0][0] for name, publisher in node.geometry_publishers.items()
    }
    assert published.keys() == runtime.GEOMETRY_TOPICS.keys()
    assert (published["grid"].data.typecode, published["grid"].data.tolist()) == ("b", grid.ravel().tolist())
