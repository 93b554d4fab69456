import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from agriseg_cli.main import main
from agriseg_tf.classes import VOID, ClassSet
from agriseg_tf.data import Dataset, load, sparse_masks, write_image, write_mask
from agriseg_tf.data.masks import write_ids
from agriseg_tf.data.splits import split_held_out
from agriseg_tf.errors import DataError, UsageError

CLASSES = ClassSet.from_names(["soil", "crop"])
DENSE_MASK = np.tri(10, 10, dtype=np.uint8)


def add_frames(directory, *stems, mask=DENSE_MASK):
    for stem in stems:
        write_image(
            directory / "images" / f"{stem}.png",
            np.random.default_rng(list(stem.encode())).integers(0, 256, (10, 10, 3), np.uint8),
            durable=False,
        )
        if mask is not None:
            write_mask(directory / "masks" / f"{stem}.png", mask, CLASSES, durable=False)


def list_drive_stems(number, seconds):
    return [f"GH01{number:04}_{1000 * second:08}" for second in seconds]


def get_stems(frames):
    return [Path(frame.name).stem for frame in frames]


def test_saved_dataset_round_trips_despite_junk_files(scenes, scenes_directory):
    for junk_name in (".DS_Store", "._train_0000.png", "Thumbs.db"):
        (scenes_directory / "train/images" / junk_name).write_bytes(b"junk")
    data = load(scenes_directory)
    for split, frames in scenes.splits.items():
        assert [(f.image_key, f.mask_key) for f in data.frames(split)] == [
            (f.image_key, f.mask_key) for f in frames
        ]
    pixels = np.bincount(np.ravel([frame.mask() for frame in scenes.frames("train")]))
    np.testing.assert_allclose(data.class_frequencies(), pixels / pixels.sum())


def test_all_errors_are_reported_together(scenes_directory):
    images, masks = scenes_directory / "train/images", scenes_directory / "train/masks"
    (masks / "train_0000.png").unlink()
    Image.new("L", (5, 5)).save(masks / "train_0001.png")
    (images / "train_0002.png").write_bytes((images / "train_0002.png").read_bytes()[:200])
    shutil.copy(images / "train_0003.png", images / "train_0003.jpg")
    shutil.copy(images / "train_0004.png", scenes_directory / "test/images/test_0000.png")
    with pytest.raises(DataError, match="5 errors") as raised:
        load(scenes_directory)
    for part in (
        "train_0000.png has no mask",
        "its mask is 5x5",
        "truncated",
        "share a stem",
        "test_0000.png are the same",
    ):
        assert part in str(raised.value)


def test_duplicates_within_a_split_are_a_warning(scenes_directory):
    shutil.copy(
        scenes_directory / "train/images/train_0000.png", scenes_directory / "train/images/train_0001.png"
    )
    assert any("same image" in note for note in load(scenes_directory).notes)


def test_without_splits_a_block_of_frames_is_held_out(scenes_directory):
    shutil.copy(scenes_directory / "classes.csv", scenes_directory / "train")
    data = load(scenes_directory / "train")
    assert [frame.name[-8:] for frame in data.frames("val")] == ["0006.png"]
    assert len(data.frames("train")) == 6


def test_fallback_val_is_stable_as_the_dataset_grows(tmp_path):
    CLASSES.write(tmp_path / "classes.csv")
    add_frames(
        tmp_path,
        *list_drive_stems(1, range(6)),
        *list_drive_stems(2, range(4)),
        *list_drive_stems(3, range(2)),
    )
    assert main(["check", str(tmp_path)]) == 0 and not (tmp_path / "held_out.json").exists()
    assert get_stems(load(tmp_path).frames("val")) == list_drive_stems(3, range(2))
    add_frames(tmp_path, *list_drive_stems(4, range(15)))
    assert get_stems(load(tmp_path).frames("val")) == list_drive_stems(3, range(2))
    add_frames(tmp_path, *list_drive_stems(3, [7]), *list_drive_stems(2, [7]))
    assert get_stems(load(tmp_path).frames("val")) == list_drive_stems(3, [0, 1, 7])


