import cv2
import numpy as np
import pytest
from PIL import Image

from agriseg_tf.classes import VOID, ClassSet
from agriseg_tf.data import load, read_mask
from agriseg_tf.data.importers import import_dataset
from agriseg_tf.errors import DataError

GREEN, BROWN = (0, 200, 0), (120, 80, 0)


def get_half_labels(mask):
    return mask[0, 0], mask[0, -1]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{split}/{n}.jpg", "{split}annot/{n}.png"),
        ("{split}/{n}.png", "{split}_labels/{n}_L.png"),
        ("{split}/images/{n}.JPG", "{split}/masks/{n}.png"),
        ("img_dir/{split}/{n}.jpg", "ann_dir/{split}/{n}.png"),
        ("farm/{split}_images/{n}.jpg", "farm/{split}_masks/{n}_mask.png"),
        ("{split}/{n}.jpg", "{split}/{n}_mask.png"),
    ],
)
def test_directory_layouts_keep_pairs_and_splits(export, output, image, mask):
    for number, split in enumerate(["train", "val", "test"], 1):
        export.write_image(image.format(split=split, n="é1"))
        export.write_mask(mask.format(split=split, n="é1"), right=number)
    export.write_text("train/.DS_Store", "")
    result = import_dataset(export.root, output)
    assert (result.format, result.skipped) == ("folders", {})
    data = load(output)
    assert {split: frames[0].mask().max() for split, frames in data.splits.items()} == {
        "train": 1,
        "val": 2,
        "test": 3,
    }


@pytest.mark.parametrize(
    ("name", "content", "values"),
    [
        ("classes.csv", "\ufeffID;Name\r\n3;soil\r\n9;crop row\r\n", (3, 9)),
        ("_classes.csv", "Pixel Value, Class\n0, soil\n1, crop row", (0, 1)),
        ("classes.txt", "soil\n\ncrop row\n", (0, 1)),
        ("classes.txt", "4 soil\n2: crop row\n", (4, 2)),
        ("labels.txt", "__ignore__\nsoil\ncrop row\n", (0, 1)),
        (
            "labelmap.txt",
            "# label:color_rgb:parts:actions\nsoil:120,80,0::\ncrop row:0,200,0::\n",
            (BROWN, GREEN),
        ),
        ("label_colors.txt", "0 200 0\tcrop row\n120 80 0\t\tsoil\n", (BROWN, GREEN)),
        ("classes.csv", "index,name,r,g,b\n1,crop row,0,200,0\n0,soil,1,2,3", (0, 1)),
        ("class_dict.csv", "Red;Green;Blue;Class_Name;Code\n0;200;0;crop row;7\n1;2;3;soil;4", (4, 7)),
        ("classes.csv", "name,label\ncrop row,1\nsoil,0\nignored,-1", (0, 1)),
        ("classes.csv", "1,crop row\n0,soil", (0, 1)),
        ("classes.txt", "crop row: 1\nsoil: 0", (0, 1)),
        ("classes.txt", "id name\n1 crop row 0 200 0\n0 soil 120 80 0", (BROWN, GREEN)),
        ("classes.txt", "crop row 0 200 0\nsoil 120 80 0", (BROWN, GREEN)),
        ("id2label.json", {"1": "crop row", "0": "soil"}, (0, 1)),
        ("classes.json", {"crop row": 1, "soil": 0}, (0, 1)),
        ("classes.json", {"classes": [{"id": 5, "name": "crop row"}, {"id": 3, "name": "soil"}]}, (3, 5)),
        ("data.yaml", "names:\n  1: crop row\n  0: soil", (0, 1)),
        ("label_colors.txt", "0 0 0 soil\n255 255 255 crop row", (0, 255)),
        ("classes.txt", "Class name\nsoil\ncrop row", (0, 255)),
        ("classes.csv", "id,name,color\n0,soil,black\n1,crop row,white", (0, 255)),
        ("class_dict.csv", "name,r,g,b\nsoil,120,80,0\ncrop row,0,200,0\n", (BROWN, GREEN)),
    ],
)
def test_label_maps_are_discovered_or_passed(
    export, second_export, output, read_masks, name, content, values
):
    export.write_image("images/a.jpg")
    export.write_mask("masks/a.png", *values)
    second_export.write_text(name, content)
    import_dataset(export.root, output, classes=second_export.root / name)
    assert get_half_labels(read_masks(output)["a"]) == ("soil", "crop row")
    export.write_text(name, content)
    import_dataset(export.root, output, overwrite=True)
    assert get_half_labels(read_masks(output)["a"]) == ("soil", "crop row")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([(0, 255), (0, 0)], ("class 0", "class 255")),
        ([(3, 255), (0, 3)], ("class 3", "void")),
        ([(BROWN, GREEN), ((0, 0, 0), (0, 0, 0))], ("class #785000", "class #00c800")),
    ],
)
def test_each_value_is_a_class_without_a_label_map(export, output, read_masks, values, expected):
    for stem, pair in zip("ab", values, strict=True):
        export.write_image(f"images/{stem}.jpg")
        export.write_mask(f"masks/{stem}.png", *pair)
    assert "no class list" in import_dataset(export.root, output).notes[0]
    assert get_half_labels(read_masks(output)["a"]) == expected


