import pytest

from agriseg_cli.main import main
from agriseg_tf.data import load
from agriseg_tf.data.importers import import_dataset
from agriseg_tf.errors import DataError

EXPECTED = {"a": "val", "b": "test", "c": "train", "d": "train"}


def write_source(export, kind, images):
    for name in images:
        export.write_image(f"images/{name}.jpg")
        export.write_mask(f"masks/{name}.png") if kind == "masks" else export.write_text(
            f"labels/{name}.txt", "0 0 0 1 0 0 1"
        )


@pytest.mark.parametrize("kind", ["masks", "polygons"])
@pytest.mark.parametrize(
    "files",
    [
        {"data.yaml": "train: [images/n, images/s]\nval: images/x\ntest: ../images/y"},
        {
            "data.yaml": "path: /home/me/farm\ntrain: images\nval: [one.txt]\ntest: D:\\farm\\images\\y",
            "one.txt": "./images/x/a.jpg",
        },
        {
            "data.yaml": "train: images\nval: images",
            "autosplit_val.txt": "./images/x/a.jpg",
            "autosplit_test.txt": "b",
        },
        {"splits/val.txt": "\ufeffx/a\r\n\r\n", "splits/Test_list.txt": "/gone/images/y/b.jpg masks/y/b.png"},
        {"config/farm.yaml": "path: ../datasets/farm\ntrain: images\nval: images/x\ntest: images/y"},
        {"valid.csv": "file,weather\na.jpg,dry", "test.lst": "b 1"},
        {"meta.csv": "Weather;Image;Split\ndry;a;Valid\nwet;y/b.jpg;test\nwet;c.jpg;train"},
        {"split.json": {"train": ["c", "d", "b"], "val": ["a.jpg"], "test": ["b"]}},
        {
            "ImageSets/Segmentation/val.txt": "a",
            "ImageSets/Segmentation/test.txt": "b",
            "ImageSets/Main/val.txt": "c",
        },
    ],
)
def test_declared_splits_are_kept(export, output, read_splits, kind, files):
    write_source(export, kind, ["x/a", "y/b", "n/c", "s/d"])
    for name, content in files.items():
        export.write_text(name, content)
    import_dataset(export.root, output, unlabelled="void")
    assert read_splits(output) == EXPECTED


def test_split_lists_match_by_path_and_report_unresolved_entries(export, output, read_splits):
    write_source(export, "polygons", ["day1/1", "day2/1", "day3/1", "day4/1"])
    for split, days in (("train", "1"), ("val", "25"), ("test", "3")):
        export.write_text(f"{split}.txt", "".join(f"data/images/day{day}/1.jpg\n" for day in days))
    result = import_dataset(export.root, output, unlabelled="void")
    assert read_splits(output) == {"day1_1": "train", "day2_1": "val", "day3_1": "test", "day4_1": "train"}
    assert "day5" in result.skipped["split entries that match no image"][0]
    assert "no split for" in result.notes[-1] and "day4" in result.notes[-1]


def test_split_lists_may_refer_to_images_by_number(export, output, read_splits):
    for number in "123":
        export.write_image(f"images/00{number}_image.png")
        export.write_mask(f"annotations/00{number}_annotation.png")
    export.write_text("train_test_split.yaml", "train: [2, 3]\ntest: [1]")
    import_dataset(export.root, output)
    assert read_splits(output)["001_image"] == "test"


def test_conflicting_folds_are_rejected_unless_split_is_passed(export, output):
    write_source(export, "masks", "ab")
    for fold, (train, val) in enumerate(("ab", "ba")):
        export.write_text(f"fold{fold}/train.txt", train)
        export.write_text(f"fold{fold}/val.txt", val)
    with pytest.raises(DataError, match=r"fold0 assigns .* but .*fold1"):
        import_dataset(export.root, output)
    assert import_dataset(export.root, output, split="test").frames == {"test": 2}


def test_held_out_frames_stay_in_val(export, output, read_splits):
    write_source(export, "masks", "abc")
    export.write_text("held_out.json", {"version": 1, "frames": ["a"]})
    import_dataset(export.root, output)
    assert read_splits(output) == {"a": "val", "b": "train", "c": "train"}


def test_split_argument_overrides_the_source(export, second_export, output, read_splits):
    write_source(export, "masks", ["train/a", "test/b", "c"])
    write_source(second_export, "masks", ["train/d"])
    assert main(["import", str(export.root), "-o", str(output), "--split", "train"]) == 0
    import_dataset(second_export.root, output, split="val", append=True)
    assert read_splits(output) == {"a": "train", "b": "train", "c": "train", "d": "val"}
    assert (output / "val/images/d.jpg").exists()


@pytest.mark.parametrize(
    "name", ["2023-GX01000{}_frame{}_jpg.rf.0a1b", "drive{}_000{}", "row {}-frame{}", "day{}/IMG_000{}"]
)
def test_by_recording_keeps_each_recording_in_one_split(export, output, name):
    splits = ("train", "valid", "test")
    write_source(
        export,
        "masks",
        [f"{split}/{name.format(drive, n)}" for drive in range(7) for n, split in enumerate(splits)],
    )
    assert import_dataset(export.root, output, split="by-recording").frames == {
        "train": 15,
        "val": 3,
        "test": 3,
    }
    recordings = [{frame.metadata.recording for frame in frames} for frames in load(output).splits.values()]
    assert (list(map(len, recordings)), len(set().union(*recordings))) == ([5, 1, 1], 7)
    if "GX" in name:
        assert "by-recording" in import_dataset(export.root, output, overwrite=True).notes[-1]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images_prepped_{}", "annotations_prepped_{}"),
        ("{}", "{}label"),
        ("{}images", "{}gt"),
        ("{}_prepped_images", "{}_masks"),
        ("weeds_{}/images", "weeds_{}/masks"),
        ("images/{}_v2", "labels/{}_v2"),
    ],
)
def test_split_words_in_longer_directory_names(export, output, image, mask):
    for class_id, split in enumerate(["training", "validation", "test"], 1):
        export.write_image(f"{image.format(split)}/a.jpg")
        export.write_mask(f"{mask.format(split)}/a.png", right=class_id)
    assert import_dataset(export.root, output).skipped == {}
    assert [frames[0].mask().max() for frames in load(output).splits.values()] == [1, 2, 3]


def test_split_word_without_a_sibling_split_is_not_a_split(export, output, read_splits):
    write_source(export, "masks", ["test_drive/a", "test_drive/b", "day1/c"])
    import_dataset(export.root, output)
    assert "test" not in read_splits(output).values()


def test_split_words_in_longer_list_names(export, output, read_splits):
    write_source(export, "masks", "abcd")
    for name, content in (("val_north", "a"), ("test_north", "b"), ("train_north", "c\nd")):
        export.write_text(f"{name}.txt", content)
    import_dataset(export.root, output)
    assert read_splits(output) == EXPECTED
