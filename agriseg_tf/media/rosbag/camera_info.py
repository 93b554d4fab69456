"""The calibration that a bag records beside an image topic."""

from collections.abc import Iterable
from pathlib import PurePosixPath

from agriseg_tf.camera import Camera
from agriseg_tf.camera.calibration_files import convert_calibration
from agriseg_tf.errors import DataError
from agriseg_tf.media.rosbag.messages import CAMERA_INFO_TYPE, SerializedMessage, deserialize_fields

# The search ends after this many frames, so that a long bag without a calibration is not read twice.
_MAX_FRAME_COUNT = 300


def find_camera(messages: Iterable[SerializedMessage], image_topic: str, is_rectified: bool) -> Camera | None:
    """Return the camera of the `camera_info` topic in the namespace nearest to `image_topic`, or None.

    Args:
        messages: The bag's messages in recording order.
        image_topic: The topic of the frames.
        is_rectified: The frames have the intrinsics of the projection matrix, and no distortion.

    Raises:
        DataError: If the message is corrupt, or is not a supported calibration.
    """
    topics = [str(parent / "camera_info") for parent in PurePosixPath("/", image_topic).parents]
    found: dict[str, SerializedMessage] = {}
    frame_count = 0
    for message in messages:
        frame_count += message.topic == image_topic
        if message.type_name == CAMERA_INFO_TYPE:
            found.setdefault("/" + message.topic.lstrip("/"), message)
        if topics[0] in found or frame_count > _MAX_FRAME_COUNT:
            break
    topic = next((topic for topic in topics if topic in found), None)
    try:
        return _convert_message(found[topic], is_rectified) if topic else None
    except DataError as error:
        raise DataError(f"{topic} is unusable, so pass `camera`. {error}") from error


def _convert_message(message: SerializedMessage, is_rectified: bool) -> Camera:
    if (info := deserialize_fields(message)) is None:
        raise DataError("Its first message is corrupt.")
    distortion, matrix, projection = (
        getattr(info, name.upper() if message.is_ros1 else name) for name in "dkp"
    )
    matrix, model, roi = matrix.copy(), info.distortion_model, info.roi
    if is_rectified:
        matrix, distortion, model = projection.reshape(3, 4)[:, :3].flatten(), distortion[:0], ""
    matrix[[2, 5]] -= roi.x_offset, roi.y_offset
    # Binning scales the frames, which a `Camera` allows.
    size = roi.height or info.height, roi.width or info.width
    return Camera.from_config(convert_calibration(size, matrix.tolist(), distortion.tolist(), model))
