"""The hub name, pinned commit and dimensions of every pretrained encoder."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from agriseg_tf.backbones import hub
from agriseg_tf.io.paths import PathLike


@dataclass(frozen=True)
class EncoderSpec:
    """An entry of `ENCODERS`. `width` and `heads` apply to transformers only."""

    title: str
    source: str
    revision: str
    width: int = 0
    heads: int = 0

    def open_checkpoint(
        self, source: PathLike | None = None
    ) -> AbstractContextManager[dict[str, np.ndarray]]:
        """Open the pinned weights, or those of `source` if it is another hub name or a local path."""
        source = source or self.source
        return hub.open_checkpoint(source, self.title, self.revision if source == self.source else None)


ENCODERS = {
    "dinov2-small": EncoderSpec(
        "DINOv2 ViT-S/14", "facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056", 384, 6
    ),
    "dinov2-base": EncoderSpec(
        "DINOv2 ViT-B/14", "facebook/dinov2-base", "f9e44c814b77203eaa57a6bdbbd535f21ede1415", 768, 12
    ),
    "mobilenetv3-large": EncoderSpec(
        "MobileNetV3-Large", "timm/mobilenetv3_large_100.ra_in1k", "96f46a1c52932f27492dff66c72378eb99b443a7"
    ),
    "mobilenetv4-small": EncoderSpec(
        "MobileNetV4-Conv-Small",
        "timm/mobilenetv4_conv_small.e2400_r224_in1k",
        "331fb803779522b685cf942e15f914fb6741c1eb",
    ),
}
