"""Choosing the camera that describes labeled frames, which may have been undistorted."""

from collections.abc import Sequence

from agriseg_tf.camera.intrinsics import Camera
from agriseg_tf.camera.mount import Mount
from agriseg_tf.errors import UsageError
from agriseg_tf.runtime.measurement import FrameMeasurer


def select_frame_camera(
    camera: Camera | None, correction: Camera | None, model_camera: Camera | None, name: object = "The frame"
) -> Camera | None:
    """Return the intrinsics of a frame as the model labels it, or None if they are unknown.

    Args:
        camera: The camera that the user passed for measurements. It never causes undistortion.
        correction: The camera that the frame is known to be undistorted with.
        model_camera: The model's camera. Without `correction`, the user has declared the frame undistorted.
        name: The frame's file or source.

    Raises:
        UsageError: If `camera` contradicts `correction`.
    """
    correction = correction or (model_camera if camera in (None, model_camera) else None)
    if correction is None:
        return camera
    undistorted_camera = correction.get_undistorted_camera()
    if camera not in (None, correction, undistorted_camera):
        raise UsageError(
            f"{name} is undistorted with {correction}, but `camera` is {camera}. Omit `camera`, since the "
            "undistorted view is known."
        )
    return undistorted_camera


def create_measurer(
    class_names: Sequence[str], roles: Sequence[str | None], frame_camera: Camera | None, mount: Mount | None
) -> FrameMeasurer:
    """Create the measurer of frames that `frame_camera` describes.

    Raises:
        UsageError: If there is a mount but no camera, or the camera sees no ground.
    """
    lens = frame_camera.get_lens_parameters() if frame_camera else None
    return FrameMeasurer(class_names, roles, lens, mount.get_config() if mount else None, UsageError)
