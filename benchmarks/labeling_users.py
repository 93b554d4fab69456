"""Simulated users of the labelling pages, who know the ground truth. Each click or key press is one action.

Each simulation is a generator. After each step it yields the action count so far, and a dict with the labels of each
frame: class indices, VOID or UNLABELED, in arrays that later steps mutate.
"""

import itertools

import cv2
import numpy as np
from skimage import measure

from agriseg_tf.classes import VOID
from agriseg_tf.labeling.annotation_store import UNLABELED
from agriseg_tf.labeling.proposals import LabelProposer
from agriseg_tf.labeling.query_strategy import FrameFeatures, QueryStrategy, order_by_bit_reversal
from agriseg_tf.labeling.regions import RegionGraph, compute_superpixels
from agriseg_tf.teaching.linear_probe import PCA_FRAME_COUNT

EXAMPLES_PER_CLASS = 3
# The page refits after every answer, but shows a few prefetched queries first.
ANSWERS_PER_FIT = 10
TARGET_ACCURACY = 0.9
NEIGHBOR_COUNT = 16


class SimulatedAnswerer:
    """A user of the question page. Where the ground truth is void, the answer is "not sure".

    Args:
        frames: The training frames, with masks.
        read_features: Returns a frame's encoder features.
        class_count: The number of classes.
        seed: The seed for examples, queries and wrong answers.
        wrong_answers: The indices, in order of labeling, of the answers that get a uniformly random wrong class.
    """

    def __init__(self, frames, read_features, class_count, seed=0, wrong_answers=()):
        self.masks = {frame: frame.mask() for frame in order_by_bit_reversal(frames)}
        self.labels = {frame: np.full_like(mask, UNLABELED) for frame, mask in self.masks.items()}
        self.action_count = self.answer_count = 0
        self._read_features, self._class_count, self._wrong_answers = (
            read_features,
            class_count,
            set(wrong_answers),
        )
        self._rng = np.random.default_rng(seed)
        sample_features = map(read_features, list(self.masks)[:PCA_FRAME_COUNT])
        self.strategy = QueryStrategy(sample_features, len(frames), seed)

    def __iter__(self):
        yield from self._click_examples()
        for frame, labels in self.labels.items():
            self.strategy.add_frame(frame, self._read_grids(frame), labels)
        while self.strategy.remaining_candidate_count:
            self.strategy.fit_classifier()
            for frame, y, x in itertools.islice(iter(self.strategy.pop_query, None), ANSWERS_PER_FIT):
                if self.masks[frame][y, x] != VOID:
                    self._label_pixel(frame, (y, x))
                    self.strategy.update_labels(
                        frame, self.labels[frame], lambda frame=frame: self._read_grids(frame)
                    )
                self.action_count += 1
                yield self.action_count, self.labels

    def _read_grids(self, frame):
        return FrameFeatures(self._read_features(frame))

    def _click_examples(self):
        """For each example, skip to a frame with at least the class's median area, and click well inside it."""
        frames = list(self.masks)
        shown_frames = itertools.islice(itertools.cycle(frames), self._rng.integers(len(frames)), None)
        for class_index in np.repeat(range(self._class_count), EXAMPLES_PER_CLASS):
            areas = np.array([frame.pixel_counts[class_index] for frame in frames])
            if areas.any():
                while (frame := next(shown_frames)).pixel_counts[class_index] < np.median(areas[areas > 0]):
                    self.action_count += 1
                is_class = np.pad(self.masks[frame] == class_index, 1)
                depth = cv2.distanceTransform(is_class.view(np.uint8), cv2.DIST_L2, 3)
                self._label_pixel(frame, tuple(self._rng.choice(np.argwhere(depth > depth.max() / 2)) - 1))
                self.action_count += 2
                yield self.action_count, self.labels

    def _label_pixel(self, frame, pixel):
        offset = self._rng.integers(1, self._class_count) if self.answer_count in self._wrong_answers else 0
        self.labels[frame][pixel] = (self.masks[frame][pixel] + offset) % self._class_count
        self.answer_count += 1


def simulate_clicks(frames, read_features, class_count, region_count):
    """Yield after each painted frame. Its proposals learn from the nearest frames that were painted before it."""
    labels, examples, action_count = {}, {}, 0
    for index in order_by_bit_reversal(range(len(frames))):
        frame = frames[index]
        image = frame.image()
        proposer = LabelProposer(image, RegionGraph.from_image(image), class_count, read_features(frame))
        neighbors = sorted(examples, key=lambda other: abs(other - index))[:NEIGHBOR_COUNT]
        proposer.fit_prior([examples[neighbor] for neighbor in neighbors])
        superpixels = compute_superpixels(image, region_count)
        click_count, labels[frame] = simulate_frame_clicks(superpixels, frame.mask(), proposer.propose_labels)
        examples[index] = proposer.extract_examples(labels[frame])
        action_count += click_count + 2  # Accept, and go to the next frame.
        yield action_count, labels


def simulate_frame_clicks(regions, mask, propose_labels):
    """Click until TARGET_ACCURACY is reached or no click helps. Return the action count and the accepted labels.

    The user finds the largest wrong or unlabeled area of one true class, and clicks the region that covers most of
    it. Changing the class costs a key press.
    """
    is_scored = mask != VOID
    codes = regions[is_scored].astype(int) * 256 + mask[is_scored]
    counts = np.bincount(codes, minlength=256 * (int(regions.max()) + 1))
    majority_class = counts.reshape(-1, 256).argmax(1).astype(np.uint8)
    # The class plus 1 where a click on the pixel's region would label it correctly, and otherwise 0.
    correctable = np.where(is_scored & (majority_class[regions] == mask), mask + 1, 0)
    labels, action_count, selected_class = np.full(mask.shape, UNLABELED, np.uint8), 0, None
    while True:
        is_unlabeled = labels == UNLABELED
        displayed = np.where(is_unlabeled, propose_labels(labels), labels)
        is_wrong = is_scored & (displayed != mask)
        components = measure.label(correctable * (is_wrong & is_unlabeled), connectivity=1)
        if is_wrong.sum() <= (1 - TARGET_ACCURACY) * is_scored.sum() or not components.any():
            return action_count, displayed
        largest_component = 1 + np.bincount(components.ravel())[1:].argmax()
        region = np.bincount(regions[components == largest_component]).argmax()
        action_count += 1 + (majority_class[region] != selected_class)
        labels[regions == region] = selected_class = majority_class[region]


def simulate_polygons(frames):
    """Yield after each complete ground-truth mask, at the minimum cost of a polygon tool.

    That is a click for each vertex of outlines accurate to one pixel, with each border drawn once for both classes,
    and a key press for each polygon.
    """
    labels, action_count = {}, 0
    for frame in order_by_bit_reversal(frames):
        labels[frame] = mask = frame.mask()
        for class_index in np.setdiff1d(mask, [VOID]):
            contours, _ = cv2.findContours(
                (mask == class_index).view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE
            )
            vertex_counts = [
                len(cv2.approxPolyDP(contour, 1, True))
                for contour in contours
                if cv2.contourArea(contour) >= 4
            ]
            action_count += sum(vertex_counts) // 2 + len(vertex_counts)
        yield action_count, labels
