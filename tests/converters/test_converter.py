import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from agriseg_cli.commands import convert
from agriseg_cli.main import main
from agriseg_tf.camera import Camera
from agriseg_tf.classes import VOID, ClassEntry, ClassSet
from agriseg_tf.data import load, read_image, write_mask
from agriseg_tf.data.converters import FORMATS, convert_dataset
from agriseg_tf.data.importers import import_dataset
from agriseg_tf.errors import DataError, UsageError

SIZE = 24, 36
CLASSES = ClassSet(
    [
        ClassEntry(0, "soil", (0, 0, 0), "drivable"),
        ClassEntry(3, "crop: maïs", (0, 200, 0), "crop"),
        ClassEntry(7, "no", (0, 200, 0)),
        ClassEntry(9, "unused", (9, 9, 9), "living"),
    ]
)
CLASSES_WITH_BACKGROUND = ClassSet.from_names(["weed", "background", "person"])


def write_frame(image_path, mask_path, seed, classes=CLASSES, **options):
    rng = np.random.default_rng(seed)
    image_path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(rng.integers(0, 256, (*SIZE, 3), np.uint8)).save(image_path, **options)
    mask = rng.choice(np.uint8([0, 0, 0, 1, 2, VOID]), read_image(image_path).shape[:2])
    write_mask(mask_path, mask, classes, durable=False)


def write_dataset(root, classes=CLASSES):
    classes.write(root / "classes.csv")
    exif = Image.Exif()
    exif[274] = 6
    frames = (
        ("train", "a.jpg", {}),
        ("train", "north field.tif", {}),
        ("val", "a.png", {}),
        ("test", "c.jpg", {"exif": exif}),
    )
    for seed, (split, name, options) in enumerate(frames):
        write_frame(
            root / split / "images" / name,
            root / split / "masks" / f"{Path(name).stem}.png",
            seed,
            classes,
            **options,
        )
    return root


def read_frames(root):
    """Return the split and the class names of each frame's pixels, by the hash of its image."""
    dataset = load(root, record=False)
    names = np.array([*dataset.classes.names, *["void"] * 256])
    return {
        frame.image_key: (split, names[frame.mask()].tolist())
        for split, frames in dataset.splits.items()
        for frame in frames
    }


def test_cli_choices_match_registered_formats():
    assert tuple(FORMATS) == convert.FORMATS


@pytest.mark.parametrize("classes", [CLASSES, CLASSES_WITH_BACKGROUND], ids=["special names", "background"])
@pytest.mark.parametrize("format_name", FORMATS)
def test_round_trip_keeps_pixels_splits_and_roles(tmp_path, format_name, classes):
    source = write_dataset(tmp_path / "source", classes)
    assert main(["convert", str(source), "-o", str(tmp_path / "converted"), "--format", format_name]) == 0
    unlabelled = "void" if format_name == "yolo" else None
    result = import_dataset(tmp_path / "converted", tmp_path / "imported", unlabelled=unlabelled)
    assert (result.format, result.skipped) == (format_name, {})
    assert not any("Not used" in note for note in result.notes)
    assert (result.classes.names, result.classes.roles) == (classes.names, classes.roles)
    assert format_name == "yolo" or result.classes.ids == classes.ids
    assert read_frames(tmp_path / "imported") == read_frames(source)


def test_pycocotools_decodes_the_masks(tmp_path):
    source = write_dataset(tmp_path / "source")
    convert_dataset(source, tmp_path / "coco", format="coco")
    coco = COCO(tmp_path / "coco/annotations/instances_test.json")
    [frame], [image] = load(source).frames("test"), coco.imgs.values()
    mask = np.full((image["height"], image["width"]), VOID)
    for annotation in coco.anns.values():
        pixels = coco.annToMask(annotation).astype(bool)
        mask[pixels] = annotation["category_id"] - 1
        assert annotation["area"] == pixels.sum()
    np.testing.assert_array_equal(mask, frame.mask())
    # Pillow ignores EXIF orientation, as many training scripts do.
    np.testing.assert_array_equal(
        Image.open(tmp_path / "coco/images/test" / image["file_name"]), frame.image()
    )