def test_palettes_that_differ_between_files_are_read_by_colour(export, output, read_masks):
    for stem, palette in (("a", [*GREEN, *BROWN, 9, 9, 99]), ("b", [*BROWN, *GREEN])):
        export.write_image(f"images/{stem}.jpg")
        image = Image.fromarray(np.array([[0] * 30 + [1] * 30] * 40, np.uint8))
        image.putpalette(palette)
        image.save(export.prepare_path(f"masks/{stem}.png"))
    import_dataset(export.root, output)
    masks = read_masks(output)
    assert (
        get_half_labels(masks["a"]) == get_half_labels(masks["b"])[::-1] == ("class #00c800", "class #785000")
    )


def test_every_invalid_mask_is_reported_and_nothing_is_written(export, output):
    export.write_pairs("a", "b")
    export.write_text("classes.txt", "soil\ncrop")
    export.write_mask("masks/b.png", right=7)
    export.write_image("images/c.jpg")
    export.write_mask("masks/c.jpg", right=1)
    with pytest.raises(DataError, match=r"(?s)b\.png .* id 7 \(1,200 pixels\).*c\.jpg is a JPEG"):
        import_dataset(export.root, output)
    assert not output.exists()


def test_two_masks_for_one_image_are_rejected(export, output):
    export.write_pairs("a")
    export.write_mask("labels/a.png")
    with pytest.raises(DataError, match="are both masks of"):
        import_dataset(export.root, output)


@pytest.mark.parametrize(("prefix", "name"), [("2008_00000", "aeroplane"), ("00000", "class 1")])
def test_voc_class_names_apply_only_to_voc_file_names(export, output, read_masks, prefix, name):
    for number, split in enumerate(["val", "train"]):
        export.write_image(f"JPEGImages/{prefix}{number}.jpg")
        export.write_text(f"ImageSets/Segmentation/{split}.txt", f"{prefix}{number}\n")
    for number in range(3):
        export.write_mask(f"SegmentationClass/{prefix}{number}.png")
        export.write_mask(f"SegmentationObject/{prefix}{number}.png")
    result = import_dataset(export.root, output)
    assert read_masks(output)[f"{prefix}0"][0, -1] == name
    assert (output / "val" / "images" / f"{prefix}0.jpg").exists()
    assert [len(descriptions) for descriptions in result.skipped.values()] == [1]


def test_cityscapes_ignores_unscored_classes_unless_they_are_mapped(export, output, read_masks):
    for split, values in (("train", (7, 9)), ("test", (0, 1))):
        export.write_image(f"leftImg8bit/{split}/ulm/{split}_leftImg8bit.png")
        export.write_mask(f"gtFine/{split}/ulm/{split}_gtFine_labelIds.png", *values)
    result = import_dataset(export.root, output)
    assert (len(result.classes), list(result.skipped)) == (19, ["test images whose labels are withheld"])
    assert get_half_labels(read_masks(output)["train_leftImg8bit"]) == ("road", "void")
    import_dataset(export.root, output, mapping={"parking": "road"}, overwrite=True)
    assert get_half_labels(read_masks(output)["train_leftImg8bit"]) == ("road", "road")


