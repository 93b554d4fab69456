"""The re-ranker's proposal stages: the layers that propose segmentations, and their training."""

from collections.abc import Callable, Iterable, Sequence

import keras
import numpy as np
import tensorflow as tf
from tqdm import tqdm

from agriseg_tf import ops
from agriseg_tf.backbones import ENCODERS
from agriseg_tf.data import Frame
from agriseg_tf.data.splits import sample_evenly
from agriseg_tf.layers import superpixels
from agriseg_tf.models.reranker import cpmc, o2p
from agriseg_tf.models.reranker.regression import compute_principal_axes, fit_support_vector_regression
from agriseg_tf.pipeline.cached_reader import StageReader
from agriseg_tf.resizing import get_spatial_size, resize_labels

PROPOSAL_COUNT = 10
SUPERPIXEL_COUNT = 600
FEATURE_CHANNELS = ENCODERS["dinov2-small"].width

# A local descriptor is this many principal components of the encoder's features, a colour and a position.
_FEATURE_DEPTH = 59
_POOLED_SIZE = o2p.get_pooled_size(_FEATURE_DEPTH + 3 + 2)
_POOLED_COMPONENTS = 512
# Each fit uses at most this many frames, which bounds its memory.
_PROJECTION_FRAMES, _RANKER_FRAMES, _REGRESSOR_FRAMES = 100, 48, 1000
_FRAME_SPECS = tf.TensorSpec((None, None, 3)), tf.TensorSpec((None, None, FEATURE_CHANNELS))