def test_held_out_segment_does_not_expand_to_its_recording(tmp_path):
    CLASSES.write(tmp_path / "classes.csv")
    add_frames(tmp_path, *list_drive_stems(1, range(7)))
    assert get_stems(load(tmp_path).frames("val")) == list_drive_stems(1, [6])
    add_frames(tmp_path, *list_drive_stems(2, range(3)))
    assert get_stems(load(tmp_path).frames("val")) == list_drive_stems(1, [6])


def test_val_is_chosen_among_very_many_recordings():
    assert split_held_out(range(20_000), list(map(str, range(20_000))))[1] == list(range(17_000, 20_000))


def test_split_aliases_are_recognised_and_unused_files_are_reported(tmp_path):
    CLASSES.write(tmp_path / "classes.csv")
    for directory in ("Train", "valid", "TEST", "test_2023"):
        add_frames(tmp_path / directory, directory)
    (tmp_path / "Train/images/drive.mp4").touch()
    data = load(tmp_path)
    assert [get_stems(frames) for frames in data.splits.values()] == [["Train"], ["valid"], ["TEST"]]
    assert len(data.notes) == 2 and "drive.mp4" in data.notes[0] and "test_2023" in data.notes[1]
    add_frames(tmp_path / "val", "another")
    with pytest.raises(DataError, match="could both be val"):
        load(tmp_path)


def list_unlabelled_counts(data):
    return [(frame.coverage, frame.get_unlabelled_pixels().sum()) for frame in data.frames("train")]


def write_record(path, ids, unlabelled):
    record = sparse_masks.encode_unlabelled_record(unlabelled)
    write_ids(path, ids, CLASSES, chunks={sparse_masks.UNLABELLED_CHUNK: record})


def test_only_a_record_or_fill_void_makes_void_unlabelled_whatever_its_fraction(tmp_path):
    CLASSES.write(tmp_path / "classes.csv")
    point, half = np.full((10, 10), VOID, np.uint8), np.where(DENSE_MASK, np.uint8(VOID), DENSE_MASK)
    point[2, 3] = 1
    for stem, mask in {"a": point, "b": half, "c": point, "d": half, "e": point}.items():
        add_frames(tmp_path / "train", stem, mask=mask)
    add_frames(tmp_path / "val", "f", mask=half)
    write_record(tmp_path / "train/masks/c.png", point, point == VOID)
    write_record(tmp_path / "train/masks/d.png", half, half == VOID)
    write_record(tmp_path / "train/masks/e.png", point, np.zeros_like(point, bool))

    expected = [("dense", 0), ("dense", 0), ("sparse", 99), ("sparse", 55), ("dense", 0)]
    assert list_unlabelled_counts(load(tmp_path)) == expected
    data = load(tmp_path, fill_void=True)
    assert list_unlabelled_counts(data) == [("sparse", count) for count in (99, 55, 99, 55, 99)]
    assert data.frames("val")[0].coverage == "dense"


def test_sidecar_of_version_1_records_unlabelled_pixels_and_save_preserves_them(tmp_path):
    CLASSES.write(tmp_path / "a/classes.csv")
    ids, unlabelled = np.full((10, 10), VOID, np.uint8), DENSE_MASK == 1
    ids[0, 5] = 1
    add_frames(tmp_path / "a", "a", mask=ids)
    (tmp_path / "a/.labelling/v1/unlabelled").mkdir(parents=True)
    Image.fromarray(unlabelled).save(tmp_path / "a/.labelling/v1/unlabelled/a.png")
    load(tmp_path / "a").save(tmp_path / "b")
    for name in "ab":
        np.testing.assert_array_equal(
            load(tmp_path / name).frames("train")[0].get_unlabelled_pixels(), unlabelled
        )


