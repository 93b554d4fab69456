import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from agriseg_tf import data
from agriseg_tf.classes import FARM, VOID, ClassEntry, ClassSet
from agriseg_tf.data import sparse_masks
from agriseg_tf.data.masks import write_ids
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.labeling import AnnotationStore
from agriseg_tf.labeling.annotation_store import UNLABELED
from agriseg_tf.labeling.original_masks import get_revert_target
from agriseg_tf.teaching.starting_model import StartingModel

STORED = Path(__file__).parents[1] / "stored"


def read_all_files(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def list_frames(store):
    return list(store.frames.values())


def test_opening_writes_nothing_and_assumes_no_classes(root):
    files = read_all_files(root)
    store = AnnotationStore(root)
    assert not store.has_classes
    assert np.all(store.read_labels(list_frames(store)[0]) == UNLABELED)
    assert AnnotationStore(root, default_classes=FARM).classes.names == FARM.names
    assert read_all_files(root) == files


def test_partly_labeled_directory_is_a_dataset_of_its_labeled_frames(root, classes, ground_truth):
    store = AnnotationStore(root, classes)
    store.write_labels(list_frames(store)[1], np.where(ground_truth == 0, ground_truth, UNLABELED))
    dataset = data.load(root)
    [frame] = dataset.frames("train")
    np.testing.assert_array_equal(frame.mask(), np.where(ground_truth == 0, 0, VOID))
    assert len(dataset.unlabelled_frames) == 2


def test_unindexed_missing_mask_remains_an_error(root, classes, ground_truth, make_image):
    store = AnnotationStore(root, classes)
    for frame in list_frames(store)[:2]:
        store.write_labels(frame, ground_truth)
    (root / "masks/drive_0.png").unlink()
    data.write_image(root / "images/stray.png", make_image(9))
    with pytest.raises(DataError, match=r"drive_0.png has no mask.*\s.*stray.png has no mask"):
        data.load(root)


def test_void_and_unlabeled_pixels_stay_distinct(root, classes, ground_truth):
    partial, finished = np.uint8([VOID, 1, UNLABELED])[ground_truth], np.uint8([VOID, 1, 2])[ground_truth]
    for labels, state in ((partial, "started"), (finished, "done"), (partial, "started")):
        store = AnnotationStore(root, classes)
        store.write_labels(list_frames(store)[0], labels)
        reopened = AnnotationStore(root)
        assert [frame.state for frame in list_frames(reopened)] == [state, "unlabeled", "unlabeled"]
        np.testing.assert_array_equal(reopened.read_labels(list_frames(reopened)[0]), labels)
        [dataset_frame] = data.load(root).frames("train")
        np.testing.assert_array_equal(dataset_frame.get_unlabelled_pixels(), labels == UNLABELED)


def test_erasing_every_label_deletes_the_mask(root, classes, ground_truth):
    store = AnnotationStore(root, classes)
    for frame in list_frames(store):
        store.write_labels(frame, ground_truth)
    store.write_labels(list_frames(store)[0], np.full_like(ground_truth, UNLABELED))
    assert not (root / "masks/drive_0.png").exists()
    assert sum(map(len, data.load(root).splits.values())) == 2


def test_loose_images_are_copied_and_not_moved(tmp_path, classes, ground_truth, make_image):
    root = tmp_path / "Fotos ü"
    for name in ("b10.JPG", "b2.png", "é.png", "._b2.png", "older/c.png"):
        data.write_image(root / name, make_image(len(name)))
    files = read_all_files(root)
    store = AnnotationStore(root, classes)
    store.write_labels(list_frames(store)[1], ground_truth)
    assert files.items() <= read_all_files(root).items()
    assert (root / "images/b10.JPG").read_bytes() == files[root / "b10.JPG"]
    assert len(data.load(root).frames("train")) == 1
    states = [(frame.name, frame.state) for frame in list_frames(AnnotationStore(root))]
    assert states == [("b2", "unlabeled"), ("b10", "done"), ("é", "unlabeled")]
    assert AnnotationStore(root).get_warnings() == [f"Not used: {root / 'older/c.png'}."]


def test_exif_orientation_is_applied(tmp_path, classes, ground_truth, make_image):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(make_image())).save(tmp_path / "rotated.jpg", exif=exif)
    store = AnnotationStore(tmp_path, classes)
    assert store.read_labels(list_frames(store)[0]).shape == ground_truth.shape


