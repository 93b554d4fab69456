"""The image that an annotation resolves to, and the label map that applies to it."""

import pytest

from agriseg_tf.data import load
from agriseg_tf.data.importers import import_dataset
from agriseg_tf.errors import DataError, UsageError

TRIANGLE = " 0 0 1 0 0 1\n"
MISSING = "annotations whose image is missing"


def write_coco(export, path, **images):
    """Each keyword is a class, and its value is the image that it covers."""
    export.write_text(
        path,
        {
            "images": [{"id": name, "file_name": file} for name, file in images.items()],
            "categories": [{"id": name, "name": name} for name in images],
            "annotations": [
                {"image_id": name, "category_id": name, "segmentation": [[0, 0, 60, 0, 60, 40, 0, 40]]}
                for name in images
            ],
        },
    )


@pytest.mark.parametrize(
    ("image", "files"),
    [
        ("day1/1.jpg", {"a.json": {"crop": "day1/1.jpg", "person": "day2/1.jpg"}}),
        ("images/day1/1.jpg", {"annotations/a.json": {"crop": "day1/1.jpg", "person": "day2/1.jpg"}}),
        ("day1/1.jpg", {"a.json": {"crop": "C:\\farm\\day1\\1.jpg", "person": "/farm/day2/1.jpg"}}),
        ("1.jpg", {"a.json": {"crop": "1.jpg", "person": "day2/1.jpg"}}),
        ("images/1.jpg", {"a.json": {"crop": "1.jpg", "person": "1.png"}}),
        ("1/2/1.jpg", {"a.json": {"crop": "x/1/2/1.jpg", "person": "x/2/1/1.jpg"}}),
        ("day1/1.jpg", {"day1/a.json": {"crop": "1.jpg"}, "day2/a.json": {"person": "1.jpg"}}),
        ("train/1.jpg", {"train/a.json": {"crop": "1.jpg"}, "test/a.json": {"person": "1.jpg"}}),
        ("train/1.jpg", {"train.json": {"crop": "1.jpg"}, "test.json": {"person": "1.jpg"}}),
    ],
)
def test_same_stem_never_replaces_a_missing_image(export, output, read_masks, image, files):
    export.write_image(image)
    for path, images in files.items():
        write_coco(export, path, **images)
    assert len(import_dataset(export.root, output).skipped[MISSING]) == 1
    assert set(read_masks(output)["1"].flat) == {"crop"}


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("{}/images/{}.jpg", "{}/labels/{}.txt"),
        ("images/{}/{}.jpg", "labels/{}/{}.txt"),
        ("images/{}/{}.jpg", "masks/{}/{}.png"),
        ("{}_images/{}.jpg", "{}_masks/{}.png"),
        ("{}/JPEGImages/{}.jpg", "{}/SegmentationClass/{}.png"),
    ],
)
def test_annotation_is_not_paired_with_same_stem_in_another_directory(
    export, output, read_masks, image, label
):
    for directory, stem in (("north", "1"), ("south", "2")):
        export.write_image(image.format(directory, stem))
    for stem in "12":
        name = label.format("south", stem)
        export.write_text(name, "0" + TRIANGLE) if name.endswith("txt") else export.write_mask(name)
    result = import_dataset(export.root, output, unlabelled="void")
    assert (list(read_masks(output)), len(result.skipped[MISSING])) == (["2"], 1)
    assert any("north" in note for note in result.notes)


def test_two_inexact_references_to_one_image_are_rejected(export, output):
    export.write_image("images/1.jpg")
    write_coco(export, "a.json", crop="day1/1.jpg", person="day2/1.jpg")
    with pytest.raises(DataError, match=r"day1/1\.jpg.*day2/1\.jpg.*both resolve to"):
        import_dataset(export.root, output)


def test_file_name_in_two_directories_is_rejected(export, output):
    export.write_image("day1/images/1.jpg")
    export.write_image("day2/left/1.jpg")
    write_coco(export, "a.json", crop="1.jpg")
    with pytest.raises(DataError, match=r"matches both .*day1.* and .*day2"):
        import_dataset(export.root, output)


def test_images_argument_selects_the_image_directory(export, second_export, output):
    export.write_image("field/1.jpg")
    write_coco(export, "batch/a.json", crop="1.jpg")
    with pytest.raises(DataError, match="`images`"):
        import_dataset(export.root, output)
    second_export.write_image("1.jpg")
    for directory in ("field", second_export.root):
        import_dataset(export.root, output, images=directory, overwrite=True)
        assert (output / "train/images/1.jpg").read_bytes() == (
            export.root / directory / "1.jpg"
        ).read_bytes()
    with pytest.raises(UsageError, match="`images` is nowhere"):
        import_dataset(export.root, output, images="nowhere", overwrite=True)


