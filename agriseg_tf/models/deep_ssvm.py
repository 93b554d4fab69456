"""The deep structural SVM and its softmax baseline, on any backbone."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import keras
from numpy.typing import ArrayLike

from agriseg_tf.classes import ClassSet
from agriseg_tf.data import Dataset
from agriseg_tf.errors import UsageError
from agriseg_tf.inference.divmbest import DEFAULT_DIVERSITY
from agriseg_tf.io.paths import PathLike
from agriseg_tf.models.diverse_solutions import Alternatives, create_alternatives_solver
from agriseg_tf.models.grid_model import GridModel
from agriseg_tf.models.houthooft.preset import PAPER, TRANSFER_STRIDE
from agriseg_tf.models.houthooft.transfer import add_transfer_stage
from agriseg_tf.models.presets.config import ModelPreset
from agriseg_tf.models.presets.dinov2 import ACCURATE, LARGE
from agriseg_tf.models.presets.mobilenet import FAST, MEDIUM
from agriseg_tf.models.presets.resolution import select_working_size
from agriseg_tf.runtime.bands import BandSet

BACKBONES = {"accurate": ACCURATE, "large": LARGE, "fast": FAST, "medium": MEDIUM, "paper": PAPER}

# Global attention costs the square of the area, so above this multiple of the default area it is tiled.
_MAX_UNTILED_AREA_RATIO = 1.5


class PresetModel(GridModel):
    """The common base of `DeepSSVM` and `Softmax`, which differ only in the pairwise terms."""

    has_edges: ClassVar[bool]

    def __init__(
        self,
        classes: ClassSet,
        class_frequencies: ArrayLike | None = None,
        *,
        backbone: str = "accurate",
        image_size: tuple[int, int] | None = None,
        weights: PathLike | None = "pretrained",
        transfer: bool = False,
        tiled: bool | None = None,
        bands: BandSet | None = None,
        name: str | None = None,
    ) -> None:
        preset = _get_preset(backbone)
        if transfer and backbone != "paper":
            raise UsageError(
                f'`transfer=True` requires `backbone="paper"`. The {backbone} backbone is already pretrained.'
            )
        preset = add_transfer_stage(preset, TRANSFER_STRIDE) if transfer else preset
        preset = replace(
            preset,
            size=preset.size.with_fixed_size(image_size),
            build_pairwise_terms=preset.build_pairwise_terms if self.has_edges else None,
        )
        has_attention = "features" in preset.sampling.entries
        tiled = has_attention and (
            preset.size.area_ratio > _MAX_UNTILED_AREA_RATIO if tiled is None else tiled
        )
        preset = replace(preset, create_stages=partial(preset.create_stages, tiled=True)) if tiled else preset
        super().__init__(classes, class_frequencies, preset, weights, name, bands)
        self.backbone, self.transfer, self.tiled = backbone, transfer, tiled

    @staticmethod
    def size_for(data: Dataset, backbone: str = "accurate") -> tuple[int, int] | None:
        """Choose the `image_size` that `agriseg train` uses for `data` with `backbone`.

        Returns:
            None for the default working size, or a larger (height, width) if the masks need a finer grid.

        Raises:
            UsageError: If `backbone` is unknown.
        """
        return select_working_size(_get_preset(backbone), data)

    def get_resized_config(self, image_size: tuple[int, int]) -> dict[str, Any]:
        # Tiling changes no weight, so the new size decides it.
        return super().get_resized_config(image_size) | {"tiled": None}

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "backbone": self.backbone,
            "transfer": self.transfer,
            "tiled": self.tiled,
        }


@keras.saving.register_keras_serializable(package="agriseg_tf")
class DeepSSVM(PresetModel):
    """A CNN outputs the energy of a grid, α-expansion minimises it, and a structured hinge loss trains the CNN.

    Calling the model returns the arguments of `ops.alpha_expansion` by name: "unary", "tables" and, unless each edge
    has a separate table, "weights".

    Args:
        classes: Such as `data.classes`.
        class_frequencies: Such as `data.class_frequencies()`. None weights all classes equally.
        backbone: "accurate" or "large" (frozen DINOv2), "fast" or "medium" (a fine-tuned MobileNet), or "paper"
            (trained from scratch).
        image_size: The working (height, width) to which every image is resized, rounded to the backbone's multiple.
            By default each image keeps its aspect ratio at the backbone's default area. See `size_for`.
        weights: "pretrained" for the encoder's default weights from the hub, another hub model's name, a local
            directory with `model.safetensors`, or None to load none.
        transfer: Adds an ImageNet classifier's probabilities to the inputs of the "paper" backbone.
        tiled: Whether DINOv2 computes attention in tiles, which is faster and slightly less accurate. By default
            it does above 1.5 times the default area.
        bands: `data.bands`, for a dataset that is not 8-bit RGB.

    Raises:
        UsageError: If an argument is invalid.
        DataError: If the pretrained weights cannot be loaded.

    Example:
        >>> from agriseg_tf.data import synthetic
        >>> data = synthetic(6, 2, 2)
        >>> model = DeepSSVM(data.classes, data.class_frequencies(), backbone="paper", image_size=(16, 32))
        >>> history = model.fit(model.batches(data, "train"), verbose=0)
        >>> model.predict(data.frames("test")[0].image()[None], verbose=0).shape
        (1, 160, 320)
    """

    family = "deep-ssvm"
    has_edges = True

    def alternatives(
        self, images: ArrayLike, count: int = 10, diversity: float = DEFAULT_DIVERSITY
    ) -> Alternatives:
        """Find diverse low-energy labellings with DivMBest. `plot.alternatives` displays them.

        Args:
            images: RGB (B, H, W, 3) from 0 to 255.
            count: The number of labellings per image.
            diversity: See `inference.diverse_labellings`.

        Returns:
            The labellings, best first, and a map of their disagreement.

        Raises:
            UsageError: If an argument is invalid.
            DataError: If the result would hold more than 500 million labels.
        """
        if not hasattr(self, "_find_alternatives"):
            self._find_alternatives = create_alternatives_solver(self)
        return self._find_alternatives(images, count, diversity)


@keras.saving.register_keras_serializable(package="agriseg_tf")
class Softmax(PresetModel):
    """The deep SSVM's network without pairwise terms, trained by cross-entropy. It does not need the compiled op.

    Calling the model returns {"unary": the negated logits}. The arguments are those of `DeepSSVM`.
    """

    family = "softmax"
    has_edges = False


def _get_preset(backbone: str) -> ModelPreset:
    if backbone not in BACKBONES:
        raise UsageError(f"`backbone` is {backbone!r}, but must be one of: {', '.join(BACKBONES)}.")
    return BACKBONES[backbone]
