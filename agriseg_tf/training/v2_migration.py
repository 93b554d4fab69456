"""Reproducing the training data of runs that were started before settings version 3, so that they can resume.

Those runs decided which masks to fill in by their labelled fraction, and which synthetic objects to paste by class
names. A resumed run keeps `data_version` 2, and only it uses these rules.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from agriseg_tf import models
from agriseg_tf.classes import VOID, ClassSet
from agriseg_tf.data import Dataset, Frame
from agriseg_tf.data.sparse_masks import read_unlabelled_record
from agriseg_tf.models.loading import BUNDLED_DIRECTORY, find_model_file
from agriseg_tf.teaching.copy_paste import ObjectDrawer, is_scarce
from agriseg_tf.teaching.synthetic_objects import draw_animal, draw_person
from agriseg_tf.training.run_directory import RunFolder

_MAX_LABELLED_FRACTION = 0.05
# The exact pattern of those runs, on which their data digest depends. `runtime.legacy_roles` is stricter.
_LIVING_NAME = re.compile("person|people|pedestrian|human|worker|child|cyclist|rider|animal", re.IGNORECASE)


def apply_v2_fill_rule(frame: Frame) -> Frame:
    """Return `frame` with unlabelled pixels if, and only if, at most 5% of its mask is labelled."""
    if not 0 < frame.pixel_counts[:VOID].sum() <= _MAX_LABELLED_FRACTION * frame.pixel_counts.sum():
        return replace(frame, read_unlabelled=None)
    if frame.read_unlabelled:
        return frame
    image_path = Path(frame.name)
    if read_unlabelled_record(image_path.parent.parent / "masks" / f"{image_path.stem}.png") is None:
        return frame.mark_void_as_unlabelled()
    return replace(frame, read_unlabelled=partial(np.zeros, frame.size, bool))


def select_v2_drawers(frames: Sequence[Frame], classes: ClassSet, _: object) -> dict[int, ObjectDrawer]:
    """Replace `find_scarce_classes`: select the most frequent class of people and of animals, by their names."""
    total_fractions = np.sum([frame.pixel_counts / frame.pixel_counts.sum() for frame in frames], 0)
    drawers: dict[int, ObjectDrawer] = {}
    for draw_object in (draw_person, draw_animal):
        indices = [
            index
            for index, name in enumerate(classes.names)
            if _LIVING_NAME.search(name) and ("animal" in name.lower()) == (draw_object is draw_animal)
        ]
        if indices and is_scarce(frames, indices):
            drawers[indices[total_fractions[indices].argmax()]] = draw_object
    return drawers


def can_resume_with_updated_teacher(run: RunFolder, data: Dataset, source_frames: Sequence[Frame]) -> bool:
    """Return whether a run's data digest may differ only because an upgrade replaced its bundled teacher.

    Args:
        run: A run with `data_version` 2.
        data: Its training data as derived now.
        source_frames: The training frames of `data` without the pasted copies.
    """
    teacher, names = run.read_record().teacher, run.read_frame_names()
    if not teacher or not names or find_model_file(teacher).parent != BUNDLED_DIRECTORY:
        return False
    if any(len(split_names) != len(data.splits.get(split, ())) for split, split_names in names.items()):
        return False
    if not run.last.exists():
        return True
    checkpoint = models.load(run.last)
    image_keys = {frame.image_key for frame in source_frames}
    return checkpoint.classes.names == data.classes.names and image_keys <= (checkpoint.trained_on or set())
