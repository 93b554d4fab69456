"""Convert a model's prediction for a frame to the dataset's classes, as the initial proposals."""

from pathlib import Path

import cv2
import numpy as np

from agriseg_tf.camera import Camera
from agriseg_tf.classes import VOID, ClassSet
from agriseg_tf.data.frame_metadata import MetadataFinder
from agriseg_tf.data.undistortion_policy import resolve_undistortion
from agriseg_tf.errors import UsageError
from agriseg_tf.labeling.annotation_store import UNLABELED
from agriseg_tf.labeling.proposals import PriorPrediction
from agriseg_tf.labeling.regions import limit_image_area
from agriseg_tf.mapping import ClassMapping, MappingLike, join, read_mapping
from agriseg_tf.models import SegmentationModel
from agriseg_tf.teaching.starting_model import StartingModel

# The lens model is evaluated on a grid of this size, and interpolated in between.
_DISTORTION_GRID_SIZE = 256


class ModelPrior:
    """A model whose predictions are the initial proposals.

    Args:
        model: The model.
        mapping: The dataset class for each model class. Classes that it omits are matched by name.
        corrected: See `resolve_undistortion`.
    """

    def __init__(
        self, model: SegmentationModel, mapping: MappingLike | None = None, corrected: bool | None = None
    ) -> None:
        self.model, self.mapping, self._corrected = model, read_mapping(mapping), corrected
        self._find_metadata = MetadataFinder()

    @classmethod
    def from_starting_model(cls, starting_model: StartingModel | None) -> ModelPrior | None:
        """Load `starting_model` as a prior, or return None for None."""
        return cls(starting_model.load_model(), starting_model.mapping) if starting_model else None

    def validate_classes(self, classes: ClassSet) -> None:
        """Raise `UsageError` if none of the model's classes maps to one of `classes`."""
        if not self._match_classes(classes).matrix.any():
            raise UsageError(
                f"The model's classes {list(self.model.classes.names)} include none of the dataset's, "
                f"{list(classes.names)}. Match them with `mapping`, or omit `model`."
            )

    def get_warnings(self, classes: ClassSet) -> list[str]:
        """Return warnings that name the model's classes, and those of `classes`, that have no match."""
        return self._match_classes(classes).get_warnings("the model", "the dataset")

    def predict_prior(self, image_path: Path, image: np.ndarray, classes: ClassSet) -> PriorPrediction:
        """Run the model on a frame.

        Args:
            image_path: The image file, whose metadata says whether it is undistorted.
            image: Its RGB pixels, or the raw values of the model's bands.
            classes: The dataset's classes.

        Returns:
            The prediction, aligned with `image` even if the model needs undistorted input.
        """
        image = image if self.model.bands else limit_image_area(image)
        metadata = self._find_metadata(image_path)
        if camera := resolve_undistortion(self.model.camera, metadata, image_path, self._corrected):
            camera.check_size(image.shape[:2], image_path)
            image = camera.undistort_image(image)
        labels, scores = (batch[0] for batch in self.model.predictor.predict_with_grid_scores(image[None]))
        mapping = self._match_classes(classes)
        label_table = np.where(mapping.lookup_table == VOID, UNLABELED, mapping.lookup_table).astype(np.uint8)
        labels, scores = label_table.take(labels), scores @ mapping.matrix
        if camera:
            labels, scores = _distort_grid(labels, camera, UNLABELED), _distort_grid(scores, camera, 0)
        return PriorPrediction(labels, scores)

    def _match_classes(self, classes: ClassSet) -> ClassMapping:
        return join(self.model.classes.names, classes.names, self.mapping)


def _distort_grid(grid: np.ndarray, camera: Camera, fill_value: int) -> np.ndarray:
    """Resample a grid that spans the undistorted frame to span the raw frame."""
    height, width = grid.shape[:2]
    frame_size, indices = np.array(camera.size[::-1]), np.arange(_DISTORTION_GRID_SIZE)
    raw_fractions = (np.stack(np.meshgrid(indices, indices), -1) + 0.5) / _DISTORTION_GRID_SIZE
    undistorted_fractions = (camera.undistort_points(raw_fractions * frame_size - 0.5) + 0.5) / frame_size
    coordinates = cv2.resize(undistorted_fractions.clip(-1, 2), (width, height)) * (width, height)
    x, y = np.floor(coordinates).astype(int).transpose(2, 0, 1)
    distorted = grid[y.clip(0, height - 1), x.clip(0, width - 1)]
    distorted[(x < 0) | (x >= width) | (y < 0) | (y >= height)] = fill_value
    return distorted
