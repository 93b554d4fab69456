"""Copy-paste augmentation with synthetic people and animals, for footage that contains few of them.

Without it, a student whose footage has no people almost never predicts them.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import cv2
import numpy as np
import xxhash

from agriseg_tf.classes import VOID, ClassSet
from agriseg_tf.data import Frame
from agriseg_tf.data.masks import count_values
from agriseg_tf.data.sample import ArrayRole, TrainingTarget
from agriseg_tf.data.splits import sample_evenly
from agriseg_tf.pipeline.transforms import TEACHER
from agriseg_tf.teaching.synthetic_objects import draw_animal, draw_person

#: Returns a random RGBA drawing of one kind of object.
type ObjectDrawer = Callable[[np.random.Generator], np.ndarray]

# Classes are scarce if less than this fraction of the frames give them more than this fraction of their pixels.
_MIN_FRAME_FRACTION, _MIN_PIXEL_FRACTION = 0.3, 1e-3
# The number of augmented frames: as a fraction of the other frames, and at least.
_PASTED_FRACTION, _MIN_PASTED_FRAMES = 0.3, 40
_OBJECTS_PER_FRAME = 6
# The range of an object's height, as a fraction of the frame's.
_HEIGHT_RANGE = 0.08, 0.8
# The number of frames on which the teacher classifies each kind of object, and the mean score that counts as a match.
_QUERY_FRAMES, _MIN_MATCH_SCORE = 2, 0.1
# Scales the scores of pasted people, so that a class on which both kinds score almost equally gets people.
_PERSON_WEIGHT = 1.2


def is_scarce(frames: Sequence[Frame], class_indices: Sequence[int]) -> bool:
    """Return whether fewer than 30% of `frames` contain a noticeable area of the classes `class_indices`."""
    fractions = [frame.pixel_counts[list(class_indices)].sum() / frame.pixel_counts.sum() for frame in frames]
    return bool(np.mean(np.greater(fractions, _MIN_PIXEL_FRACTION)) < _MIN_FRAME_FRACTION)


def find_scarce_classes(
    frames: Sequence[Frame], classes: ClassSet, score_frame: Callable[[Frame], np.ndarray]
) -> dict[int, ObjectDrawer]:
    """Decide which synthetic objects to paste, and as which classes.

    Only classes with the role "living" qualify. The teacher's scores on pasted objects decide which of them is that
    of people, and which that of animals. If the teacher matches neither, people are pasted as the first one.

    Args:
        frames: The training frames.
        classes: The student's classes.
        score_frame: Returns the teacher's (h, w, L) scores for a frame.

    Returns:
        The drawing function for each of those classes that is scarce in `frames`.
    """
    living_indices = classes.get_role_indices("living")
    if not any(is_scarce(frames, [index]) for index in living_indices):
        return {}
    person_scores, animal_scores = (
        _score_pasted_objects(frames, draw_object, score_frame) for draw_object in (draw_person, draw_animal)
    )
    drawers = _assign_drawers(living_indices, person_scores, animal_scores) or {
        living_indices[0]: draw_person
    }
    return {index: draw_object for index, draw_object in drawers.items() if is_scarce(frames, [index])}


def get_pasted_frame_count(frame_count: int) -> int:
    """Return the number of frames that `create_pasted_frames` adds to `frame_count` training frames."""
    return max(_MIN_PASTED_FRAMES, round(_PASTED_FRACTION * frame_count))


def create_pasted_frames(frames: Sequence[Frame], drawers: Mapping[int, ObjectDrawer]) -> list[Frame]:
    """Create copies of evenly spaced frames, each with a few synthetic objects.

    Args:
        frames: Training frames that have a teacher's scores.
        drawers: The drawing function for each class index.

    Returns:
        The new frames, or none if `drawers` is empty.
    """
    count = get_pasted_frame_count(len(frames)) if drawers else 0
    return [_paste_objects(frames[index * len(frames) // count], drawers, index) for index in range(count)]


def _assign_drawers(
    class_indices: Sequence[int], person_scores: np.ndarray, animal_scores: np.ndarray
) -> dict[int, ObjectDrawer]:
    """Assign people and animals to different classes, or to none, so that their total score is highest.

    The assignment is joint because a small teacher often gives drawings of both kinds its highest score for animals.
    """
    person_options, animal_options = (
        {None: 0.0}
        | {index: weight * scores[index] for index in class_indices if scores[index] > _MIN_MATCH_SCORE}
        for scores, weight in ((person_scores, _PERSON_WEIGHT), (animal_scores, 1))
    )
    person_index, animal_index = max(
        (
            pair
            for pair in itertools.product(person_options, animal_options)
            if pair[0] is None or pair[0] != pair[1]
        ),
        key=lambda pair: person_options[pair[0]] + animal_options[pair[1]],
    )
    assignments = ((person_index, draw_person), (animal_index, draw_animal))
    return {index: draw_object for index, draw_object in assignments if index is not None}


def _score_pasted_objects(
    frames: Sequence[Frame], draw_object: ObjectDrawer, score_frame: Callable[[Frame], np.ndarray]
) -> np.ndarray:
    """Return the teacher's mean score for each class over the pixels of pasted objects, shape (L,)."""
    mean_scores = []
    for seed, frame in enumerate(sample_evenly(frames, _QUERY_FRAMES)):
        colors, alpha, _ = _render_object_layer(frame.size, {0: draw_object}, seed)
        scores = score_frame(
            Frame.from_image_reader(frame.name, functools.partial(_blend_layer, frame, colors, alpha))
        )
        weights = cv2.resize(alpha, scores.shape[1::-1], interpolation=cv2.INTER_AREA)
        mean_scores.append(np.tensordot(weights, np.float32(scores), 2) / max(weights.sum(), 1e-6))
    return np.mean(mean_scores, 0)


