"""Dense masks from sparse labels, by α-expansion on class scores and image contrast with the labels held fixed."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import cv2
import numpy as np
from scipy import ndimage, special
from tqdm import tqdm

from agriseg_tf.classes import VOID
from agriseg_tf.data import Dataset, Frame
from agriseg_tf.data.dataset import hash_array
from agriseg_tf.data.masks import count_values
from agriseg_tf.data.sample import ArrayRole, TrainingTarget
from agriseg_tf.data.splits import sample_evenly
from agriseg_tf.inference.refinement import refine
from agriseg_tf.io.paths import PathLike
from agriseg_tf.pipeline.cache import load_or_compute
from agriseg_tf.pipeline.transforms import MIN_TEACHER_SCORE, TEACHER
from agriseg_tf.teaching.linear_probe import (
    PCA_FRAME_COUNT,
    LinearProbe,
    create_feature_reader,
    interpolate_features,
    sample_training_pixels,
)
from agriseg_tf.teaching.starting_model import PriorReader, read_starting_model

#: Maps a frame to an (h, w, C) grid that covers it.
GridFunction = Callable[[Frame], np.ndarray]

# Tuned on training frames. Stronger smoothing erases thin structures, such as poles and legs.
_SMOOTHING_STRENGTH = 0.25
# The probe's self-training round: its frames, its pseudo-labels, and their total weight relative to the labels'.
_PSEUDO_LABEL_FRAMES, _PSEUDO_LABEL_COUNT, _PSEUDO_LABEL_WEIGHT = 100, 6000, 2.0
_MAX_DENSE_FRAMES = 200
_FIT_STEPS = 100

_logger = logging.getLogger(__name__)


def filled_in(
    data: Dataset,
    guide: GridFunction | None = None,
    *,
    fill_void: bool = False,
    cut: bool = True,
    features: GridFunction | None = None,
    weights: PathLike | None = None,
) -> Dataset:
    """Predict a label for each pixel of the training masks that is recorded as unlabelled. Other void stays void.

    If a fallback "val" has only sparse masks, its frames return to "train": pixels that were queried for being
    uncertain give unreliable scores.

    Args:
        data: The dataset.
        guide: Returns class probabilities, such as a teacher's. By default a `LinearProbe` is fitted to the labels,
            as a correction to the dataset's starting model if it has one.
        fill_void: Treat all void pixels of the training masks as unlabelled, as for points or scribbles.
        cut: Whether to apply α-expansion. If False, each pixel takes its most probable class.
        features: The probe's input. By default, the default model's frozen features.
        weights: The source of that model's encoder weights, if not the hub.

    Returns:
        A dataset in which those masks are dense, and their frames have the guide's scores as soft labels. Without
        `guide`, masks are filled only if there is a starting model or the labels contain at least two classes.
    """
    data = merge_sparse_fallback_val(
        data.map_training_frames(Frame.mark_void_as_unlabelled) if fill_void else data
    )
    frames = data.splits.get("train", ())
    if not (sparse_count := sum(frame.coverage == "sparse" for frame in frames)):
        return data
    if guide is None:
        starting_model = read_starting_model(data.root) if data.root else None
        if not list_probe_frames(frames, has_prior=starting_model is not None):
            return data
        read_prior = PriorReader(starting_model, data.classes) if starting_model else None
        guide = _fit_probe_scorer(
            frames, len(data.classes), features or create_feature_reader(weights), read_prior
        )
    filled_frames = [
        _fill_frame(frame, guide, cut) if frame.coverage == "sparse" else frame
        for frame in _show_progress(frames, "Filling in")
    ]
    _logger.info("Filled in the unlabelled pixels of %d of %d training masks.", sparse_count, len(frames))
    return replace(data, splits={**data.splits, "train": filled_frames})


def merge_sparse_fallback_val(data: Dataset) -> Dataset:
    """Return `data` with a fallback "val" appended to "train" if all of its masks are sparse."""
    if not data.has_fallback_val or any(frame.coverage != "sparse" for frame in data.splits.get("val", ())):
        return data
    splits = {split: frames for split, frames in data.splits.items() if split != "val"}
    splits["train"] = [*splits["train"], *data.splits.get("val", ())]
    return replace(data, splits=splits, has_fallback_val=False)


def list_probe_frames(frames: Sequence[Frame], *, has_prior: bool = False) -> list[Frame]:
    """Return those of the training `frames` on which `filled_in` fits its probe, or none if it needs no probe."""
    sparse_frames, dense_frames = (
        [frame for frame in frames if frame.coverage == coverage] for coverage in ("sparse", "dense")
    )
    # Without a prior, a single class would fill every frame.
    min_class_count = 1 if has_prior else 2
    if (
        not sparse_frames
        or np.count_nonzero(sum(frame.pixel_counts[:VOID] for frame in frames)) < min_class_count
    ):
        return []
    return sparse_frames + sample_evenly(dense_frames, _MAX_DENSE_FRAMES)


def _show_progress(frames: Sequence[Frame], title: str) -> tqdm:
    return tqdm(frames, title, leave=False, delay=1, disable=None, unit="frame")


def _fit_probe_scorer(
    frames: Sequence[Frame], num_classes: int, features: GridFunction, read_prior: PriorReader | None
) -> GridFunction:
    """Fit a probe to the labels, self-train it for one round, and return a cached function for its scores."""
    probe_frames = list_probe_frames(frames, has_prior=read_prior is not None)
    sample_features = map(features, sample_evenly(probe_frames, PCA_FRAME_COUNT))
    probe = LinearProbe(sample_features, read_prior.predicted_classes if read_prior else ())

    def read_grids(frame: Frame) -> tuple[np.ndarray, np.ndarray]:
        """Return the features and the prior, which has no channels without a starting model."""
        grid = features(frame)
        return grid, read_prior(frame, grid.shape[:2]) if read_prior else grid[..., :0]

    frame_rows = []
    for frame in _show_progress(probe_frames, "Encoding"):
        mask = frame.mask()
        pixels = sample_training_pixels(mask, VOID)
        pixel_features, pixel_prior = (
            interpolate_features(grid, pixels, frame.size) for grid in read_grids(frame)
        )
        frame_rows.append((probe.embed_features(pixel_features), pixel_prior, mask[tuple(pixels.T)]))
    embeddings, prior, labels = map(np.concatenate, zip(*frame_rows, strict=True))
    probe.fit(embeddings, labels, _FIT_STEPS, prior=prior)

    sparse_frames = [frame for frame in frames if frame.coverage == "sparse"]
    pseudo_embeddings, pseudo_prior, pseudo_labels = _select_pseudo_labels(
        probe, map(read_grids, sample_evenly(sparse_frames, _PSEUDO_LABEL_FRAMES))
    )
    pseudo_weight = min(1, _PSEUDO_LABEL_WEIGHT * len(labels) / len(pseudo_labels))
    probe.fit(
        np.concatenate([embeddings, pseudo_embeddings]),
        np.concatenate([labels, pseudo_labels]),
        _FIT_STEPS,
        np.repeat([1, pseudo_weight], (len(labels), len(pseudo_labels))),
        np.concatenate([prior, pseudo_prior]),
    )

    def compute_scores(frame: Frame) -> np.ndarray:
        grid, prior_grid = read_grids(frame)
        class_indices, logits = probe.compute_logits(probe.embed_features(grid), prior_grid)
        scores = np.zeros((*logits.shape[:2], num_classes), np.float32)
        scores[..., class_indices] = special.softmax(logits, -1)
        return np.maximum(scores, MIN_TEACHER_SCORE).astype(np.float16)

    probe_key = probe.key, read_prior and read_prior.key
    return lambda frame: load_or_compute(
        ("probe scores", probe_key, num_classes, frame.image_key), lambda: compute_scores(frame)
    )


def _select_pseudo_labels(
    probe: LinearProbe, grids: Iterable[tuple[np.ndarray, np.ndarray]]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return embeddings, priors and labels of patches that are confident after smoothing, favouring rare classes."""
    rng, frame_rows = np.random.default_rng(0), []
    for grid, prior in grids:
        class_indices, logits = probe.compute_logits(embeddings := probe.embed_features(grid), prior)
        scores = special.softmax(ndimage.gaussian_filter(logits, (0.6, 0.6, 0)), -1)
        frame_rows.append([np.concatenate(array[::2]) for array in (embeddings, prior, scores)])
    embeddings, prior, scores = map(np.concatenate, zip(*frame_rows, strict=True))
    predictions, confidence = scores.argmax(1), scores.max(1)
    quotas, selected = np.bincount(predictions) ** 0.25, []
    for column in np.flatnonzero(quotas):
        rows = np.flatnonzero(predictions == column)
        rows = rows[confidence[rows] >= np.quantile(confidence[rows], 0.3)]
        selected += rng.permutation(rows)[: int(_PSEUDO_LABEL_COUNT * quotas[column] / quotas.sum())].tolist()
    return embeddings[selected], prior[selected], class_indices[predictions[selected]]


