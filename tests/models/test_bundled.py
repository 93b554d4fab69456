import itertools
import re
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

import agriseg_tf as ag
from agriseg_tf.backbones.hub import DownloadError
from agriseg_tf.errors import DataError
from agriseg_tf.models.loading import BUNDLED_DIRECTORY, find_model_file, read_model_classes

REPOSITORY = Path(__file__).parents[2]
PADDOCK_PATH = REPOSITORY / "docs" / "images" / "paddock.jpg"
IMAGE_DIRECTORY = Path(__file__).with_name("images")
MODEL_NAMES = "farm", "offroad", "plants"
# Boxes that each lie inside one class, as top, bottom, left and right in percent.
WOMAN_BOX, HORSE_BOX, LAWN_BOX = (54, 66, 20, 24), (39, 54, 48, 72), (88, 98, 30, 45)
FIELD_BOXES = [
    ("unsplash_ZJ6q407CscY", (56, 97, 3, 97), "crop"),
    ("pexels_96715", (20, 62, 3, 97), "crop"),
    ("pexels_list_straw", (66, 97, 3, 55), "stubble"),
    ("unsplash_OVxH82dipDY", (78, 98, 3, 97), "grass"),
]


def predict_labels(model, path):
    return model.predict_on_batch(ag.data.read_image(path)[None])[0]


def get_box_fraction(labels, box, class_indices):
    top, bottom, left, right = np.multiply(box, np.repeat(labels.shape, 2)) // 100
    return np.isin(labels[top:bottom, left:right], class_indices).mean()


def get_names_by_role(classes, role):
    return {classes.names[index] for index in classes.get_role_indices(role)}


@pytest.fixture
def no_hub(monkeypatch):
    def fail_download(*_):
        raise DownloadError("The weights could not be downloaded.") from ConnectionError()

    monkeypatch.setattr("agriseg_tf.backbones.hub.fetch_weights_file", fail_download)


@pytest.mark.parametrize(("name", "max_megabytes"), [("farm", 4), ("offroad", 10), ("plants", 10)])
def test_file_size(name, max_megabytes):
    assert find_model_file(name).stat().st_size < max_megabytes * 1e6


@pytest.mark.parametrize(
    ("name", "expected_names"),
    [
        (
            "farm",
            "person,animal,vehicle,object,building,fence,tree,grass,soil,paving,water,sky,rock,crop,stubble",
        ),
        (
            "offroad",
            "smooth trail,traversable grass,rough trail,puddle,obstacle,non-traversable low vegetation,"
            "high vegetation,sky,person,animal,vehicle,crop",
        ),
        ("plants", "soil,plant"),
    ],
)
def test_class_ids_are_stable(name, expected_names):
    classes = read_model_classes(name)
    assert dict(zip(classes.ids, classes.names, strict=True)) == dict(enumerate(expected_names.split(",")))


@pytest.mark.parametrize(
    ("name", "expected_drivable", "expected_crop"),
    [
        ("farm", {"grass", "soil", "paving", "stubble"}, {"crop"}),
        ("offroad", {"smooth trail", "traversable grass", "rough trail"}, {"crop"}),
        ("plants", set(), {"plant"}),
    ],
)
def test_drivable_and_crop_roles(name, expected_drivable, expected_crop):
    classes = read_model_classes(name)
    assert get_names_by_role(classes, "drivable") == expected_drivable
    assert get_names_by_role(classes, "crop") == expected_crop


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_class_colors_are_distinct(name):
    lab_colors = cv2.cvtColor(np.float32(read_model_classes(name).colors[None]) / 255, cv2.COLOR_RGB2Lab)[0]
    assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(lab_colors, 2)) > 20


@pytest.mark.slow
def test_offroad_separates_living_from_drivable_offline(no_hub):
    model = ag.models.load("offroad")
    assert "not certified for safety" in model.notice
    labels, names = predict_labels(model, PADDOCK_PATH), model.classes.names
    assert get_box_fraction(labels, WOMAN_BOX, names.index("person")) > 0.8
    assert get_box_fraction(labels, HORSE_BOX, model.classes.get_role_indices("drivable")) < 0.01
    assert get_box_fraction(labels, LAWN_BOX, names.index("traversable grass")) > 0.8


@pytest.mark.slow
def test_plants_outlines_a_seedling_offline_at_any_image_size(no_hub):
    model = ag.models.load("plants")
    image, mask = (ag.data.read_image(IMAGE_DIRECTORY / name) for name in ("maize.jpg", "maize_mask.png"))
    for size in (320, 320), (160, 120), (1920, 1080):
        is_plant = model.predict_on_batch(cv2.resize(image, size, interpolation=cv2.INTER_AREA)[None])[0] == 1
        expected = cv2.resize(mask[..., 0], size) > 127
        assert np.sum(is_plant & expected) / np.sum(is_plant | expected) > 0.85


@pytest.mark.slow
def test_farm_loads_its_encoder_from_the_hub_and_finds_people_and_animals(hub_weights):
    model = ag.models.load("farm", image_size=(252, 336))
    assert "not certified for safety" in model.notice
    labels = predict_labels(model, PADDOCK_PATH)
    for box, name in (WOMAN_BOX, "person"), (HORSE_BOX, "animal"), (LAWN_BOX, "grass"):
        assert get_box_fraction(labels, box, model.classes.names.index(name)) > 0.95


@pytest.mark.slow
def test_farm_separates_crop_from_stubble_and_pasture(hub_weights, real_data):
    model = ag.models.load("farm", image_size=(252, 336))
    for image_name, box, name in FIELD_BOXES:
        labels = predict_labels(model, real_data / "fields" / "val" / f"{image_name}.jpg")
        assert get_box_fraction(labels, box, model.classes.names.index(name)) > 0.9, image_name


def test_farm_explains_how_to_work_offline(no_hub):
    with pytest.raises(DataError, match=r"farm needs its encoder.*once with a connection.*offroad"):
        ag.models.load("farm")


@pytest.mark.slow
def test_offroad_matches_its_card_on_held_out_frames(real_data):
    model = ag.models.load("offroad")
    frames = ag.data.load(real_data / "ycor", record=False).frames("val")
    assert model.trained_on and model.trained_on.isdisjoint(frame.image_key for frame in frames)
    pairs = ((frame.mask(), model.predict_on_batch(frame.image()[None])[0]) for frame in frames)
    card = (BUNDLED_DIRECTORY / "README.md").read_text(encoding="utf-8")
    expected_miou = float(re.search(r"mIoU on YCOR.*\| ([0-9.]+) \|\n", card)[1])
    assert 100 * ag.metrics.Report(model.classes, pairs).mean_iou == pytest.approx(expected_miou, abs=0.2)


@pytest.mark.slow
def test_training_scripts_import_and_define_the_bundled_classes():
    program = (
        "import class_sets, train_farm, train_offroad, train_plants\n"
        f"for name in {MODEL_NAMES}: print(getattr(class_sets, name.upper()).entries)"
    )
    result = subprocess.run(
        [sys.executable, "-B", "-c", f"import sys; sys.path.append('scripts/bundled')\n{program}"],
        cwd=REPOSITORY,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == [str(read_model_classes(name).entries) for name in MODEL_NAMES]
