"""The policy that decides whether a frame must be undistorted for a model."""

import re
from pathlib import PurePath

from agriseg_tf.camera import Camera
from agriseg_tf.data.frame_metadata import FrameMetadata
from agriseg_tf.data.recording_ids import get_original_stem
from agriseg_tf.errors import DataError, UsageError

# The stems that `agriseg frames` writes. The pattern excludes dates and other tools' counters, which are similar.
_EXTRACTED_STEM = re.compile(r"(?!(frame|image|img)s?_[0-9]+$).+_[01][0-9]{7}", re.IGNORECASE)
# A bag source is named "PATH (TOPIC)". Matches image_proc's image_rect_color and ZED's rgb/color/rect/image.
_RECTIFIED_TOPIC = re.compile(r"\(([\w/]*[/_])?(rect|rectified|undistorted)([/_][\w/]*)?\)$", re.IGNORECASE)


def resolve_undistortion(
    camera: Camera | None, metadata: FrameMetadata, name: object, corrected: bool | None = None
) -> Camera | None:
    """Decide whether a frame must be undistorted for a model.

    A frame is undistorted if its metadata says so, and otherwise raw.

    Args:
        camera: The model's camera, if it has one.
        metadata: The frame's metadata.
        name: The frame's file or source.
        corrected: The user's declaration. True means that no frame needs undistortion, and False that frames without
            metadata are raw.

    Returns:
        The camera to undistort the frame with, or None if the frame is used as it is.

    Raises:
        DataError: If the frame was undistorted with another camera.
        UsageError: If `corrected` is None and `name` suggests that the frame may be undistorted already: it is an
            extracted frame that has lost its metadata, or comes from a bag's rectified topic.
    """
    if camera is None or corrected or metadata.camera == camera:
        return None
    if metadata.camera:
        raise DataError(
            f"{name} was corrected with another camera than the model's. Use the raw frame, or pass "
            "`corrected=True` to use it as it is."
        )
    if corrected is None and has_lost_metadata(metadata, name):
        raise UsageError(
            f"{name} is named like a frame from `agriseg frames`, but has no record of its lens correction. "
            "Pass `corrected=True` or `corrected=False`, or put its frames.json and camera.json beside it."
        )
    if corrected is None and is_rectified_topic(name):
        raise UsageError(
            f"The topic of {name} suggests that it is rectified. Pass `corrected=True` or `corrected=False`."
        )
    return camera


def is_rectified_topic(name: object) -> bool:
    """Return whether the source `name` is a bag's topic whose name follows ROS's convention for rectified images."""
    return bool(_RECTIFIED_TOPIC.search(str(name)))


def has_lost_metadata(metadata: FrameMetadata, name: object) -> bool:
    """Return whether the file `name` is named like an extracted frame, but `metadata` has no video or camera."""
    has_metadata = metadata.video is not None or metadata.camera is not None
    return not has_metadata and bool(_EXTRACTED_STEM.fullmatch(get_original_stem(PurePath(str(name)).stem)))
