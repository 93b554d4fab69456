import json

import numpy as np
import pytest
from PIL import Image

from agriseg_tf.data import load
from agriseg_tf.data.importers import import_dataset

# Each export's format, its frame count, and whether it has uncovered pixels of undefined class.
EXPORTS = {
    "cityscapes": ("cityscapes", 1, False),
    "coco_from_labelme": ("coco", 3, True),
    "coco_rle": ("coco", 2, False),
    "coco_roboflow": ("coco", 6, True),
    "cvat_segmentation_mask": ("cvat-mask", 1, False),
    "cvat_xml_rle": ("cvat", 4, True),
    "labelme/embedded_image": ("labelme", 1, True),
    "labelme/instance": ("labelme", 3, True),
    "labelme/primitives": ("labelme", 1, True),
    "labelme/semantic": ("labelme", 3, True),
    "labelme/semantic/data_dataset_voc": ("voc", 3, False),
    "roboflow_masks": ("roboflow", 8, False),
    "voc": ("voc", 2, False),
    "yolo_seg": ("yolo", 6, True),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_each_export_imports_and_loads(real_data, output, name):
    format, count, has_uncovered_pixels = EXPORTS[name]
    result = import_dataset(
        real_data / "annotations" / name, output, unlabelled="void" if has_uncovered_pixels else None
    )
    assert (result.format, sum(map(len, load(output).splits.values()))) == (format, count)


@pytest.mark.parametrize(
    "name", ["labelme/semantic", "labelme/semantic/data_dataset_voc", "coco_from_labelme"]
)
def test_agreement_with_labelme_rendering(real_data, output, read_masks, name):
    rendered = real_data / "annotations/labelme/semantic/data_dataset_voc"
    names = (rendered / "class_names.txt").read_text().splitlines()
    names = np.array(names + ["void"] * (256 - len(names)))
    import_dataset(real_data / "annotations" / name, output, unlabelled="_background_")
    for stem, actual in read_masks(output).items():
        expected = names[np.asarray(Image.open(rendered / "SegmentationClass" / f"{stem}.png"))]
        # The COCO export omits the ignored regions, and fills polygons without their outline.
        agreement = (
            (actual == expected)[expected != "void"].mean() if "coco" in name else (actual == expected).mean()
        )
        print(f"{name} {stem}: {agreement:.3%}")
        assert agreement >= 0.99


@pytest.mark.parametrize("name", ["panoptic_coco_detection_format.json", "panoptic_examples.json"])
def test_agreement_with_coco_panoptic_masks(real_data, output, read_masks, name):
    directory = real_data / "annotations" / "coco_rle"
    import_dataset(directory / name, output, unlabelled="void")
    actual, panoptic = read_masks(output), json.loads((directory / "panoptic_examples.json").read_text())
    names = {category["id"]: category["name"] for category in panoptic["categories"]}
    for entry in panoptic["annotations"]:
        ids = np.asarray(Image.open(directory / "panoptic_examples" / entry["file_name"])) @ [1, 256, 65536]
        expected = np.full(ids.shape, "void", object)
        for segment in entry["segments_info"]:
            expected[ids == segment["id"]] = names[segment["category_id"]]
        np.testing.assert_array_equal(actual[entry["file_name"][:-4]], expected)


def test_agreement_with_cityscapes_training_ids(real_data, output):
    directory = real_data / "annotations" / "cityscapes"
    import_dataset(directory, output)
    expected = np.asarray(Image.open(next(directory.glob("gtFine/*_labelTrainIds.png"))))
    agreement = (load(output).frames("train")[0].mask() == expected).mean()
    print(f"cityscapes: {agreement:.3%}")
    assert agreement >= 0.99