@pytest.mark.parametrize(
    ("shape", "is_suggested"), [("points", True), ("scribbles", True), ("objects", False)]
)
def test_check_suggests_fill_void_for_points_and_scribbles_only(tmp_path, capsys, shape, is_suggested):
    mask = np.full((120, 160), VOID, np.uint8)
    for label, (row, column) in enumerate([(20, 20), (80, 90)]):
        height, width = {"points": (3, 3), "scribbles": (7, 60), "objects": (14, 14)}[shape]
        mask[row : row + height, column : column + width] = label
    Dataset.from_arrays(CLASSES, train=([np.zeros((120, 160, 3), np.uint8)], [mask])).save(tmp_path)
    assert main(["check", str(tmp_path)]) == 0
    assert ("--fill-void" in capsys.readouterr().out) == is_suggested


def test_masks_are_optional_with_a_teacher_and_val_recordings_are_excluded(tmp_path):
    root = tmp_path / "frames"
    add_frames(root, *list_drive_stems(1, range(3)), *list_drive_stems(2, range(2)), mask=None)
    data = load(root, classes=CLASSES)
    assert (data.classes, data.splits, len(data.unlabelled_frames)) == (CLASSES, {}, 5)
    assert data.unlabelled_frames[0].coverage == "absent" and (data.unlabelled_frames[0].mask() == VOID).all()

    CLASSES.write(root / "classes.csv")
    add_frames(root, *list_drive_stems(1, [0]), *list_drive_stems(2, [0]))
    with pytest.raises(DataError, match="3 errors"):
        load(root)
    load(root, classes=CLASSES).save(tmp_path / "saved")
    assert get_stems(load(tmp_path / "saved").unlabelled_frames) == list_drive_stems(1, [1, 2])


def test_class_list_that_the_teacher_replaces_is_reported(tmp_path):
    write_image(tmp_path / "images/a.png", np.zeros((8, 8, 3), np.uint8))
    assert not load(tmp_path, classes=CLASSES).notes
    CLASSES.write(tmp_path / "classes.csv")
    assert not load(tmp_path, classes=CLASSES).notes
    for classes in (ClassSet.from_names(["weed"]), CLASSES.with_roles({CLASSES.names[0]: "living"})):
        classes.write(tmp_path / "classes.csv")
        data = load(tmp_path, classes=CLASSES)
        assert data.classes == CLASSES and "classes.csv is not used" in data.notes[0]


def test_save_replaces_only_what_it_wrote(scenes, scenes_directory):
    with pytest.raises(UsageError, match="source directory"):
        load(scenes_directory).save(scenes_directory, overwrite=True)
    (scenes_directory / "notes.txt").write_text("mine")
    scenes.save(scenes_directory, overwrite=True)
    (scenes_directory / "train/train.py").write_text("mine")
    with pytest.raises(UsageError, match=r"train\.py, which it did not write"):
        scenes.save(scenes_directory, overwrite=True)
    assert (scenes_directory / "notes.txt").exists() and (scenes_directory / "train/train.py").exists()


def test_one_class_and_an_unlisted_255_is_ambiguous(tmp_path):
    (tmp_path / "classes.csv").write_text("id,name\n0,soil\n1,weed\n")
    for kind, pixels in (("images", [[5, 6]]), ("masks", [[0, 255]])):
        (tmp_path / kind).mkdir()
        Image.fromarray(np.array(pixels, np.uint8)).save(tmp_path / kind / "a.png")
    with pytest.raises(DataError, match="void or a second class"):
        load(tmp_path)


@pytest.mark.parametrize(("name", "classes", "train"), [("camvid", 11, 367), ("msrc21", 21, 273)])
def test_public_datasets_load(real_data, name, classes, train):
    data = load(real_data / name)
    assert (len(data.classes), len(data.frames("train"))) == (classes, train)
    assert data.class_frequencies().min() > 0