@pytest.mark.parametrize(
    ("image", "mask", "others", "options"),
    [
        (
            "train/images/{}.png",
            "train/semantics/{}.png",
            ["train/plant_instances/{}.png", "train/leaf_visibility/{}.png"],
            {},
        ),
        ("images/{}_image.png", "annotations/{}_annotation.png", [], {}),
        (
            "images/{}_image.png",
            "annotations/{}_annotation.png",
            ["masks/{}_mask.png"],
            {"masks": "annotations"},
        ),
        ("{}_image.png", "{}_annotation.png", [], {}),
        ("img_{}.jpg", "mask_{}.png", [], {}),
        ("raw_images/{}.jpg", "label_colored/{}.jpg.png", ["ndvi/{}.png"], {}),
        ("weed-segmentation/{}.jpg", "weed-segmentation/{}_mask.png", [], {}),
        ("A/cam{}_left.jpg", "B/truth-{}-final.png", ["masks/cam{}_left.png"], {"images": "A", "masks": "B"}),
        ("labels/x/{}.jpg", "labels/x/y/{}.png", [], {"images": "labels/x", "masks": "labels/x/y"}),
    ],
)
def test_published_dataset_layouts(export, output, read_masks, image, mask, others, options):
    for number in (1, 2):
        export.write_image(image.format(f"00{number}"))
        export.write_mask(mask.format(f"00{number}"), right=number)
        for other in others:
            export.write_mask(other.format(f"00{number}"), right=9)
    result = import_dataset(export.root, output, **options)
    assert [mask[0, -1] for _, mask in sorted(read_masks(output).items())] == ["class 1", "class 2"]
    assert all(other.split("/")[-2] in " ".join(result.notes) for other in others)


def test_source_label_map_applies_to_an_external_mask_directory(export, second_export, output):
    export.write_image("a.jpg")
    export.write_text("classes.txt", "soil\ncrop")
    second_export.write_mask("a.png")
    assert import_dataset(export.root, output, masks=second_export.root).classes.names == ("soil", "crop")


def write_subsets(export, label_maps):
    """Write two subsets, in which the class "person" has different ids."""
    for number, (part, label_map) in enumerate(zip(("june", "july"), label_maps, strict=True)):
        names = ["crop", "person"][:: 1 if number else -1]
        export.write_image(f"{part}/train/images/{part}.jpg")
        export.write_text(f"{part}/train/labels/{part}.txt", f"{number}{TRIANGLE}")
        if label_map:
            train = "train/images" if "/" in label_map else f"{part}/train/images"
            export.write_text(
                label_map, f"train: {train}\nnames: {names}" if "yaml" in label_map else "\n".join(names)
            )


@pytest.mark.parametrize(
    "label_maps",
    [
        ("june/data.yaml", "july/data.yaml"),
        ("june.yaml", "july.yaml"),
        ("classes.txt", "july/train/labels/classes.txt"),
        ("june/meta/obj.names", "july/data.yaml"),
    ],
)
def test_each_subset_uses_its_label_map(export, output, read_masks, label_maps):
    write_subsets(export, label_maps)
    import_dataset(export.root, output, unlabelled="void")
    assert [mask[1, 1] for mask in read_masks(output).values()] == ["person", "person"]


@pytest.mark.parametrize(
    ("label_maps", "cause"),
    [
        (("june/data.yaml", None), r"june/data\.yaml.*july"),
        (("classes.txt", "obj.names"), r"classes\.txt and .*obj\.names list different"),
    ],
)
def test_label_map_with_ambiguous_scope_is_rejected(export, output, label_maps, cause):
    write_subsets(export, label_maps)
    with pytest.raises(DataError, match=cause):
        import_dataset(export.root, output, unlabelled="void")


def test_image_without_label_file_is_kept_if_unlabelled_is_a_class(export, output, read_masks):
    export.write_text("labels/train/a.txt", "0" + TRIANGLE)
    for name in ("train/a", "train/unannotated", "test/withheld"):
        export.write_image(f"images/{name}.jpg")
    import_dataset(export.root, output, unlabelled="soil")
    assert {stem: mask[1, 1] for stem, mask in read_masks(output).items()} == {
        "a": "0",
        "unannotated": "soil",
    }
    result = import_dataset(export.root, output, unlabelled="void", overwrite=True)
    assert "unannotated.jpg" in result.skipped["images with no annotation"][0]
    assert "withheld.jpg" in result.notes[-1]


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("{split}Ndvi.txt", "/home/user/beets/{image} /home/user/beets/{mask}"),
        ("lists/{split}.lst", "{image}\t{mask}"),
        ("{split}.csv", 'dry,"D:/beets/{mask}","D:/beets/{image}"'),
        ("{split}.json", '[{{"input": "{image}", "target": "./{mask}"}}]'),
    ],
)
def test_listed_pairs(export, output, name, line):
    for class_id, split in enumerate(["train", "test"], 1):
        image, mask = f"{split}/north field.png", f"{split}annot/7.png"
        export.write_image(image)
        export.write_mask(mask, right=class_id)
        export.write_text(name.format(split=split), line.format(split=split, image=image, mask=mask))
    result = import_dataset(export.root, output)
    assert (result.skipped, len(result.notes)) == ({}, 1)
    assert {split: frames[0].mask().max() for split, frames in load(output).splits.items()} == {
        "train": 1,
        "test": 2,
    }


