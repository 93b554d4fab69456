import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from agriseg_tf.data.importers import import_dataset
from agriseg_tf.errors import DataError

TOOL_EXPORTS = Path(__file__).with_name("tool_exports")
Y, X = np.indices((40, 60))
RING = ((X - 40) ** 2 + (Y - 25) ** 2 < 64) & ((X - 40) ** 2 + (Y - 25) ** 2 > 9)


def get_expected_mask(background):
    return np.where(RING, "weed", np.where(Y < 10, "sky", background))


@pytest.mark.parametrize("name", ["result.json", "min.json"])
def test_label_studio_polygons_and_brushes(output, read_masks, name):
    result = import_dataset(TOOL_EXPORTS / "label_studio" / name, output, unlabelled="soil")
    assert (result.format, result.skipped) == ("label-studio", {})
    np.testing.assert_array_equal(read_masks(output)["a"], get_expected_mask("soil"))


def test_label_studio_coco_of_a_rotated_image(output, read_masks):
    import_dataset(TOOL_EXPORTS / "label_studio_coco", output, unlabelled="void")
    (mask,) = read_masks(output).values()
    np.testing.assert_array_equal(mask == "sky", np.indices((60, 40))[0] < 15)


def make_region(kind, label, **value):
    return {
        "id": label,
        "original_width": 60,
        "original_height": 40,
        "value": {f"{kind}labels": [label], **value},
    }


def test_label_studio_other_regions_and_unlabelled_tasks(export, output, read_masks):
    outline = {"points": [[0, 0], [20, 0], [20, 20], [0, 20]]}
    regions = [
        {"id": "x", "value": outline},
        {"id": "x", "value": outline | {"labels": ["crop"]}},
        make_region("ellipse", "bale", x=50, y=50, radiusX=20, radiusY=5, rotation=90),
        make_region("rectangle", "cow", x=100, y=0, width=20, height=15, rotation=90),
        make_region("keypoint", "stem", x=5, y=5, width=1),
    ]
    older, cancelled = {"result": [], "updated_at": "2024"}, {"result": [], "was_cancelled": True}
    tasks = [
        {
            "data": {"image": "/data/local-files/?d=day%201/a.jpg"},
            "annotations": [{"result": regions, "updated_at": "2025"}, older],
        },
        {"data": {"image": "s3://farm/day%202/a.jpg"}, "annotations": [cancelled]},
        {"data": {"image": "s3://farm/day%203/a.jpg"}, "annotations": [{"result": regions}]},
    ]
    export.write_text("project.json", tasks)
    export.write_image("day 1/a.jpg")
    export.write_image("day 2/a.jpg")
    result = import_dataset(export.root, output, unlabelled="soil")
    (mask,) = read_masks(output).values()
    assert [mask[3, 3], mask[10, 30], mask[20, 38], mask[10, 57], mask[2, 50]] == [
        "crop",
        "bale",
        "soil",
        "void",
        "soil",
    ]
    assert "day 2" in result.skipped["unlabelled tasks"][0]
    assert "day 3" in result.skipped["annotations whose image is missing"][0]


def test_two_uploads_with_one_name_are_rejected(export, output):
    shutil.copytree(TOOL_EXPORTS / "label_studio/images", export.root)
    (task,) = json.loads((TOOL_EXPORTS / "label_studio/result.json").read_text())
    export.write_text("project.json", [task, task | {"data": {"image": "/data/upload/1/0badcafe-a.png"}}])
    with pytest.raises(DataError, match="both resolve to"):
        import_dataset(export.root, output, unlabelled="void")


def test_supervisely_holes_and_bitmaps_match_its_rendering(output, read_masks):
    result = import_dataset(TOOL_EXPORTS / "supervisely", output, unlabelled="void")
    assert (result.format, result.frames, result.notes) == ("supervisely", {"train": 1, "val": 1}, [])
    assert result.classes.colors[0].tolist() == [0, 200, 0]
    expected = np.array(["void", "crop", "weed", "stone"])[
        np.asarray(Image.open(TOOL_EXPORTS / "supervisely_rendered.png"))
    ]
    np.testing.assert_array_equal(read_masks(output)["train_a"], expected)


@pytest.mark.parametrize("unlabelled", [None, "void", "soil", "weed"])
def test_cvat_camvid_background_is_uncovered(output, read_masks, read_splits, unlabelled):
    result = import_dataset(TOOL_EXPORTS / "cvat_camvid", output, unlabelled=unlabelled)
    assert read_splits(output) == {"a": "train", "Validation_north field_a": "val"}
    np.testing.assert_array_equal(read_masks(output)["a"], get_expected_mask(unlabelled or "background"))
    assert ("background" in result.classes.names) == (unlabelled is None)


def test_cityscapes_with_only_training_ids(output, read_masks):
    result = import_dataset(TOOL_EXPORTS / "cityscapes", output)
    (mask,) = read_masks(output).values()
    assert [mask[0, 0], mask[25, 25], mask[22, 48], len(result.classes)] == ["sky", "person", "void", 19]
