from dataclasses import replace
from unittest.mock import Mock, sentinel

import numpy as np
import pytest

from agriseg_tf.classes import VOID, ClassSet
from agriseg_tf.data import Dataset, load
from agriseg_tf.errors import UsageError
from agriseg_tf.teaching.starting_model import StartingModel, write_starting_model
from agriseg_tf.teaching.synthetic_objects import draw_animal, draw_person
from agriseg_tf.training import Settings, training_data
from agriseg_tf.training.training_data import plan_training_data
from agriseg_tf.training.v2_migration import select_v2_drawers

CLASSES = ClassSet.from_names(["thistle", "dock"])


@pytest.fixture(autouse=True)
def color_features(monkeypatch):
    reader = Mock(
        side_effect=lambda frame: np.float32(frame.image()[::4, ::4]), list_pending_tasks=lambda _: {}
    )
    monkeypatch.setattr(training_data, "create_feature_reader", lambda _: reader)


def create_dataset(side):
    """Return one frame with a labelled square of each class, and void elsewhere."""
    image, mask = np.zeros((100, 100, 3), np.uint8), np.full((100, 100), VOID, np.uint8)
    image[:, 50:] = 200
    mask[10 : 10 + side, 10 : 10 + side], mask[60 : 60 + side, 60 : 60 + side] = 0, 1
    return Dataset.from_arrays(CLASSES, train=([image], [mask]))


def is_filled(data, settings, *data_version):
    return not plan_training_data(data, settings, *data_version).run().frames("train")[0].pixel_counts[VOID]


@pytest.mark.parametrize(("side", "is_suggested"), [(1, True), (10, False), (30, False)])
def test_void_is_filled_only_with_fill_void(capsys, side, is_suggested):
    assert not is_filled(create_dataset(side), Settings())
    assert ("`fill_void=True`" in capsys.readouterr().err) == is_suggested
    assert is_filled(create_dataset(side), Settings(fill_void=True))
    assert "1 of 1 training masks" in capsys.readouterr().err


def test_labels_of_one_class_are_filled_in_only_with_a_starting_model(tmp_path, monkeypatch):
    mask = np.full((8, 8), VOID, np.uint8)
    mask[4, 4] = 1
    Dataset.from_arrays(CLASSES, train=([np.zeros((8, 8, 3), np.uint8)], [mask])).save(tmp_path)
    data = load(tmp_path, fill_void=True)
    monkeypatch.setattr(training_data, "filled_in", Mock(return_value=sentinel.filled))
    assert not is_filled(data, Settings())
    write_starting_model(tmp_path, StartingModel("plants", {"plant": "dock"}))
    assert plan_training_data(data, Settings()).run() is sentinel.filled


@pytest.mark.parametrize(("side", "was_filled"), [(15, True), (16, False)])
def test_resumed_run_of_version_2_keeps_its_threshold(tmp_path, side, was_filled):
    assert is_filled(create_dataset(side), Settings(), 2) == was_filled
    create_dataset(side).save(tmp_path / "source")
    load(tmp_path / "source", fill_void=True).save(tmp_path / "recorded")
    assert is_filled(load(tmp_path / "recorded"), Settings(), 2) == was_filled
    assert is_filled(load(tmp_path / "recorded"), Settings())


def test_resumed_run_of_version_2_keeps_its_synthetic_objects():
    data = replace(create_dataset(1), classes=ClassSet.from_names(["a", "b", "animal", "Worker", "cyclist"]))
    drawers = select_v2_drawers(data.frames("train"), data.classes, None)
    assert list(drawers.items()) == [(3, draw_person), (2, draw_animal)]


@pytest.mark.parametrize("option", [{"footage": ["a.mp4"]}, {"corrected": False}, {"teacher_frames": 9}])
def test_teacher_options_require_a_teacher(option):
    with pytest.raises(UsageError, match=f"`{next(iter(option))}` applies only with a `teacher`"):
        plan_training_data(create_dataset(30), Settings(**option))