def test_listed_pairs_override_names_and_never_substitute_a_missing_file(export, output, read_masks):
    for number in (1, 2):
        export.write_image(f"A/{number}.png")
        export.write_mask(f"B/{number}.png", right=number)
    export.write_text("pairs.txt", "A/1.png B/2.png\nC/2.png B/1.png\n")
    import_dataset(export.root, output)
    assert {stem: mask[0, -1] for stem, mask in read_masks(output).items()} == {"1": "class 2"}


def test_goose_layout(export, output, read_masks, read_splits):
    rows = "class_name,label_key,has_instance,hex\nsoil,0,0,#804000\nperson,2,1,#ff00ff\n"
    export.write_text("goose_label_mapping.csv", rows)
    for split in ("train", "val"):
        stem = f"{split}/north/north_{split}__0001_17"
        for band in ("vis", "nir"):
            export.write_image(f"images/{stem}_windshield_{band}.png")
        export.write_mask(f"labels/{stem}_labelids.png", 0, 2)
        export.write_mask(f"labels/{stem}_instanceids.png", 0, 77)
        export.write_mask(f"labels/{stem}_color.png", (128, 64, 0), (255, 0, 255))
    result = import_dataset(export.root, output)
    assert read_splits(output) == {
        f"north_{split}__0001_17_windshield_vis": split for split in ("train", "val")
    }
    assert [mask[0, -1] for mask in read_masks(output).values()] == ["person"] * 2
    assert "_instanceids.png" in " ".join(result.notes)


def test_mask_that_prefixes_two_images_is_rejected(export, output):
    for camera in ("left", "right"):
        export.write_image(f"images/1_{camera}.jpg")
    export.write_mask("masks/1_gt.png")
    with pytest.raises(DataError, match="1_left and 1_right"):
        import_dataset(export.root, output)


def test_prefix_never_replaces_a_missing_image(export, output):
    export.write_pairs("1")
    export.write_image("images/2_flipped.jpg")
    export.write_mask("masks/2.png")
    assert len(import_dataset(export.root, output).skipped[MISSING]) == 1


@pytest.mark.parametrize(("image", "mask"), [("img.png", "label.png"), ("rgb.jpg", "ground_truth.png")])
def test_directory_for_each_sample(export, output, read_masks, image, mask):
    for number, names in enumerate(["crop\nweed", "weed", "crop"]):
        export.write_image(f"row{number}_json/{image}")
        export.write_image(f"row{number}_json/label_viz.png")
        export.write_mask(f"row{number}_json/{mask}")
        export.write_text(f"row{number}_json/label_names.txt", f"_background_\n{names}\n")
    import_dataset(export.root, output, unlabelled="soil")
    masks = [mask for _, mask in sorted(read_masks(output).items())]
    assert [(mask[0, 0], mask[0, -1]) for mask in masks] == [
        ("soil", "crop"),
        ("soil", "weed"),
        ("soil", "crop"),
    ]


def test_predictions_import_with_their_classes(export, second_export, output, read_masks):
    second_export.write_text("classes.csv", "id,name,role\n0,soil,drivable\n1,person,living")
    for image, stem in (("1", "1"), ("day1/a", "day1_a"), ("day2/a", "day2_a")):
        export.write_image(f"{image}.jpg")
        second_export.write_mask(f"{stem}.png")
        second_export.write_image(f"{stem}_overlay.jpg")
        second_export.write_mask(f"{stem}_alternatives/1.png", 1, 0)
    for source, options in (
        (export, {"masks": second_export.root}),
        (second_export, {"images": export.root}),
    ):
        result = import_dataset(source.root, output, overwrite=True, **options)
        assert (result.classes.roles, result.skipped) == (("drivable", "living"), {})
        assert [mask[0, -1] for mask in read_masks(output).values()] == ["person"] * 3


def test_list_of_stereo_pairs_does_not_replace_the_masks(export, output, read_masks):
    for name in ("left/1.png", "right/2.png"):
        export.write_image(name)
    export.write_mask("masks/1.png")
    export.write_text("stereo.txt", "left/1.png right/2.png")
    import_dataset(export.root, output)
    assert read_masks(output)["1"][0, -1] == "class 1"
