import json

import cv2
import numpy as np
import pytest

from agriseg_cli.main import main
from agriseg_tf.camera import Camera
from agriseg_tf.capture import calibrate
from agriseg_tf.capture.chessboard import compute_line_deviation, find_corners
from agriseg_tf.capture.intrinsics_solver import fit_intrinsics
from agriseg_tf.data import read_image, write_image
from agriseg_tf.errors import DataError
from agriseg_tf.media.video.writer import open_video_writer

CAMERA = Camera((360, 480), (215, 216), (244, 176), (0.05, 0.01, 0, 0))
BOARD = (7, 5)
# A rotation vector and the board's center, in squares from the camera.
POSES = [
    ((0.4, 0, 0), (0, -1.5, 6)),
    ((-0.4, 0.1, 0.1), (0, 2, 6.5)),
    ((0, 0.6, 0), (3.5, 0, 6)),
    ((0.1, -0.6, -0.1), (-3.5, 0, 6)),
    ((0.3, 0.3, 0.4), (0, 0, 6)),
    ((-0.3, -0.3, -0.2), (-1, 0.5, 5.5)),
]


def get_opencv_intrinsics(camera):
    (fx, fy), (cx, cy) = camera.focal, camera.centre
    return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]), np.array(camera.distortion)


@pytest.fixture(scope="module")
def board_images():
    """Images of the board through CAMERA, rendered with OpenCV's model."""
    pixels = np.stack(np.meshgrid(np.arange(480.0), np.arange(360.0)), -1)
    rays = cv2.fisheye.undistortPoints(pixels.reshape(1, -1, 2), *get_opencv_intrinsics(CAMERA)).reshape(
        360, 480, 2
    )
    squares = np.pad(np.indices((6, 8)).sum(0) % 2 * 200 + 30, 1, constant_values=230).astype(np.uint8)
    texture = cv2.blur(np.kron(squares, np.ones((40, 40), np.uint8)), (3, 3))
    board_images = []
    for rotation, center in POSES:
        plane = np.column_stack([cv2.Rodrigues(np.array(rotation, float))[0][:, :2], center])
        texture_coordinates = (
            cv2.perspectiveTransform(rays, np.linalg.inv(plane)) + np.array([5, 4])
        ) * 40 - 0.5
        gray = cv2.remap(
            texture, texture_coordinates.astype(np.float32), None, cv2.INTER_LINEAR, borderValue=230
        )
        board_images.append(np.dstack([cv2.GaussianBlur(gray, (0, 0), 0.7)] * 3))
    return board_images


def test_undistortion_maps_match_opencv_and_leave_no_blank_pixel():
    matrix, distortion = get_opencv_intrinsics(CAMERA)
    pinhole = matrix.copy()
    pinhole[0, 0] = pinhole[1, 1] = CAMERA.undistorted_focal
    x, y = cv2.fisheye.initUndistortRectifyMap(matrix, distortion, np.eye(3), pinhole, (480, 360), cv2.CV_32F)
    assert min(x.min(), y.min()) >= -0.5 and x.max() <= 479.5 and y.max() <= 359.5
    assert min(x.min(), y.min(), 479 - x.max(), 359 - y.max()) < 0.5
    np.testing.assert_allclose(
        CAMERA.compute_undistortion_maps((360, 480)), [x.clip(0, 479), y.clip(0, 359)], atol=0.01
    )
    np.testing.assert_allclose(CAMERA.undistort_points([x[40, 30], y[40, 30]]), (30, 40), atol=0.01)


def test_retained_fraction_matches_a_pixel_count():
    undistorted = CAMERA.undistort_points(np.stack(np.meshgrid(np.arange(480), np.arange(360)), -1))
    is_visible = ((undistorted >= -0.5) & (undistorted <= (479.5, 359.5))).all(axis=-1)
    assert CAMERA.retained_fraction == pytest.approx(is_visible.mean(), abs=0.003)


def test_gopro_preset_has_the_published_field_of_view():
    camera = Camera.load("gopro-hero3")
    edges = np.array([[[959.5, -0.5], [-0.5, 539.5], [-0.5, -0.5]]])
    tangents = np.linalg.norm(
        cv2.fisheye.undistortPoints(edges, *get_opencv_intrinsics(camera)), axis=-1
    ).ravel()
    np.testing.assert_allclose(2 * np.degrees(np.arctan(tangents)), [69.5, 118.2, 133.6], atol=0.01)


def test_camera_applies_to_any_size_of_its_aspect_ratio_only(board_images):
    def halve_size(image):
        return cv2.resize(image, (240, 180), interpolation=cv2.INTER_AREA)

    difference = CAMERA.undistort_image(halve_size(board_images[0])).astype(int) - halve_size(
        CAMERA.undistort_image(board_images[0])
    )
    assert np.abs(difference).mean() < 2
    with pytest.raises(DataError, match="270x480"):
        CAMERA.undistort_image(board_images[0][:270])