@pytest.mark.parametrize("suffix", [".png", ".bmp"])
def test_dataset_keeps_its_ids_splits_and_original_masks(tmp_path, ground_truth, make_image, suffix):
    entries = [
        ClassEntry(7, "sky", (1, 1, 9)),
        ClassEntry(20, "field", (0, 9, 0)),
        ClassEntry(30, "field", (9, 0, 0)),
    ]
    ClassSet(entries).write(tmp_path / "classes.csv")
    data.write_image(tmp_path / "legend.png", make_image())
    for seed, split in enumerate(("train", "val")):
        data.write_image(tmp_path / split / "images/a.png", make_image(seed))
        data.write_image(tmp_path / split / f"masks/a{suffix}", np.uint8([7, 20, 30])[ground_truth])
    files = read_all_files(tmp_path)
    store = AnnotationStore(tmp_path)
    assert [frame.name for frame in list_frames(store)] == ["train/a", "val/a"]
    for value in (0, 1):
        store.write_labels(list_frames(store)[1], np.full_like(ground_truth, value))
    np.testing.assert_array_equal(
        Image.open(tmp_path / "val/masks/a.png"), np.where(ground_truth == 2, 30, 20)
    )
    original_content = files.pop(tmp_path / f"val/masks/a{suffix}")
    assert (tmp_path / f".labelling/v1/originals/val/a{suffix}").read_bytes() == original_content
    assert files.items() <= read_all_files(tmp_path).items()
    assert np.all(data.load(tmp_path).frames("val")[0].mask() == 1)


def test_pixels_with_an_unchanged_class_keep_their_id(tmp_path, ground_truth, make_image):
    names = {7: "sky", 20: "field", 30: "field", 40: "void"}
    classes = ClassSet(ClassEntry(class_id, name, (class_id, 0, 0)) for class_id, name in names.items())
    classes.write(tmp_path / "classes.csv")
    ids = np.uint8([7, 20, 30])[ground_truth]
    ids[0, :2] = 40, 255
    data.write_image(tmp_path / "images/a.png", make_image())
    data.write_image(tmp_path / "masks/a.png", ids)
    store = AnnotationStore(tmp_path)
    [frame] = list_frames(store)
    labels, is_top = store.read_labels(frame), np.arange(len(ground_truth))[:, None] < 60
    for new_labels, expected_ids in ((np.where(is_top, 0, labels), np.where(is_top, 7, ids)), (labels, ids)):
        store.write_labels(frame, new_labels)
        np.testing.assert_array_equal(Image.open(frame.mask_path), expected_ids)


def test_external_mask_that_replaces_an_unfinished_one_is_finished_and_backed_up(root, classes, ground_truth):
    store, path = AnnotationStore(root, classes), root / "masks/drive_0.png"
    frame, external_contents = list_frames(store)[0], []
    nearly_all_void = np.full_like(ground_truth, VOID)
    nearly_all_void[5, 5] = 0
    for external_mask in (np.uint8([VOID, 1, 2])[ground_truth], nearly_all_void):
        data.write_mask(path, external_mask, store.classes)
        external_contents.append(path.read_bytes())
        np.testing.assert_array_equal(store.read_labels(frame), external_mask)
        assert frame.state == "done"
        store.write_labels(frame, np.where(ground_truth == 2, ground_truth, UNLABELED))
        np.testing.assert_array_equal(store.read_original_labels(frame), external_mask)
    assert sorted(read_all_files(root / ".labelling").values()) == sorted(external_contents)


def test_unfinished_frame_of_version_1_is_continued_or_replaced(tmp_path):
    for is_replaced in (False, True):
        store = AnnotationStore(shutil.copytree(STORED / "v1/labelling", tmp_path / str(is_replaced)))
        frame = list_frames(store)[1]
        labels = store.read_labels(frame)
        if is_replaced:
            labels[labels == UNLABELED], labels[-1] = 0, VOID
            data.write_mask(frame.mask_path, labels, store.classes)
        else:
            labels[-1] = 0
            store.write_labels(frame, labels)
        np.testing.assert_array_equal(store.read_labels(frame), labels)


def test_masks_of_version_2_are_read_and_a_finished_one_reverts_to_itself(tmp_path):
    store = AnnotationStore(shutil.copytree(STORED / "v2/labelling", tmp_path / "copy"))
    assert [frame.state for frame in list_frames(store)] == ["done", "started"]
    for frame, last_value, target in zip(
        list_frames(store), (VOID, UNLABELED), ("mask", "none"), strict=True
    ):
        expected = np.repeat([1, VOID, last_value], [1, 191, 384]).reshape(18, 32)
        np.testing.assert_array_equal(store.read_labels(frame), expected)
        for value in (0, 1):
            store.write_labels(frame, np.full((18, 32), value, np.uint8))
        assert get_revert_target(store.root, frame) == target


