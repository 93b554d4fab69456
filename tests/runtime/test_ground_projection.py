"""The projection between pixels and the ground, against OpenCV's."""

import numpy as np
import pytest

from agriseg_tf.camera import Mount
from agriseg_tf.runtime.ground_projection import GroundProjection
from tests.helpers.ground_scenes import DISTORTED, FISHEYE, PINHOLE, RATIONAL, project_points


def create_projection(camera, mount, size=None):
    return GroundProjection(camera.get_lens_parameters(), mount.get_config(), size or camera.size)


@pytest.mark.parametrize("camera", [PINHOLE, DISTORTED, RATIONAL, FISHEYE])
@pytest.mark.parametrize("mount", [Mount(1.65), Mount(2.4, 25, -7, 30, 1.2, -0.4), Mount(9, 90, 180, -160)])
@pytest.mark.parametrize("scale", [1, 0.5])
def test_both_directions_match_opencv(camera, mount, scale):
    projection = create_projection(camera, mount, (int(360 * scale), int(640 * scale)))
    pixels = np.random.default_rng(0).uniform((1, 200), (639, 359), (200, 2))
    points = projection.project_to_ground(pixels * scale)
    np.testing.assert_allclose(
        project_points(np.pad(points, ((0, 0), (0, 1))), camera, mount), pixels, atol=0.01
    )
    np.testing.assert_allclose(projection.project_to_image(points), pixels * scale, atol=0.01)


def test_signs_follow_rep_103():
    center = np.add(PINHOLE.centre, 0.5)
    point = create_projection(PINHOLE, Mount(2, 45, yaw=90, x=1)).project_to_ground(center)
    np.testing.assert_allclose(point, (1, 2), atol=1e-6)
    left, right = create_projection(PINHOLE, Mount(2, 45, roll=5)).project_to_ground(
        np.add(center, [[-50, 0], [50, 0]])
    )
    assert left[1] > 0 > right[1]
    assert right[0] < left[0]


def test_sky_and_invisible_ground_are_nan():
    projection = create_projection(DISTORTED, Mount(1.65))
    assert np.isnan(projection.project_to_ground(np.array([320.0, 100]))).all()
    # Behind the camera, below the frame, and where the distortion polynomial folds back into the frame.
    points = np.array([[-10, 0], [1, 0], *([10, y] for y in range(15, 60))])
    assert np.isnan(projection.project_to_image(points)).all()


def test_camera_that_sees_no_ground_is_rejected():
    with pytest.raises(ValueError, match="pitch of -40°, the camera sees no ground"):
        create_projection(PINHOLE, Mount(1, -40))