def test_labelling_directory_imports_each_image_once(export, output, read_masks):
    export.write_pairs("a")
    export.write_image("a.jpg", seed=export.root / "images/a.jpg")
    import_dataset(export.root, output)
    assert list(read_masks(output)) == ["a"]


@pytest.mark.parametrize("names", [["weed 1", "weed 2"], ["soil", "2 wheeler"], ["a: b", "c"]])
def test_numbers_and_colons_may_be_part_of_names(export, output, names):
    export.write_pairs("a")
    export.write_text("classes.txt", "\n".join(names))
    classes = import_dataset(export.root, output).classes
    assert (list(classes.names), classes.ids) == (names, (0, 1))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a,b,name\n1,0,crop\n0,1,soil", "'a' or 'b'"),
        ("id,name,color", "lists no classes"),
        ("code,name\n1.0,crop\n0,soil\n?,weed", "Line 4"),
        ("id,name\n0,soil,red\n1,crop", "more cells"),
        ("2,person\n0,soil\ncrop", "'crop' does not have the same format"),
    ],
)
def test_ambiguous_label_map_is_rejected(export, output, content, cause):
    export.write_pairs("a")
    export.write_text("classes.csv", content)
    with pytest.raises(DataError, match=f"classes.csv.*{cause}"):
        import_dataset(export.root, output)


@pytest.mark.parametrize("quality", [40, 75, 95])
def test_black_and_white_jpeg_masks(export, output, read_masks, quality):
    stripes = np.indices((40, 60)).sum(0) % 23 < 6
    for stem, white in (("a", stripes), ("b", stripes & False)):
        export.write_image(f"image/{stem}.jpg")
        Image.fromarray(white).convert("RGB").save(export.prepare_path(f"label/{stem}.jpg"), quality=quality)
    export.write_text("classes.txt", "soil\nweed")
    import_dataset(export.root, output)
    masks = read_masks(output)
    np.testing.assert_array_equal(masks["a"] == "weed", stripes)
    assert set(masks["b"].flat) == {"soil"}


@pytest.mark.parametrize(
    "values", [(0, 1, 1), (0, 128, 255), (0, 1, 255), ((0, 0, 0), (200, 0, 0), (0, 0, 0))]
)
def test_other_jpeg_masks_are_rejected(export, output, values):
    export.write_image("images/a.jpg")
    Image.fromarray(np.array([values], np.uint8).repeat(40, 0).repeat(64, 1)).save(
        export.prepare_path("masks/a.jpg")
    )
    with pytest.raises(DataError, match="is a JPEG"):
        import_dataset(export.root, output)


@pytest.mark.parametrize("unlabelled", [None, "soil"])
def test_transparent_pixels_are_uncovered(export, output, read_masks, unlabelled):
    export.write_image("images/a.jpg")
    export.write_mask("masks/a.png", (*BROWN, 0), (*GREEN, 255))
    export.write_text("label_colors.txt", "0 200 0 crop")
    import_dataset(export.root, output, unlabelled=unlabelled)
    assert get_half_labels(read_masks(output)["a"]) == (unlabelled or "void", "crop")