@pytest.mark.parametrize("tolerance", [0, 1])
def test_yolo_reports_the_pixels_that_polygons_change(tmp_path, tolerance):
    source = write_dataset(tmp_path / "source")
    notes = convert_dataset(source, tmp_path / "yolo", format="yolo", tolerance=tolerance).notes
    import_dataset(tmp_path / "yolo", tmp_path / "imported", unlabelled="void")
    actual = read_frames(tmp_path / "imported")
    changed = sum((np.array(mask) != actual[key][1]).sum() for key, (_, mask) in read_frames(source).items())
    assert (changed > 0) == (tolerance > 0)
    assert f"change {changed:,} of 3,456 pixels" in notes[0]
    assert "no void" in notes[1]


@pytest.mark.parametrize("directory_name", ["labels", "drive/labels"])
def test_predictions_are_paired_with_their_images(tmp_path, directory_name):
    images, labels = tmp_path / "drive", tmp_path / directory_name
    CLASSES.write(labels / "classes.csv")
    for seed, (image, stem) in enumerate(
        [("b", "b"), ("day1/a", "day1_a"), ("day2/a", "day2_a"), ("../lost", "lost")]
    ):
        write_frame(images / f"{image}.jpg", labels / f"{stem}.png", seed)
    with pytest.raises(DataError, match="`images`"):
        convert_dataset(labels, tmp_path / "cvat", format="cvat-mask")
    result = convert_dataset(labels, tmp_path / "cvat", format="cvat-mask", images=images)
    assert result.frames == {"default": 3}
    assert re.search(r"without an image.*lost\.png", " ".join(result.notes))
    assert (tmp_path / "cvat/JPEGImages/day2_a.jpg").read_bytes() == (images / "day2/a.jpg").read_bytes()


def test_images_are_undistorted_if_their_predictions_are(tmp_path):
    images, labels = tmp_path / "drive", tmp_path / "labels"
    camera = Camera.from_field_of_view(SIZE, (60, 90, 104))
    CLASSES.write(labels / "classes.csv")
    camera.write_file(labels / "camera.json")
    write_frame(images / "a.jpg", labels / "a.png", 0)
    with pytest.raises(DataError, match="aligned with undistorted images"):
        import_dataset(labels, tmp_path / "imported", images=images)
    convert_dataset(labels, tmp_path / "coco", format="coco", images=images)
    import_dataset(tmp_path / "coco", tmp_path / "imported")
    dataset = load(tmp_path / "imported")
    assert dataset.camera == camera
    np.testing.assert_array_equal(
        dataset.frames("train")[0].image(), camera.undistort_image(read_image(images / "a.jpg"))
    )


def test_overwrite_replaces_only_an_earlier_conversion(tmp_path):
    source, output = write_dataset(tmp_path / "source"), tmp_path / "converted"
    convert_dataset(source, output, format="cvat-mask")
    with pytest.raises(UsageError, match="overwrite"):
        convert_dataset(source, output, format="coco")
    convert_dataset(source, output, format="coco", overwrite=True)
    assert sorted(path.name for path in output.glob("[!.]*")) == ["annotations", "classes.csv", "images"]
    (output / "annotations/instances_val.json").write_text("edited")
    with pytest.raises(UsageError, match=r"instances_val\.json"):
        convert_dataset(source, output, format="coco", overwrite=True)


def test_every_invalid_frame_is_reported_and_nothing_is_written(tmp_path):
    source = write_dataset(tmp_path / "source")
    (source / "train/images/a.jpg").write_bytes(b"corrupt")
    write_mask(source / "val/masks/a.png", np.zeros((5, 5), np.uint8), CLASSES)
    with pytest.raises(DataError, match=r"(?s)a\.jpg.*a\.png is 5x5"):
        convert_dataset(source, tmp_path / "coco", format="coco")
    assert not (tmp_path / "coco").exists()


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        ("converted", {"format": "voc"}, "`format` is 'voc'"),
        ("converted", {"format": "coco", "tolerance": 1}, "applies only"),
        ("converted", {"format": "yolo", "tolerance": float("nan")}, "`tolerance` is nan"),
        ("source/coco", {"format": "coco"}, "inside the other"),
    ],
)
def test_invalid_arguments_are_rejected(tmp_path, output, options, message):
    (tmp_path / "source").mkdir()
    with pytest.raises(UsageError, match=message):
        convert_dataset(tmp_path / "source", tmp_path / output, **options)
