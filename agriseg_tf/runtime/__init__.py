"""The code that runs on the vehicle.

The rest of the package imports it, and `export` copies this directory into each ONNX export, whose `segmenter.py`
re-exports `__all__`. It must therefore run on Python 3.8, use relative imports only, and depend on nothing but NumPy,
OpenCV and, in `sessions`, ONNX Runtime.
"""

from .base import SegmentationResult
from .ros_geometry import GEOMETRY_TOPICS, build_geometry_messages
from .ros_messages import decode_raw_image, encode_result
from .segmenter import Segmenter

__all__ = [
    "GEOMETRY_TOPICS",
    "SegmentationResult",
    "Segmenter",
    "build_geometry_messages",
    "decode_raw_image",
    "encode_result",
]
