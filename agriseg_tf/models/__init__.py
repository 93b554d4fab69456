"""The model families. To add one, write its module here and list its class in `FAMILIES`."""

from agriseg_tf.models.base import SegmentationModel
from agriseg_tf.models.deep_ssvm import BACKBONES, DeepSSVM, Softmax
from agriseg_tf.models.houthooft.autoencoder import Autoencoder
from agriseg_tf.models.houthooft.superpixel_ssvm import SuperpixelSSVM
from agriseg_tf.models.loading import load
from agriseg_tf.models.reranker.model import CoarseReranker

FAMILIES: dict[str, type[SegmentationModel]] = {
    model.family: model for model in (DeepSSVM, Softmax, Autoencoder, SuperpixelSSVM, CoarseReranker)
}

__all__ = [
    "BACKBONES",
    "FAMILIES",
    "Autoencoder",
    "CoarseReranker",
    "DeepSSVM",
    "SegmentationModel",
    "Softmax",
    "SuperpixelSSVM",
    "load",
]
