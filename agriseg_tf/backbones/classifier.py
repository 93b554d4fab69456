"""A fully convolutional ImageNet classifier, which replaces OverFeat in Houthooft's models."""

import keras

from agriseg_tf.backbones.mobilenet_v4 import MobileNet, assign_from_timm
from agriseg_tf.io.paths import PathLike
from agriseg_tf.layers.convolution import ConvNorm

IMAGENET_CLASSES = 1000
STRIDE = 32


class ImageNetClassifier(keras.Model):
    """RGB images (B, H, W, 3), from 0 to 255, to ImageNet log-probabilities (B, H / 32, W / 32, 1000).

    It is a frozen MobileNetV4-Conv-Small with local instead of global pooling, so one pass classifies every window.

    Args:
        pool: The pooling window's size in cells. At 7, the center cell of a 224×224 image equals the standard output.
    """

    def __init__(self, pool: int, name: str = "imagenet_classifier") -> None:
        images = keras.Input((None, None, 3))
        x = ConvNorm(960, 1, name="blocks.4.0")(MobileNet()(images)[-1])
        if pool > 1:
            x = keras.layers.AveragePooling2D(pool, 1, "same")(x)
        x = keras.layers.Conv2D(IMAGENET_CLASSES, 1, name="classifier")(ConvNorm(1280, 1, name="head")(x))
        super().__init__(images, keras.ops.log_softmax(x), name=name)
        self.trainable = False

    def load(self, source: PathLike | None = None) -> None:
        """Load the weights of a hub model or local directory in the layout of `timm`.

        Args:
            source: The hub name or path. By default the pinned revision of `MobileNet.spec`.

        Raises:
            DataError: If the weights cannot be downloaded or belong to another architecture.
        """
        with MobileNet.spec.open_checkpoint(source) as arrays:
            assign_from_timm(self.get_layer("mobilenet"), arrays)
            assign_from_timm(self, arrays)
            kernel = arrays["classifier.weight"].T[None, None]
            self.get_layer("classifier").set_weights([kernel, arrays["classifier.bias"]])