def test_stored_starting_model_and_revert_marker_are_read():
    store = AnnotationStore(STORED / "v1-starting-model")
    assert store.starting_model == StartingModel("farm", {"sky": "Himmel", "grass": "soil"})
    assert store.classes.names == ("Himmel", "soil")
    assert [get_revert_target(store.root, frame) for frame in list_frames(store)] == ["none"]


@pytest.mark.parametrize(("record", "message"), [(b"\x03", "format version 3"), (b"\x02junk", "record")])
def test_newer_or_corrupt_record_is_rejected_by_file_name(root, classes, ground_truth, record, message):
    write_ids(
        root / "masks/drive_0.png", ground_truth, classes, chunks={sparse_masks.UNLABELLED_CHUNK: record}
    )
    with pytest.raises(DataError, match=f"drive_0.png has.* {message}"):
        store = AnnotationStore(root, classes)
        store.read_labels(list_frames(store)[0])


def test_frame_is_found_by_name_or_path(tmp_path, make_image):
    for name in ("train/images/a.png", "val/images/a.png", "val/images/b.png"):
        data.write_image(tmp_path / name, make_image())
    store = AnnotationStore(tmp_path)
    for name in ("val/b", "b", "b.png", "val/images/b.png", tmp_path / "val/masks/b.png"):
        assert store.find_frame(name).name == "val/b"
    with pytest.raises(UsageError, match="train/a or val/a"):
        store.find_frame("a")
    with pytest.raises(UsageError, match="no frames named 'c'"):
        store.find_frame("c")


def test_interrupted_save_leaves_a_valid_dataset(root, classes, ground_truth, monkeypatch, tmp_path):
    store, snapshots, replace_path = AnnotationStore(root, classes), [], Path.replace
    store.write_labels(list_frames(store)[0], ground_truth)

    def snapshot_and_replace(path, target):
        snapshots.append(shutil.copytree(root, tmp_path / f"snapshot{len(snapshots)}"))
        return replace_path(path, target)

    unlabeled = np.full_like(ground_truth, UNLABELED)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", snapshot_and_replace)
        for labels in (np.where(ground_truth == 0, ground_truth, unlabeled), ground_truth, unlabeled):
            store.write_labels(list_frames(store)[1], labels)
    assert len(snapshots) > 3
    for snapshot in snapshots:
        data.load(snapshot)
        interrupted = AnnotationStore(snapshot)
        assert VOID not in interrupted.read_labels(list_frames(interrupted)[1])


def test_classes_are_never_replaced_or_guessed(root, classes, ground_truth):
    store = AnnotationStore(root, classes)
    store.write_labels(list_frames(store)[0], ground_truth)
    assert (
        AnnotationStore(root, classes).classes == AnnotationStore(root, None, FARM).classes == store.classes
    )
    with pytest.raises(UsageError, match="other classes"):
        AnnotationStore(root, FARM)
    (root / "classes.csv").unlink()
    with pytest.raises(UsageError, match="Pass `classes`"):
        AnnotationStore(root, default_classes=FARM)


def test_void_gets_another_id_if_255_is_a_class(root, ground_truth):
    store = AnnotationStore(
        root, ClassSet([ClassEntry(0, "soil", (9, 0, 0)), ClassEntry(255, "crop", (0, 9, 0))])
    )
    store.write_labels(list_frames(store)[0], np.uint8([UNLABELED, 1, 0])[ground_truth])
    np.testing.assert_array_equal(
        data.load(root).frames("train")[0].mask(), np.uint8([VOID, 1, 0])[ground_truth]
    )


def test_invalid_directories_are_rejected_with_the_cause(root, tmp_path, make_image):
    with pytest.raises(DataError, match="not a directory"):
        AnnotationStore(root / "absent")
    with pytest.raises(DataError, match="contains no images"):
        AnnotationStore(tmp_path)
    with pytest.raises(DataError, match="255 classes"):
        AnnotationStore(root, ClassSet.from_names([f"class {index}" for index in range(255)]))
    data.write_image(root / "images/drive_0.jpg", make_image())
    with pytest.raises(DataError, match="stem"):
        AnnotationStore(root)
