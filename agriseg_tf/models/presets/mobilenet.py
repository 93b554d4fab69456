"""`fast` and `medium`: a MobileNet, fine-tuned, under a small feature pyramid."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import keras

from agriseg_tf import layers
from agriseg_tf.backbones import MobileNet, MobileNetV3
from agriseg_tf.layers import ConvNorm
from agriseg_tf.layers.bands import get_view_channels
from agriseg_tf.models.optimizers import AnnealedMuon
from agriseg_tf.models.presets.config import ModelPreset, Tensors, create_resize_stages
from agriseg_tf.models.presets.metric_pairwise import MetricLoss, build_metric_pairwise_terms
from agriseg_tf.pipeline.crop_sampler import SamplingConfig
from agriseg_tf.resizing import WorkingSize


def _build_small_encoder() -> keras.Model:
    # At the decoder's learning rate, the encoder would lose its pretrained features within a hundred steps.
    return _configure_fine_tuning(MobileNet(), 0.035)


def _build_large_encoder() -> keras.Model:
    # The layers at stride 2 are the most expensive to train.
    return _configure_fine_tuning(
        MobileNetV3(), 0.08, frozen_prefixes=("conv_stem", "blocks.0.", "blocks.1.0.")
    )


def _configure_fine_tuning(
    encoder: keras.Model, learning_rate_multiplier: float, frozen_prefixes: tuple[str, ...] = ()
) -> keras.Model:
    for layer in encoder.layers:
        if isinstance(layer, ConvNorm):
            layer.enable_fine_tuning(learning_rate_multiplier)
            layer.trainable = not layer.name.startswith(frozen_prefixes)
    return encoder


def _build_network(
    build_encoder: Callable[[], keras.Model], inputs: Tensors, class_count: int, _: WorkingSize
) -> tuple[keras.KerasTensor, keras.KerasTensor]:
    pixels = inputs["pixels"]
    stride4, stride8, stride16, stride32 = build_encoder()(get_view_channels(pixels))[1:]
    if pixels.shape[-1] > 3:
        # The encoder's three inputs keep their pretrained meaning, so further bands get a branch beside it.
        bands4 = ConvNorm(16, 3, 2, name="bands4")(ConvNorm(16, 3, 2, name="bands2")(pixels / 64 - 2))
        stride4 += ConvNorm(stride4.shape[-1], 1, name="bands_to4")(bands4)
        stride8 += ConvNorm(stride8.shape[-1], 3, 2, name="bands_to8")(bands4)
    x = ConvNorm(64, 3, name="top32")(stride32)
    x = layers.Upsample(2)(x) + ConvNorm(64, 1, name="side16")(stride16)
    x = ConvNorm(64, 3, name="merge16")(x)
    x = layers.Upsample(2)(x) + ConvNorm(64, 1, name="side8")(stride8)
    x = ConvNorm(48, 3, name="merge8")(x)
    coarse = layers.Upsample(2)(layers.ClassScores(class_count, name="coarse_scores")(x))
    x = layers.Upsample(2)(ConvNorm(16, 1, name="narrow8")(x)) + ConvNorm(16, 1, name="side4")(stride4)
    x = ConvNorm(16, 3, name="merge4")(x)
    return coarse + layers.ClassScores(class_count, name="fine_scores")(x), x


FAST = ModelPreset(
    size=WorkingSize(288 * 576, 32),
    create_stages=create_resize_stages,
    build_network=partial(_build_network, _build_small_encoder),
    build_pairwise_terms=build_metric_pairwise_terms,
    sampling=SamplingConfig(crop_size=(192, 256), stride=4, zoom_range=(0.75, 1.5), color_jitter=True),
    loss=MetricLoss(weight_power=0.2, margin=1.5, noise=2.5, noise_span=16),
    batch_size=4,
    learning_rate=4e-3,
    steps=10000,
    upsampling_block_size=2,
    optimizer=AnnealedMuon,
)
MEDIUM = replace(FAST, build_network=partial(_build_network, _build_large_encoder), steps=8000)
