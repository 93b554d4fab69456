"""`accurate` and `large`: frozen DINOv2 features, decoded by a small network with a pixel-level detail branch."""

from dataclasses import replace
from functools import partial

import keras
import tensorflow as tf

from agriseg_tf import layers
from agriseg_tf.backbones.dinov2 import PATCH_SIZE, DinoV2
from agriseg_tf.concurrency import has_native_bfloat16
from agriseg_tf.layers import ConvNorm
from agriseg_tf.layers.bands import get_view_channels
from agriseg_tf.models.optimizers import AnnealedMuon
from agriseg_tf.models.presets.config import ModelPreset, Tensors, create_resize_stages
from agriseg_tf.models.presets.metric_pairwise import MetricLoss, build_metric_pairwise_terms
from agriseg_tf.pipeline.crop_sampler import SamplingConfig
from agriseg_tf.pipeline.preprocessing import Stage
from agriseg_tf.resizing import WorkingSize

_OUTPUT_BLOCKS = 4, 8, 10, 12
# Per axis of an encoder patch: the number of pixels in the detail branch's input, and of nodes in the output grid.
_PIXELS_PER_PATCH, _NODES_PER_PATCH = 12, 6
_CROP_PATCHES = 14


def _create_stages(size: WorkingSize, encoder: str = "dinov2-small", tiled: bool = False) -> list[Stage]:
    resize, dino = (
        layers.ResizeImages(size, name="resize_for_encoder"),
        DinoV2(_OUTPUT_BLOCKS, encoder=encoder, tiled=tiled),
    )

    def compute_features(images: tf.Tensor, precision: str = "float32") -> tf.Tensor:
        # float16 halves the cache. Rounding in the stage itself makes cached and recomputed features identical.
        return keras.ops.cast(dino(resize(images), precision=precision), "float16")

    stage = Stage(
        ("features",),
        compute_features,
        settings=(size, _OUTPUT_BLOCKS, tiled),
        layers=(dino,),
        is_cached=True,
    )
    if has_native_bfloat16() and not tf.config.get_visible_devices("GPU"):
        bfloat16_stage = replace(
            stage,
            compute=partial(compute_features, precision="bfloat16"),
            settings=(stage.settings, "bfloat16"),
        )
        stage = replace(stage, low_precision=bfloat16_stage)
    return [*create_resize_stages(size), stage]


def _build_network(
    inputs: Tensors, class_count: int, _: WorkingSize
) -> tuple[keras.KerasTensor, keras.KerasTensor]:
    # Frozen features are not augmented, so without dropout the network memorises the few objects of rare classes.
    features = layers.DropChannels(0.2)(keras.ops.cast(inputs["features"], "float32"))
    context = ConvNorm(128, 1, name="project")(features)
    context += ConvNorm(128, 3, name="context")(context)
    scores = layers.ClassScores(class_count, name="patch_scores")(context)

    pixels = inputs["pixels"] / 64 - 2
    stride2 = ConvNorm(16, 3, 2, name="detail2")(get_view_channels(pixels))
    if pixels.shape[-1] > 3:
        # A separate layer, so that "detail2" can inherit the weights of an RGB model.
        stride2 += ConvNorm(16, 3, 2, name="bands2")(pixels)
    stride4 = ConvNorm(32, 3, 2, name="detail4")(stride2)
    x = layers.DepthToSpace(3)(keras.layers.Conv2D(9 * 32, 1, name="unfold")(context))
    x = ConvNorm(48, 3, name="merge4")(keras.layers.Concatenate()([x, stride4]))
    x = ConvNorm(32, 3, name="refine4")(x)
    scores = layers.Upsample(3)(scores) + layers.ClassScores(class_count, name="coarse_scores")(x)

    x = layers.Upsample(2)(keras.layers.Conv2D(16, 1, name="narrow4")(x)) + stride2
    x = ConvNorm(16, 3, name="merge2")(x)
    unary = layers.Upsample(2)(scores) + layers.ClassScores(class_count, name="fine_scores")(x)
    return unary, keras.layers.Concatenate()(
        [x, layers.Contrast(_PIXELS_PER_PATCH // _NODES_PER_PATCH)(inputs["pixels"])]
    )


ACCURATE = ModelPreset(
    size=WorkingSize(504 * 672, PATCH_SIZE, _PIXELS_PER_PATCH),
    create_stages=_create_stages,
    build_network=_build_network,
    build_pairwise_terms=build_metric_pairwise_terms,
    sampling=SamplingConfig(
        ("features",),
        crop_size=(_CROP_PATCHES * _PIXELS_PER_PATCH,) * 2,
        stride=_PIXELS_PER_PATCH // _NODES_PER_PATCH,
        max_views=6,
        color_jitter=True,
    ),
    loss=MetricLoss(weight_power=0.15, margin=3.0, noise=4.5, noise_span=32, edge_decay=0.004),
    batch_size=6,
    learning_rate=3e-3,
    steps=2800,
    optimizer=AnnealedMuon,
    min_area_ratio=0.25,
)
LARGE = replace(ACCURATE, create_stages=partial(_create_stages, encoder="dinov2-base"))
