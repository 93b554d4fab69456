"""Fitting a mount to a rendered chessboard."""

from dataclasses import astuple, replace

import cv2
import numpy as np
import pytest

from agriseg_cli.main import main
from agriseg_tf.camera import Mount
from agriseg_tf.capture import calibrate_ground
from agriseg_tf.errors import DataError
from tests.helpers.ground_scenes import DISTORTED, FISHEYE, PINHOLE, render_scene

SQUARE_SIZE = 0.12


def write_board_image(path, camera, mount, center_x):
    def get_intensities(x, y):
        rows, columns = np.floor((x - center_x) / SQUARE_SIZE + 3.5), np.floor(y / SQUARE_SIZE + 5)
        is_board = (abs(rows - 3) <= 3) & (abs(columns - 4.5) <= 4.5)
        return np.where(is_board & ((rows + columns) % 2 == 0), 20, 235)

    doubled = replace(
        camera,
        size=(720, 1280),
        focal=np.multiply(camera.focal, 2),
        centre=np.multiply(camera.centre, 2) + 0.5,
    )
    cv2.imwrite(
        str(path),
        cv2.resize(render_scene(doubled, mount, get_intensities), (640, 360), interpolation=cv2.INTER_AREA),
    )
    return path


@pytest.mark.parametrize(
    ("camera", "mount", "center_x"),
    [
        (DISTORTED, Mount(1.4, 35, -3, 6), 1.9),
        (FISHEYE, Mount(1.1, 40, 175, -4), 1.3),
        (PINHOLE, Mount(1.6, 85, 20, 10), 0.1),
    ],
)
def test_command_recovers_the_mount(tmp_path, camera, mount, center_x):
    image_path = write_board_image(tmp_path / "board.png", camera, mount, center_x)
    camera.write_file(tmp_path / "camera.json")
    options = f"--ground --board 9x6 --square-size {SQUARE_SIZE} --camera".split()
    assert not main(
        [
            "calibrate",
            str(image_path),
            *options,
            str(tmp_path / "camera.json"),
            "-o",
            str(tmp_path / "mount.json"),
        ]
    )
    fitted = Mount.load(tmp_path / "mount.json")
    assert fitted.height == pytest.approx(mount.height, rel=0.005)
    assert fitted.pitch == pytest.approx(mount.pitch, abs=0.2)
    # Near a pitch of 90°, roll and yaw rotate about almost the same axis.
    assert astuple(fitted)[2:] == pytest.approx(astuple(mount)[2:], abs=0.2 if mount.pitch < 60 else 2)


def test_missing_board_and_wrong_camera_are_rejected(tmp_path):
    path = write_board_image(tmp_path / "board.png", FISHEYE, Mount(0.8, 50), 0.8)
    with pytest.raises(DataError, match="no chessboard with 12x11"):
        calibrate_ground(path, (12, 11), SQUARE_SIZE, FISHEYE)
    with pytest.raises(DataError, match="reprojection error"):
        calibrate_ground(path, (9, 6), SQUARE_SIZE, PINHOLE)
