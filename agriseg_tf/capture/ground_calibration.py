"""Fitting a `Mount` to one image of a chessboard that lies on the ground."""

import math
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from agriseg_tf.camera import Camera, Mount
from agriseg_tf.camera.frame_geometry import select_frame_camera
from agriseg_tf.capture.chessboard import find_corners
from agriseg_tf.data.frame_metadata import MetadataFinder
from agriseg_tf.errors import DataError, UsageError, prefix_errors
from agriseg_tf.io.paths import PathLike
from agriseg_tf.media.images import read_image
from agriseg_tf.runtime.ground_projection import compute_rotation
from agriseg_tf.runtime.undistortion import LensInverse

# The limit of the RMS reprojection error, as a fraction of the image's diagonal.
_MAX_RELATIVE_ERROR = 0.002
# Above this pitch, the top of the image indicates the camera's direction better than the optical axis.
_STEEP_PITCH = 60


class GroundCalibration(NamedTuple):
    """The result of `calibrate_ground`.

    Attributes:
        mount: Its `x` and `y` are 0, so the vehicle's origin is below the camera.
        error: The RMS reprojection error in pixels.
    """

    mount: Mount
    error: float


def calibrate_ground(
    image_path: PathLike, board: tuple[int, int], square_size: float, camera: Camera
) -> GroundCalibration:
    """Fit the camera's height, pitch, roll and yaw, as `agriseg calibrate --ground` does.

    Args:
        image_path: An image of a chessboard that lies flat on the ground, with its edges parallel to the vehicle's.
            That determines the yaw up to a multiple of 90°, and the solution nearest to straight ahead is returned.
        board: The number of inner corners, as (columns, rows).
        square_size: The side of a square in metres.
        camera: The camera that took the image.

    Returns:
        The fitted mount, and the error of the fit.

    Raises:
        UsageError: If `board` or `square_size` is invalid.
        DataError: If the board is not found, does not fit `camera`, or gives an impossible mount.
    """
    if min(board) < 3 or not 0 < square_size <= 2:
        raise UsageError(
            f"`board` is {board[0]}x{board[1]} and `square_size` is {square_size:g}, but the board needs at least 3x3 "
            "inner corners, and squares of up to 2 metres. 50 mm is 0.05."
        )
    image = read_image(image_path)
    correction = MetadataFinder()(Path(image_path)).camera
    camera = select_frame_camera(camera, correction, None, image_path) or camera
    camera.check_size(image.shape[:2], image_path)
    if (corners := find_corners(image, board)) is None:
        raise DataError(
            f"{image_path} shows no chessboard with {board[0]}x{board[1]} inner corners. Check `board`, or use a "
            "larger board nearer to the camera."
        )
    scale = np.divide(camera.size, image.shape[:2])[::-1]
    rays = LensInverse(camera.get_config()).undistort_pixels((corners.reshape(-1, 2) + 0.5) * scale - 0.5)
    rotation, translation, ray_error = _solve_board_pose(rays, board, square_size)
    error = ray_error * camera.focal[0] / scale[0]
    if not error <= _MAX_RELATIVE_ERROR * math.hypot(*image.shape[:2]):
        raise DataError(
            f"The board in {image_path} has a reprojection error of {error:.1f} pixels. Check that it is flat, and "
            "that `camera` is this camera's calibration."
        )
    with prefix_errors(image_path):
        return GroundCalibration(_convert_pose(rotation, translation), error)


def _solve_board_pose(
    rays: np.ndarray, board: tuple[int, int], square_size: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the board's rotation and translation in the camera's frame, and the RMS error at z = 1."""
    columns, rows = np.meshgrid(*map(np.arange, board))
    points = np.stack([columns, rows, 0 * rows], axis=-1).reshape(-1, 3) * float(square_size)
    _, rotation_vector, translation = cv2.solvePnP(points, rays, np.eye(3), None, flags=cv2.SOLVEPNP_SQPNP)
    rotation_vector, translation = cv2.solvePnPRefineLM(
        points, rays, np.eye(3), None, rotation_vector, translation
    )
    residuals = (
        cv2.projectPoints(points, rotation_vector, translation, np.eye(3), None)[0].reshape(-1, 2) - rays
    )
    return (
        cv2.Rodrigues(rotation_vector)[0],
        translation.ravel(),
        math.sqrt((residuals**2).sum(axis=1).mean()),
    )


def _convert_pose(rotation: np.ndarray, translation: np.ndarray) -> Mount:
    # The ground's normal, in the camera's frame.
    up = rotation[:, 2] * -np.sign(rotation[:, 2] @ translation)
    pitch, roll = math.degrees(math.asin(np.clip(-up[2], -1, 1))), math.degrees(math.atan2(-up[0], -up[1]))
    rotation_without_yaw = compute_rotation(pitch, roll, 0)
    board_axis, forward = rotation_without_yaw @ rotation[:, 0], rotation_without_yaw[:, 2]
    if pitch > _STEEP_PITCH:
        forward = -rotation_without_yaw[:, 1]
    board_angle, forward_angle = (
        math.degrees(math.atan2(axis[1], axis[0])) for axis in (board_axis, forward)
    )
    yaw = (forward_angle - board_angle + 45) % 90 - 45 - forward_angle
    return Mount(round(float(-up @ translation), 4), round(pitch, 3), round(roll, 3), round(yaw, 3))