class ScoredSegments(keras.layers.Layer):
    """CPMC and O2P. Maps pixels and the encoder's features to a dict.

    "regions" (B, H, W) is each pixel's superpixel, "segments" (B, S, N) marks the superpixels of each segment, and
    "overlaps" (B, S, L) is each segment's predicted IoU with each class.
    """

    def __init__(self, num_classes: int, name: str | None = None) -> None:
        super().__init__(name=name, trainable=False)
        self.num_classes = num_classes
        shapes = {
            "feature_mean": (FEATURE_CHANNELS,),
            "feature_axes": (FEATURE_CHANNELS, _FEATURE_DEPTH),
            "ranker": (cpmc.RANKER_SIZE,),
            "regressors": (_POOLED_SIZE, num_classes),
            "offsets": (num_classes,),
        }
        self.feature_mean, self.feature_axes, self.ranker, self.regressors, self.offsets = (
            self.add_weight(shape, "zeros", trainable=False, name=key) for key, shape in shapes.items()
        )
        self.built = True

    def call(self, pixels: tf.Tensor, features: tf.Tensor) -> dict[str, tf.Tensor]:
        def score_frame(frame: tuple[tf.Tensor, tf.Tensor]) -> dict[str, tf.Tensor]:
            regions, nodes = self._build_graph(*frame)
            segments, descriptors = self._describe_segments(nodes)
            overlaps = tf.matmul(descriptors, self.regressors) + self.offsets
            return {"regions": regions, "segments": segments > 0, "overlaps": overlaps}

        specs = self.compute_output_spec(pixels, features)
        signature = {key: tf.TensorSpec(spec.shape[1:], spec.dtype) for key, spec in specs.items()}
        return tf.map_fn(
            score_frame, (pixels, features), parallel_iterations=1, fn_output_signature=signature
        )

    def compute_output_spec(self, pixels: tf.Tensor, features: tf.Tensor) -> dict[str, keras.KerasTensor]:
        return {
            "regions": keras.KerasTensor((None, None, None), "int32"),
            "segments": keras.KerasTensor((None, cpmc.SEGMENT_COUNT, SUPERPIXEL_COUNT), "bool"),
            "overlaps": keras.KerasTensor((None, cpmc.SEGMENT_COUNT, self.num_classes)),
        }

    def _build_graph(self, pixels: tf.Tensor, features: tf.Tensor) -> tuple[tf.Tensor, cpmc.SuperpixelGraph]:
        regions = ops.superpixels(pixels[None], SUPERPIXEL_COUNT)
        ids, size = regions[0], tf.shape(pixels)[:2]
        mean_area = tf.cast(tf.size(ids), tf.float32) / SUPERPIXEL_COUNT

        def find_touching_regions(border: tf.Tensor) -> tf.Tensor:
            return tf.math.bincount(border, minlength=SUPERPIXEL_COUNT) > 0

        positions = tf.cast(
            tf.stack(tf.meshgrid(tf.range(size[0]), tf.range(size[1]), indexing="ij"), -1), tf.float32
        )
        positions = (positions + 0.5) / tf.cast(size, tf.float32)
        projected = tf.tensordot(features - self.feature_mean, self.feature_axes, 1)
        # Upsample first, so that a superpixel's features do not depend only on the patch that contains it.
        projected = tf.image.resize(projected[None], 2 * tf.shape(features)[:2])
        edges, borders = superpixels.create_edge_list(
            [superpixels.compute_border_lengths(regions, SUPERPIXEL_COUNT)]
        )
        return ids, cpmc.SuperpixelGraph(
            areas=_compute_region_areas(regions)[0] / mean_area,
            centers=tf.math.unsorted_segment_mean(positions, ids, SUPERPIXEL_COUNT),
            colors=tf.math.unsorted_segment_mean(pixels, ids, SUPERPIXEL_COUNT) / 255,
            features=tf.math.l2_normalize(
                superpixels.compute_region_means(regions, projected, SUPERPIXEL_COUNT)[0], -1
            ),
            touches_border=tf.stack(
                [find_touching_regions(border) for border in (ids[0], ids[:, 0], ids[:, -1], ids[-1])], -1
            ),
            # An image with one superpixel has only a padding edge, which becomes a self-loop of length 0.
            edges=tf.maximum(edges[0], 0),
            edge_lengths=borders[0, :, 0] / tf.sqrt(mean_area),
        )

    def _describe_segments(self, nodes: cpmc.SuperpixelGraph) -> tuple[tf.Tensor, tf.Tensor]:
        segments = cpmc.rank_segments(nodes, self.ranker)
        local = tf.concat([nodes.features, nodes.colors / 2, (nodes.centers - 0.5) / 2], -1)
        local = tf.ensure_shape(local, (SUPERPIXEL_COUNT, _FEATURE_DEPTH + 5))
        return segments, o2p.pool_second_order(local, segments, nodes.areas)

    def fit_regressors(self, frames: Sequence[Frame], reader: StageReader) -> None:
        """Fit the feature projection, then CPMC's ranker, then O2P's regressors."""
        sampled_frames = sample_frames_with_progress(frames, _PROJECTION_FRAMES, "Features")
        features = np.concatenate(
            [
                reader(frame, ["features"])["features"].reshape(-1, FEATURE_CHANNELS)
                for frame in sampled_frames
            ]
        )
        mean, axes = compute_principal_axes(features, _FEATURE_DEPTH)
        self.feature_mean.assign(mean)
        self.feature_axes.assign(axes)

        def describe_cuts(nodes: cpmc.SuperpixelGraph) -> tuple[tf.Tensor, tf.Tensor]:
            cuts = cpmc.compute_figure_ground_cuts(nodes)
            return cuts, cpmc.compute_ranking_features(
                nodes, cuts, cpmc.compute_pairwise_ious(cuts, nodes.areas)
            )

        ranking_features, ious, weights = self._collect_samples(
            describe_cuts, sample_frames_with_progress(frames, _RANKER_FRAMES, "CPMC"), reader
        )
        ranker, _ = fit_support_vector_regression(
            ranking_features, ious.max(-1, keepdims=True), weights, margin=0, penalty=1e-5
        )
        self.ranker.assign(ranker[:, 0])

        sampled_frames = sample_frames_with_progress(frames, _REGRESSOR_FRAMES, "O2P")
        descriptors, ious, weights = self._collect_samples(self._describe_segments, sampled_frames, reader)
        mean, axes = compute_principal_axes(descriptors, _POOLED_COMPONENTS)
        components = np.concatenate([(part - mean) @ axes for part in np.array_split(descriptors, 100)])
        regressors, offsets = fit_support_vector_regression(
            components, ious, weights, margin=0.05, penalty=0.02
        )
        # The projection is linear too, so it is folded in.
        self.regressors.assign(axes @ regressors)
        self.offsets.assign(offsets - mean @ axes @ regressors)

    def _collect_samples(
        self,
        describe: Callable[[cpmc.SuperpixelGraph], tuple[tf.Tensor, tf.Tensor]],
        frames: Iterable[Frame],
        reader: StageReader,
    ) -> list[np.ndarray]:
        """Return each segment's descriptor, its IoU with each class, and its fraction of non-void pixels."""

        @tf.function(input_signature=[*_FRAME_SPECS, tf.TensorSpec((None, None), tf.int32)], autograph=False)
        def describe_frame(pixels: tf.Tensor, features: tf.Tensor, mask: tf.Tensor) -> list[tf.Tensor]:
            regions, nodes = self._build_graph(pixels, features)
            segments, descriptors = describe(nodes)
            mask = resize_labels(mask[None], get_spatial_size(regions[None]))
            counts = superpixels.count_region_values(regions[None], mask, SUPERPIXEL_COUNT, self.num_classes)[
                0
            ]
            intersections = segments @ counts
            labeled_areas = tf.reduce_sum(intersections, -1)
            ious = intersections / tf.maximum(
                labeled_areas[:, None] + tf.reduce_sum(counts, 0) - intersections, 1
            )
            weights = tf.math.divide_no_nan(
                labeled_areas, tf.linalg.matvec(segments, _compute_region_areas(regions[None])[0])
            )
            return [part[labeled_areas > 0] for part in (tf.cast(descriptors, tf.float16), ious, weights)]

        parts = [
            describe_frame(
                *map(np.float32, reader(frame, ["pixels", "features"]).values()), np.int32(frame.mask())
            )
            for frame in frames
        ]
        return [np.concatenate(column) for column in zip(*parts, strict=True)]


