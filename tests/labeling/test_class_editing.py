import numpy as np
import pytest

from agriseg_tf import data
from agriseg_tf.classes import FARM, VOID, ClassSet
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.labeling import AnnotationStore
from agriseg_tf.labeling.annotation_store import UNLABELED
from agriseg_tf.labeling.class_editing import ClassListChange, EditedClass, apply_class_change, update_mapping


def apply_change(store, sources_by_name, **options):
    classes = [EditedClass(name, sources=sources) for name, sources in sources_by_name.items()]
    apply_class_change(store, ClassListChange(classes, **options))
    store.reload_classes()


def test_random_changes_keep_every_pixel_and_every_backup(root):
    rng, names = np.random.default_rng(0), [f"class {index}" for index in range(12)]
    original = rng.integers(0, 10, (120, 160), np.uint8)
    data.write_mask(root / "masks/drive_0.png", original, ClassSet.from_names(names))
    store = AnnotationStore(root, ClassSet.from_names(names))
    frame = store.find_frame("drive_0")
    # Class 9 now occurs only in the backup, and classes 10 and 11 nowhere.
    store.write_labels(frame, labels := np.where(original == 9, np.uint8(UNLABELED), original))
    for step in range(6):
        previous_names = store.classes.names
        targets = rng.integers(-1, 6, len(previous_names))
        sources_by_name = {
            f"step {step} class {target}": [
                previous_names[index] for index in np.flatnonzero(targets == target)
            ]
            for target in range(6)
        }
        apply_change(store, sources_by_name, voided=list(previous_names))
        table = np.arange(256, dtype=np.uint8)
        table[: len(targets)] = np.where(targets < 0, VOID, targets)
        labels, original = table[labels], table[original]
        reopened = AnnotationStore(root)
        np.testing.assert_array_equal(reopened.read_labels(reopened.find_frame("drive_0")), labels)
        np.testing.assert_array_equal(store.read_original_labels(frame), original)
        labels[step] = step
        store.write_labels(frame, labels)


def test_class_file_keeps_its_delimiter_title_and_other_columns(root):
    path = root / "classes.csv"
    path.write_text('Field 7\nID;Name;Note\n1;soil;"dry; brown"\n2;weed;\n3;maize;=A1\n')
    change = ClassListChange([EditedClass("=crop", "crop", ["maize"]), EditedClass("soil", None, ["soil"])])
    apply_class_change(AnnotationStore(root), change)
    assert (
        path.read_text()
        == "Field 7\nID;Name;Note;role\n3;'=crop;'=A1;crop\n1;soil;\"dry; brown\";\n255;void;;\n"
    )
    assert ClassSet.read(path).names == ("=crop", "soil")


@pytest.mark.parametrize(
    ("sources_by_name", "options", "message"),
    [
        ({"sky": ["sky"]}, {"voided": ["crop"]}, "'<b>soil</b>' labels 4,800 pixels"),
        ({" ": ["sky"]}, {}, "needs a name"),
        ({"Void": ["sky"]}, {}, "reserved"),
        ({"a": ["sky"], "b": ["sky"]}, {}, "distinct classes"),
        ({"a": ["absent"]}, {}, "distinct classes"),
        ({"a": []}, {"preset": "paper"}, "has masks"),
        ({"a": ["sky", "crop", "<b>soil</b>"]}, {"model": "../run"}, "`model` must be one of"),
    ],
)
def test_invalid_change_writes_nothing(root, classes, ground_truth, sources_by_name, options, message):
    store = AnnotationStore(root, classes)
    store.write_labels(store.find_frame("drive_0"), ground_truth)
    content = (root / "classes.csv").read_bytes()
    with pytest.raises(UsageError, match=message):
        apply_change(store, sources_by_name, **options)
    assert (root / "classes.csv").read_bytes() == content


def test_no_class_is_removed_while_a_mask_is_unreadable(root, classes):
    (root / "masks").mkdir()
    (root / "masks/drive_0.png").write_bytes(b"truncated")
    with pytest.raises(DataError, match=r"drive_0\.png"):
        apply_change(AnnotationStore(root, classes), {"sky": ["sky"]})


def test_preset_keeps_its_ids_and_has_no_starting_model_unless_chosen(root):
    store = AnnotationStore(root)
    apply_change(store, {name: [name] for name in FARM.names[2:5]}, preset="paper")
    assert (store.classes.names, store.classes.ids) == (FARM.names[2:5], FARM.ids[2:5])
    assert AnnotationStore(root).starting_model is None
    with pytest.raises(UsageError, match="None of the classes of 'farm'"):
        apply_change(store, {"Boden": []}, model="farm")


def test_mapping_follows_renames_merges_and_swapped_names():
    new_names = {"Sky": "plant", "plant": "Sky", "soil": "soil", "rock": "soil"}
    mapping = update_mapping(
        {"Tree": "plant"}, ("sky", "tree", "soil", "rock", "car"), tuple(new_names), new_names
    )
    assert mapping == {"sky": "plant", "Tree": "Sky", "rock": "soil"}