def test_non_monotonic_distortion_gives_monotonic_maps():
    x, _ = Camera((300, 400), (200, 200), (199.5, 149.5), (0, -0.3, 0, 0)).compute_undistortion_maps(
        (300, 400)
    )
    assert (np.diff(x[150]) > 0).all()


def test_camera_file_round_trips_and_invalid_fields_are_named(tmp_path):
    path = tmp_path / "camera.json"
    CAMERA.write_file(path)
    assert Camera.load(path) == CAMERA == Camera.from_config(json.loads(json.dumps(CAMERA.get_config())))
    for change, message in [
        ({"focal": [1]}, "focal"),
        ({"centre": [-9, 0]}, "centre"),
        ({"version": 3}, "Upgrade"),
    ]:
        path.write_text(json.dumps({"version": 1, **CAMERA.get_config(), **change}))
        with pytest.raises(DataError, match=f"camera.json.*{message}"):
            Camera.load(path)
    with pytest.raises(DataError, match="gopro-hero3"):
        Camera.load("gopro-hero4")


@pytest.mark.parametrize("focal", [170, 300, 700])
def test_fit_recovers_wide_and_narrow_intrinsics(focal):
    camera = Camera((360, 480), (focal, focal + 1), (250, 170), (0.08, -0.01, 0, 0))
    board = np.array([[(x - 3, y - 2, 0.0) for y in range(5) for x in range(7)]])
    corners = [
        cv2.fisheye.projectPoints(
            board,
            np.array(rotation, float),
            np.array(center) * (1, 1, focal / 215),
            *get_opencv_intrinsics(camera),
        )[0]
        for rotation, center in POSES
    ]
    fit = fit_intrinsics(np.reshape(corners, (-1, 5, 7, 2)), camera.size)
    np.testing.assert_allclose(fit.intrinsics[:4], [*camera.focal, *camera.centre], rtol=0.002)
    assert fit.image_errors.max() < 0.02


@pytest.mark.slow
def test_calibrate_fits_the_intrinsics_and_names_skipped_images(tmp_path, board_images, capsys):
    rows, columns = np.indices((360, 480), np.float32)
    bent = cv2.remap(board_images[4], columns + 4 * np.sin(rows / 20), rows, cv2.INTER_LINEAR)
    unusable_images = {
        "wall": np.full((360, 480, 3), 128, np.uint8),
        "duplicate": board_images[0],
        "small": board_images[4][20:],
        "bent": bent,
    }
    for name, image in (dict(enumerate(board_images)) | unusable_images).items():
        write_image(tmp_path / "board" / f"{name}.png", image)
    (tmp_path / "board" / "broken.jpg").write_bytes(b"\xff\xd8")
    command = ["calibrate", str(tmp_path / "board"), "--board", "7x5", "-o", str(tmp_path / "camera.json")]
    assert main(command) == 0
    printed = capsys.readouterr().out
    assert all(name in printed for name in (*unusable_images, "broken.jpg", "over 6 images"))
    camera = Camera.read_file(tmp_path / "camera.json")
    np.testing.assert_allclose([*camera.focal, *camera.centre], [*CAMERA.focal, *CAMERA.centre], atol=1.5)
    assert main(command) == 2


def test_calibrate_accepts_a_video(tmp_path, board_images):
    with open_video_writer(tmp_path / "board.mp4", 2) as write_frame:
        for image in board_images:
            write_frame(image)
    assert calibrate(tmp_path / "board.mp4", BOARD).camera.focal == pytest.approx(CAMERA.focal, rel=0.01)


def test_insufficient_images_are_rejected(tmp_path, board_images):
    squares = np.kron(np.indices((6, 8)).sum(0) % 2 * 200 + 30, np.ones((12, 12))).astype(np.uint8)
    for shift in range(3):
        frontal = np.full((360, 480, 3), 230, np.uint8)
        frontal[140:212, 180 + 5 * shift : 276 + 5 * shift] = squares[..., None]
        write_image(tmp_path / f"{shift}.png", cv2.GaussianBlur(frontal, (0, 0), 0.7))
    with pytest.raises(DataError, match="too similar"):
        calibrate(tmp_path, BOARD)
    with pytest.raises(DataError, match="8x6 squares is 7x5"):
        calibrate(tmp_path, (8, 6))


@pytest.mark.slow
def test_real_gopro_images_have_straight_lines_after_undistortion(real_data):
    paths = sorted((real_data / "media" / "calib_gopro").glob("*.JPG"))
    result = calibrate(paths[1::2], (15, 9))
    assert result.error < 0.5
    held_out_image = read_image(paths[14])
    assert compute_line_deviation(find_corners(held_out_image, (15, 9))) > 1
    assert compute_line_deviation(find_corners(result.camera.undistort_image(held_out_image), (15, 9))) < 0.5