class Proposals(keras.layers.Layer):
    """DivMBest. Maps the outputs of `ScoredSegments` to (B, `PROPOSAL_COUNT`, H, W) labels, O2P's result first.

    Attributes:
        diversity: DivMBest's λ, which is 0 until it has been chosen.
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name=name, trainable=False)
        self.diversity = self.add_weight((), "zeros", trainable=False, name="diversity")
        self.built = True

    def call(self, regions: tf.Tensor, segments: tf.Tensor, overlaps: tf.Tensor) -> tf.Tensor:
        return compute_diverse_segmentations(regions, segments, overlaps, self.diversity)

    def compute_output_spec(
        self, regions: tf.Tensor, segments: tf.Tensor, overlaps: tf.Tensor
    ) -> keras.KerasTensor:
        return keras.KerasTensor((None, PROPOSAL_COUNT, None, None), "int32")


def compute_diverse_segmentations(
    regions: tf.Tensor, segments: tf.Tensor, overlaps: tf.Tensor, diversity: tf.Tensor
) -> tf.Tensor:
    """Return the output of `Proposals` for the DivMBest penalty `diversity`."""
    nodes = o2p.paste_diverse_segments(
        overlaps, tf.cast(segments, tf.float32), _compute_region_areas(regions), PROPOSAL_COUNT, diversity
    )
    return tf.transpose(
        superpixels.broadcast_to_pixels(regions, tf.linalg.matrix_transpose(nodes)), (0, 3, 1, 2)
    )


def sample_frames_with_progress(frames: Sequence[Frame], max_count: int, title: str) -> Iterable[Frame]:
    """Iterate over at most `max_count` evenly spaced frames, with a progress bar."""
    return tqdm(sample_evenly(frames, max_count), title, leave=False, delay=1, disable=None, unit="frame")


def _compute_region_areas(regions: tf.Tensor) -> tf.Tensor:
    return superpixels.count_region_values(regions, tf.constant(0), SUPERPIXEL_COUNT, 1)[..., 0]
