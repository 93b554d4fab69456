import json
import re
import shutil
from dataclasses import replace
from unittest.mock import Mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import agriseg_tf as ag
from agriseg_cli.main import main
from agriseg_tf.classes import VOID, ClassSet
from agriseg_tf.data import Dataset, write_image
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.media.video.writer import open_video_writer
from agriseg_tf.models.presets.distillation import compute_distillation_loss, mask_unknown_classes
from agriseg_tf.teaching import AGREEMENT, derive_student_classes, taught
from agriseg_tf.teaching.copy_paste import find_scarce_classes
from agriseg_tf.teaching.synthetic_objects import draw_animal, draw_person
from agriseg_tf.training import trainer
from tests.helpers.small_network import Small

COLOR_CLASSES = ClassSet.from_names(["red", "green", "blue"])
STUDENT_OPTIONS = "--model=softmax", "--backbone=fast", "--weights=none", "--image-size=64x64"


def build_color_network(inputs, num_classes, size):
    x = keras.layers.AveragePooling2D(4)(inputs["pixels"])
    return x / -32, x


def create_squares(seed):
    """Return an image of red, green and blue squares, and its mask."""
    mask = np.random.default_rng(seed).integers(0, 3, (4, 4), np.uint8).repeat(16, 0).repeat(16, 1)
    return np.uint8(40 + 180 * np.eye(3))[mask], mask


@pytest.fixture(scope="module", autouse=True)
def backbones():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ag.models.BACKBONES, "fast", Small)
        patch.setitem(ag.models.BACKBONES, "colour", replace(Small, build_network=build_color_network))
        yield


@pytest.fixture(scope="module")
def teacher():
    """A model that predicts each pixel's dominant channel."""
    return ag.models.Softmax(COLOR_CLASSES, backbone="colour", image_size=(64, 64), weights=None)


@pytest.fixture
def image_directory(tmp_path):
    for seed in range(100, 112):
        write_image(tmp_path / "footage" / f"{seed}.png", create_squares(seed)[0])
    return tmp_path / "footage"


def create_dataset(classes=COLOR_CLASSES):
    train, val = (tuple(zip(*map(create_squares, seeds), strict=True)) for seeds in ((0, 1), (2, 3)))
    return Dataset.from_arrays(classes, train=train, val=val)


def test_footage_is_added_to_train_with_teacher_labels_and_val_is_excluded(
    teacher, image_directory, monkeypatch
):
    data = create_dataset()
    write_image(image_directory / "of val.png", create_squares(2)[0])
    shutil.copy(image_directory / "100.png", image_directory / "100 copy.png")
    result = taught(data, teacher, image_directory)

    assert [frame.mask_key for frame in result.splits["val"]] == [
        frame.mask_key for frame in data.splits["val"]
    ]
    assert len(result.frames("train")) == 2 + 12 and AGREEMENT not in result.splits
    assert any("of val.png" in note for note in result.notes)
    for frame in result.frames("train"):
        assert np.mean(frame.mask() == frame.image().argmax(-1)) > 0.98
    inputs, masks = next(iter(teacher.batches(result, batch_size=16)))
    assert np.mean((inputs["teacher"].numpy().argmax(-1) == masks)[masks != VOID]) > 0.95

    monkeypatch.setattr(type(teacher), "scores", lambda *arguments: pytest.fail("the scores were not cached"))
    assert len(taught(data, teacher, image_directory).frames("train")) == 14


def test_unmatched_classes_are_reported_and_left_void(teacher, image_directory):
    data = create_dataset(ClassSet.from_names(["poppy", "GREEN", "person"]))
    result = taught(data, teacher, image_directory, mapping={"red": "poppy"})
    assert "blue" in result.notes[0] and "person" in result.notes[1]
    frame = result.frames("train")[2]
    assert np.mean(frame.mask() == np.uint8([0, 1, VOID])[frame.image().argmax(-1)]) > 0.8
    assert not frame.targets["teacher"].read()[..., 2].any()
    with pytest.raises(DataError, match="`mapping`"):
        taught(create_dataset(ClassSet.from_names(["a", "b", "c"])), teacher, image_directory)


def test_synthetic_people_are_pasted_for_a_scarce_living_class(teacher, image_directory):
    names = ["red", "green", "blue", "pedestrian path", "Mensch"]
    data = create_dataset(ClassSet.from_names(names, [None, None, None, "drivable", "living"]))
    result = taught(data, teacher, image_directory)
    assert "Few frames show Mensch," in result.notes[-1]
    original, pasted = result.frames("train")[0], result.frames("train")[14]
    is_object, is_changed = pasted.mask() == 4, (pasted.image() != original.image()).any(-1)
    assert is_object.any() and is_changed[is_object].all() and is_object[is_changed].mean() > 0.3
    assert np.array_equal(pasted.mask()[~is_object], original.mask()[~is_object])
    assert not pasted.targets["teacher"].read().repeat(4, 0).repeat(4, 1)[is_object].any()
    assert pasted.image_key == taught(data, teacher, image_directory).frames("train")[14].image_key
    assert all(not frame.pixel_counts[4] for frame in result.frames("val"))


def test_class_name_has_no_effect_and_missing_living_role_is_reported(teacher, image_directory):
    result = taught(
        create_dataset(ClassSet.from_names(["red", "green", "blue", "pedestrian path"])),
        teacher,
        image_directory,
    )
    assert len(result.frames("train")) == 14 and "No class has the role 'living'" in result.notes[-1]