@pytest.mark.parametrize(
    ("config", "directory", "values", "expected"),
    [
        ("names: [soil, crop]", "masks", (0, 1), ("soil", "crop")),
        ("names: [crop]\nmasks_dir: truth2", "truth2", (0, 1), ("background", "crop")),
        (
            "names: [soil, crop]\nlabel_mapping: {-1: ignore_label, 0: ignore_label, 7: 1}",
            "masks",
            (0, 7),
            ("void", "crop"),
        ),
        ("names: [soil, crop]\nlabel_mapping: {0: 1, 1: 0}", "masks", (0, 1), ("crop", "soil")),
        ("classes: {0: soil, 4: crop}\nignore_classes: [0]", "truth2", (0, 4), ("void", "crop")),
        (
            "classes: {0: {name: soil, labels: [3, 4]}, 1: {name: crop, values: [0]}}",
            "truth2",
            (4, 0),
            ("soil", "crop"),
        ),
        (
            "classes: {0: {name: soil, labels: [[9, 9, 1], [120, 80, 0]]}, 1: {name: crop, labels: [[0, 200, 0]]}}",
            "truth2",
            (BROWN, GREEN),
            ("soil", "crop"),
        ),
        ("classes: names.json", "{image_path.parent.parent.parent}/truth2", (0, 1), ("soil", "crop")),
    ],
)
def test_ultralytics_and_lightly_train_configs(
    export, second_export, output, read_masks, read_splits, config, directory, values, expected
):
    for builder in (export, second_export):
        builder.write_text("names.json", {"0": "soil", "1": "crop"})
    for part in "ab":
        export.write_image(f"images/{part}/{part}.jpg")
        export.write_mask(f"{directory.split('/')[-1]}/{part}/{part}.png", *values)
    for builder, base in ((export, "."), (second_export, export.root)):
        splits = f"path: {base}\ntrain: images/b\nval: images/a"
        if "classes" in config:
            masks = (
                directory + "/PART/{image_path.stem}.png" if "{" in directory else f"{base}/{directory}/PART"
            )
            entry = f"{{images: {base}/images/PART, masks: '{masks}'}}"
            splits = f"train: {entry.replace('PART', 'b')}\nval: {entry.replace('PART', 'a')}"
        builder.write_text("data.yaml", f"{splits}\n{config}")
    for source in (export.root, second_export.root / "data.yaml"):
        assert import_dataset(source, output, overwrite=True).format == "mask-yaml"
        assert (get_half_labels(read_masks(output)["a"]), read_splits(output)) == (
            expected,
            {"a": "val", "b": "train"},
        )


def test_255_stays_void_if_other_masks_contain_ids(export, output, read_masks):
    export.write_pairs("a", "b")
    export.write_mask("masks/a.png", 0, 255)
    export.write_text("classes.csv", "id,name,color\n0,soil,black\n1,crop,white")
    import_dataset(export.root, output)
    assert [get_half_labels(mask) for mask in read_masks(output).values()] == [
        ("soil", "void"),
        ("soil", "crop"),
    ]


@pytest.mark.parametrize("suffix", [".png", ".tif", ".ppm"])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((0, 0, 0), (2, 2, 2)),
        ((0, 0, 0), (300, 300, 300)),
        ((0, 0, 0), (514, 514, 514)),
        (BROWN, GREEN),
        (np.multiply(BROWN, 257), np.multiply(GREEN, 257)),
        (np.multiply(BROWN, 256), np.multiply(GREEN, 256)),
    ],
)
def test_16_bit_color_masks(export, output, read_masks, suffix, left, right):
    export.write_image("images/a.jpg")
    export.write_text(
        "classes.csv", "id,name,color\n0,soil,#785000\n1,weed,red\n2,crop,#00c800\n300,crop,blue"
    )
    pixels = np.array([[left] * 30 + [right] * 30] * 40, np.uint16)
    cv2.imwrite(export.prepare_path(f"masks/a{suffix}"), pixels[..., ::-1])
    import_dataset(export.root, output)
    for directory in (export.root, output):
        assert get_half_labels(read_masks(directory)["a"]) == ("soil", "crop")


def test_16_bit_alpha_and_indistinguishable_colors(tmp_path):
    path, classes = tmp_path / "a.png", ClassSet.from_names(["soil", "crop"])
    cv2.imwrite(path, np.array([[(1, 1, 1, 255), (1, 1, 1, 65535), (0, 0, 0, 0)]], np.uint16))
    assert read_mask(path, classes).tolist() == [[1, 1, VOID]]
    cv2.imwrite(path, np.array([[(0, 0, 300), (0, 0, 301)]], np.uint16))
    with pytest.raises(DataError, match="16 bits"):
        read_mask(path, classes)