def _blend_layer(frame: Frame, colors: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    image = frame.image()
    # The objects' brightness and tint partly follow the scene's.
    gain = (image.mean((0, 1)) / 115) ** 0.6
    return (image * (1 - alpha[..., None]) + colors * gain).clip(0, 255).astype(np.uint8)


def _paste_objects(frame: Frame, drawers: Mapping[int, ObjectDrawer], seed: int) -> Frame:
    render_layer = functools.partial(_render_object_layer, frame.size, drawers, seed)

    def read_mask() -> np.ndarray:
        labels = render_layer()[2]
        return np.where(labels == VOID, frame.mask(), labels)

    alpha, read_scores = render_layer()[1], frame.targets[TEACHER].read
    # The teacher's scores are for the original image, so they do not apply under the objects.
    is_uncovered = cv2.resize(alpha, read_scores().shape[1::-1], interpolation=cv2.INTER_AREA) == 0
    return replace(
        frame,
        name=f"{frame.name}, with synthetic objects",
        image=lambda: _blend_layer(frame, *render_layer()[:2]),
        mask=read_mask,
        image_key=xxhash.xxh3_128_hexdigest(
            repr((frame.image_key, list(drawers), seed)).encode() + alpha.tobytes()
        ),
        pixel_counts=count_values(read_mask()),
        has_mask=False,
        targets={
            TEACHER: TrainingTarget(ArrayRole.SOFT_LABELS, lambda: read_scores() * is_uncovered[..., None])
        },
    )


def _render_object_layer(
    size: tuple[int, int], drawers: Mapping[int, ObjectDrawer], seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the objects' premultiplied colours, their alpha from 0 to 1, and their class indices."""
    rng = np.random.default_rng(seed)
    layer, labels = np.zeros((*size, 4), np.float32), np.full(size, VOID, np.uint8)
    log_heights = rng.uniform(np.log(_HEIGHT_RANGE[0]), np.log(_HEIGHT_RANGE[1]), _OBJECTS_PER_FRAME)
    for height in np.sort(np.exp(log_heights)):
        class_index, length = int(rng.choice(list(drawers))), max(2, round(height * size[0]))
        original = drawers[class_index](rng).astype(np.float32)
        drawing = cv2.resize(original, (length, length), interpolation=cv2.INTER_AREA)
        drawing[..., 3] = drawing[..., 3] / 255
        bottom = round(size[0] * rng.uniform(0.3 + height / 2, 1 + height / 4))
        corner = np.array([bottom - length, rng.integers(size[1]) - length // 2])
        start, stop = np.maximum(corner, 0), np.minimum(corner + length, size)
        window = tuple(map(slice, start, stop))
        visible = drawing[tuple(map(slice, start - corner, stop - corner))]
        layer[window] = layer[window] * (1 - visible[..., 3:]) + visible
        labels[window][visible[..., 3] > 0.5] = class_index
    return layer[..., :3], layer[..., 3], labels