def test_roles_pass_through_the_mapping_unless_the_dataset_declares_its_own(
    teacher, image_directory, monkeypatch
):
    monkeypatch.setattr(teacher, "classes", COLOR_CLASSES.with_roles({"red": "drivable", "blue": "living"}))
    names, mapping = ["red", "green", "Mensch"], {"blue": "Mensch"}
    result = taught(create_dataset(ClassSet.from_names(names)), teacher, image_directory, mapping=mapping)
    assert result.classes == derive_student_classes(teacher.classes, mapping)
    assert result.classes.roles == ("drivable", None, "living")
    # The living class is frequent, so nothing is pasted.
    assert len(result.frames("train")) == 14 and not result.notes
    declared = ClassSet.from_names(names, [None, "crop", None])
    assert taught(create_dataset(declared), teacher, image_directory, mapping=mapping).classes == declared


def test_teacher_decides_which_living_class_each_kind_of_object_is():
    classes = ClassSet.from_names(["Boden", "Tier", "Mensch"], ["drivable", "living", "living"])
    frames = Dataset.from_arrays(
        classes, train=([create_squares(0)[0]], [np.zeros((64, 64), np.uint8)])
    ).frames("train")
    for person_scores, animal_scores, expected in (
        ([0.2, 0.1, 0.7], [0.2, 0.5, 0.3], {2: draw_person, 1: draw_animal}),
        ([0.3, 0.0, 0.7], [0.8, 0.0, 0.2], {2: draw_person}),
        # Scores of `offroad`: both kinds score highest as animals, and then both score equally as people.
        ([0.36, 0.39, 0.25], [0.3, 0.54, 0.16], {2: draw_person, 1: draw_animal}),
        ([0.87, 0.0, 0.13], [0.86, 0.0, 0.14], {2: draw_person}),
        ([0.6, 0.4, 0.0], [0.2, 0.8, 0.0], {1: draw_animal}),
        ([1.0, 0.0, 0.0], [1.0, 0.0, 0.0], {1: draw_person}),
    ):
        score_frame = Mock(side_effect=[np.full((8, 8, 3), person_scores), np.full((8, 8, 3), animal_scores)])
        assert find_scarce_classes(frames, classes, score_frame) == expected


def test_teacher_frames_limits_the_dataset_and_the_footage_together(teacher, image_directory, tmp_path):
    for seed in range(200, 220):
        write_image(tmp_path / "data/images" / f"{seed}.png", create_squares(seed)[0])
    unlabelled_frames = ag.data.load(tmp_path / "data", classes=COLOR_CLASSES).unlabelled_frames
    data = replace(create_dataset(), read_unlabelled_frames=lambda: unlabelled_frames)
    for footage, dataset_count in (((), 8), (image_directory, 4)):
        result = taught(data, teacher, footage, teacher_frames=8)
        assert len(result.frames("train")) == 2 + 8
        assert sum(str(tmp_path / "data") in frame.name for frame in result.frames("train")) == dataset_count
        assert f"labels {dataset_count} evenly spaced frames of the dataset's 20" in result.notes[-1]
    with pytest.raises(UsageError, match="teacher_frames"):
        taught(data, teacher, teacher_frames=0)


def test_distillation_ignores_classes_that_the_teacher_lacks_and_nodes_that_contradict_the_mask():
    unary, scores = tf.Variable(tf.zeros((1, 1, 2, 3))), tf.constant([[[[0.9, 0.1, 0], [0.8, 0.1, 0.1]]]])
    with tf.GradientTape() as tape:
        loss = compute_distillation_loss(
            tf.constant([[[0, 2]]]), mask_unknown_classes(unary, scores), scores, np.ones(3, "f")
        )
    taught_node, contradicted_node = tape.gradient(loss, unary).numpy()[0, 0]
    assert taught_node[0] > 0 > taught_node[1] and taught_node[2] == 0 and not contradicted_node.any()


@pytest.mark.slow
def test_student_without_masks_trains_on_video_resumes_and_reports_agreement(
    teacher, image_directory, tmp_path, capsys, monkeypatch
):
    teacher.save(tmp_path / "teacher.keras")
    with open_video_writer(tmp_path / "drive.mp4", 1) as write_frame:
        for second in range(8):
            write_frame(create_squares(second)[0], second)
    (tmp_path / "broken.mp4").write_bytes(b"no video")
    train = ["train", str(image_directory), "-o", str(tmp_path / "run"), *STUDENT_OPTIONS]
    teacher_options = ["--teacher", str(tmp_path / "teacher.keras"), "--footage", str(tmp_path / "drive.mp4")]

    assert main([*train, *teacher_options, str(tmp_path / "broken.mp4")]) == 1
    assert "broken.mp4" in capsys.readouterr().err and not (tmp_path / "run").exists()
    monkeypatch.setattr(trainer, "_SLOW_STAGE_SECONDS", 0)
    assert main([*train, *teacher_options, "--epochs=6"]) == 0
    assert re.search(
        "(?s)role 'living'.*Estimated time: .* in total.*until the run ends", capsys.readouterr().err
    )
    assert main([*train, "--resume", "--epochs=12"]) == 0
    assert "agreement with the teacher" in capsys.readouterr().out

    last = json.loads((tmp_path / "run" / "history.json").read_text())["epochs"][-1]
    assert last["teacher_agreement"] > 0.7 and not any(name.startswith("val_") for name in last)
    student, (image, mask) = ag.models.load(tmp_path / "run"), create_squares(999)
    assert student.classes.names == COLOR_CLASSES.names and student.temperature != 1
    assert np.mean(student.predict_on_batch(image[None])[0] == mask) > 0.8
