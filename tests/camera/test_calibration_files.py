"""Pinhole cameras, mounts and their files."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest

from agriseg_tf.camera import Camera, Mount
from agriseg_tf.camera.frame_geometry import select_frame_camera
from agriseg_tf.errors import DataError, UsageError
from tests.helpers.ground_scenes import DISTORTED, FISHEYE, PINHOLE, RATIONAL, get_matrix

STORED_DIRECTORY = Path(__file__).parents[1] / "stored" / "geometry"
ROS_YAML = """image_width: 640
image_height: 360
camera_name: narrow_stereo
camera_matrix:
  rows: 3
  cols: 3
  data: [420.     ,   0.     , 322.     ,
           0.     , 425.     , 177.     ,
           0.     ,   0.     ,   1.     ]
distortion_model: plumb_bob
distortion_coefficients:
  rows: 1
  cols: 5
  data: [-0.2, 0.06, 2e-3, -0.001, -0.005]
"""


def test_ros_yaml_loads(tmp_path):
    (path := tmp_path / "ost.yaml").write_text(ROS_YAML)
    assert Camera.load(path) == DISTORTED


@pytest.mark.parametrize("camera", [DISTORTED, RATIONAL, FISHEYE])
def test_file_written_by_opencv_loads(tmp_path, camera):
    storage = cv2.FileStorage(str(path := tmp_path / "camera.yml"), cv2.FILE_STORAGE_WRITE)
    storage.write("image_width", 640)
    storage.write("image_height", 360)
    storage.write("fisheye_model", int(camera is FISHEYE))
    storage.write("camera_matrix", get_matrix(camera))
    storage.write("distortion_coefficients", np.array(camera.distortion)[:, None])
    storage.release()
    assert Camera.load(path) == camera


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        ({"image_width: 640": ""}, "no image_width"),
        ({"plumb_bob": "omni"}, "distortion_model is 'omni'"),
        ({"distortion_model: plumb_bob": "", ", -0.005": ""}, "fit both lens models"),
        ({"420.": "0"}, "from a calibration"),
        ({"420.": "wide"}, "only numbers"),
        ({"420.": "nan"}, "focal must be"),
        ({"]": ""}, "cannot be read as YAML"),
        ({ROS_YAML: ""}, "no camera_matrix"),
    ],
)
def test_invalid_yaml_names_the_file_and_the_cause(tmp_path, replacements, message):
    text = ROS_YAML
    for old, new in replacements.items():
        text = text.replace(old, new)
    (path := tmp_path / "ost.yaml").write_text(text)
    with pytest.raises(DataError, match=f"ost.yaml.*{message}"):
        Camera.load(path)


def test_fisheye_config_and_repr_are_as_stored_digests_expect():
    camera = Camera((4, 6), (5, 5), (2, 2), (0, 0, 0, 0))
    expected = "size=(4, 6), focal=(5.0, 5.0), centre=(2.0, 2.0), distortion=(0.0, 0.0, 0.0, 0.0)"
    assert repr(camera) == f"Camera({expected})"
    assert list(camera.get_config()) == ["size", "focal", "centre", "distortion"]


@pytest.mark.parametrize(
    ("name", "expected"), [("camera.json", DISTORTED), ("mount.json", Mount(1.65, 12, -1, 2, 0.8, 0.1))]
)
def test_stored_files_load_and_are_written_identically(tmp_path, name, expected):
    assert type(expected).load(STORED_DIRECTORY / name) == expected
    expected.write_file(tmp_path / name)
    assert (tmp_path / name).read_text() == (STORED_DIRECTORY / name).read_text()


@pytest.mark.parametrize("camera", [DISTORTED, RATIONAL])
def test_pinhole_undistortion_maps_match_opencv(camera):
    matrices = (
        get_matrix(camera),
        np.array(camera.distortion),
        None,
        get_matrix(camera.get_undistorted_camera()),
    )
    expected_x, expected_y = cv2.initUndistortRectifyMap(*matrices, (640, 360), cv2.CV_32FC1)
    expected = expected_x.clip(0, 639), expected_y.clip(0, 359)
    np.testing.assert_allclose(camera.compute_undistortion_maps(camera.size), expected, atol=0.01)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"height": 0}, "height must be"),
        ({"pitch": 10}, "height must be"),
        ({"height": "1.6"}, "height must be"),
        ({"height": 1, "pitch": 120}, "pitch must be"),
        ({"height": 1, "yaw": float("nan")}, "yaw must be"),
        ({"height": 1, "tilt": 10}, "field 'tilt'"),
    ],
)
def test_impossible_mount_is_rejected(tmp_path, fields, message):
    (path := tmp_path / "mount.json").write_text(json.dumps({"version": 1, **fields}))
    with pytest.raises(DataError, match=f"mount.json.*{message}"):
        Mount.load(path)


def test_undistorted_frames_are_described_by_the_pinhole_view():
    view = FISHEYE.get_undistorted_camera()
    assert select_frame_camera(FISHEYE, None, None) == FISHEYE
    assert select_frame_camera(PINHOLE, None, FISHEYE) == PINHOLE
    for arguments in (FISHEYE, FISHEYE, None), (None, FISHEYE, FISHEYE), (None, None, FISHEYE):
        assert select_frame_camera(*arguments) == view
    with pytest.raises(UsageError, match="Omit `camera`"):
        select_frame_camera(PINHOLE, FISHEYE, FISHEYE)
