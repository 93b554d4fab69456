"""Reading, validating and writing datasets. This package does not import TensorFlow."""

from agriseg_tf.data.dataset import Dataset, Frame
from agriseg_tf.data.loader import load
from agriseg_tf.data.masks import read_mask, write_mask
from agriseg_tf.data.synthetic_scenes import synthetic
from agriseg_tf.media.images import read_image, write_image
from agriseg_tf.runtime.bands import BandSet

__all__ = [
    "BandSet",
    "Dataset",
    "Frame",
    "load",
    "read_image",
    "read_mask",
    "synthetic",
    "write_image",
    "write_mask",
]