def _fill_frame(frame: Frame, guide: GridFunction, cut: bool) -> Frame:
    cache_key = (
        "filled",
        frame.image_key,
        frame.mask_key,
        hash_array(frame.get_unlabelled_pixels()),
        hash_array(guide(frame)),
        cut and _SMOOTHING_STRENGTH,
    )

    def read_dense_mask() -> np.ndarray:
        return load_or_compute(cache_key, lambda: _fill_mask(frame, guide(frame), cut))

    dense_mask = read_dense_mask()
    return replace(
        frame,
        mask=read_dense_mask,
        mask_key=hash_array(dense_mask),
        pixel_counts=count_values(dense_mask),
        read_unlabelled=None,
        targets={**frame.targets, TEACHER: TrainingTarget(ArrayRole.SOFT_LABELS, lambda: guide(frame))},
    )


def _fill_mask(frame: Frame, scores: np.ndarray, cut: bool) -> np.ndarray:
    sparse_mask = frame.mask()
    labels = refine(frame.to_rgb().image(), scores, known=sparse_mask, strength=_SMOOTHING_STRENGTH * cut)
    # A teacher has no scores where it predicts a class that the dataset lacks.
    has_scores = cv2.resize(
        np.asarray(scores.any(-1), np.uint8), frame.size[::-1], interpolation=cv2.INTER_NEAREST_EXACT
    )
    return np.where(
        frame.get_unlabelled_pixels() & (has_scores > 0), np.asarray(labels, np.uint8), sparse_mask
    )
