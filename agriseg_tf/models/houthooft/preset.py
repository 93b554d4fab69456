"""`paper`: Houthooft's deep SSVM network, layer for layer, trained from scratch."""

import keras

from agriseg_tf import layers
from agriseg_tf.errors import UsageError
from agriseg_tf.models.houthooft.hourglass import Hourglass, create_transposed_convolution
from agriseg_tf.models.presets.config import GridLoss, ModelPreset, Tensors, create_resize_stages
from agriseg_tf.pipeline.crop_sampler import SamplingConfig
from agriseg_tf.resizing import WorkingSize

# The interaction branch has 2·L² channels at every pixel, and (2·L²)² weights.
MAX_CLASSES = 32
#: The ImageNet grid, 20×40 at the paper's size, joins the skip connection after the first upscaling.
TRANSFER_STRIDE = 4


def _build_network(
    inputs: Tensors, num_classes: int, size: WorkingSize
) -> tuple[keras.KerasTensor, keras.KerasTensor]:
    hourglass = Hourglass(size((1, 1)), (16, 32, 64), (128, 32, 32), channel_count=inputs["pixels"].shape[-1])
    x = hourglass.decode_levels(*hourglass.encode_pixels(inputs["pixels"], inputs.get("imagenet")))
    return layers.ClassScores(num_classes, name="unary")(
        create_transposed_convolution(num_classes, "unary_branch")(x)
    ), x


def _build_unconstrained_tables(features: keras.KerasTensor, num_classes: int) -> Tensors:
    """Return a separate table for each edge, which need not be a metric."""
    if num_classes > MAX_CLASSES:
        raise UsageError(
            f"The paper's backbone gives every edge a separate table, and takes at most {MAX_CLASSES} "
            f"classes, not {num_classes}. Use the accurate or the fast backbone."
        )
    entries = 2 * num_classes**2
    x = create_transposed_convolution(entries, "interaction_branch")(features)
    x = keras.layers.Conv2D(entries, 1, kernel_initializer="zeros", name="interaction")(x)
    return {"tables": keras.layers.Reshape((*x.shape[1:3], 2, num_classes, num_classes), name="tables")(x)}


PAPER = ModelPreset(
    size=WorkingSize(80 * 160, 8, fixed=(80, 160)),
    create_stages=create_resize_stages,
    build_network=_build_network,
    build_pairwise_terms=_build_unconstrained_tables,
    sampling=SamplingConfig(),
    loss=GridLoss(weight_power=0.5),
    batch_size=6,
    learning_rate=1e-3,
    steps=650,
    has_size_dependent_weights=True,
)
