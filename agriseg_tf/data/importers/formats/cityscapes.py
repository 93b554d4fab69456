"""Cityscapes: `*_gtFine_labelIds.png` or `*_labelTrainIds.png` masks of `*_leftImg8bit.png` images."""

import re

from agriseg_tf.classes.colors import parse_color
from agriseg_tf.data.importers.annotations import AnnotatedImage, ParsedDataset, SourceClass, pair_with_images
from agriseg_tf.data.importers.file_index import FileIndex
from agriseg_tf.data.importers.mask_files import parse_mask_dataset

_MASK_STEM = re.compile("(?P<frame>.+)_gt(?P<quality>Fine|Coarse)_label(?P<train>Train)?Ids")

# In label id order. The 19 classes that the benchmark scores have a colour, and the others are void by default.
_COLOR_BY_NAME = {
    "unlabeled": None,
    "ego vehicle": None,
    "rectification border": None,
    "out of roi": None,
    "static": None,
    "dynamic": None,
    "ground": None,
    "road": "#804080",
    "sidewalk": "#f423e8",
    "parking": None,
    "rail track": None,
    "building": "#464646",
    "wall": "#66669c",
    "fence": "#be9999",
    "guard rail": None,
    "bridge": None,
    "tunnel": None,
    "pole": "#999999",
    "polegroup": None,
    "traffic light": "#faaa1e",
    "traffic sign": "#dcdc00",
    "vegetation": "#6b8e23",
    "terrain": "#98fb98",
    "sky": "#4682b4",
    "person": "#dc143c",
    "rider": "#ff0000",
    "car": "#00008e",
    "truck": "#000046",
    "bus": "#003c64",
    "caravan": None,
    "trailer": None,
    "train": "#005064",
    "motorcycle": "#0000e6",
    "bicycle": "#770b20",
}


def detect_format(index: FileIndex) -> bool:
    """Return whether any file has a Cityscapes mask name."""
    return any(_MASK_STEM.fullmatch(path.stem) for path in index.raster_files)


def parse_dataset(index: FileIndex, classes: list[SourceClass] | None = None) -> ParsedDataset:
    """Parse the most informative mask of each frame. `classes` replaces the Cityscapes classes."""
    paths = index.masks if index.mask_directory else index.raster_files
    matches = [(path, match) for path in paths if (match := _MASK_STEM.fullmatch(path.stem))]
    # Prefer label ids to training ids, and fine masks to coarse ones.
    matches.sort(key=lambda pair: (bool(pair[1]["train"]), pair[1]["quality"] == "Coarse"))
    items, variant_by_frame = [], dict[str, tuple[str, ...]]()
    for path, match in matches:
        if variant_by_frame.setdefault(match["frame"], match.groups()) == match.groups():
            items.append(AnnotatedImage(path, [f"{match['frame']}_leftImg8bit", match["frame"]]))
    items = pair_with_images(index, items, check_conflicts=False)

    all_classes = [
        SourceClass(name, label_id, parse_color(color) if color else None)
        for label_id, (name, color) in enumerate(_COLOR_BY_NAME.items())
    ]
    train_id_items = [item for item in items if item.annotation_path.stem.endswith("TrainIds")]
    label_id_items = [item for item in items if not item.annotation_path.stem.endswith("TrainIds")]
    scored_classes = [
        entry._replace(id=entry.id if label_id_items else train_id, values=(train_id,))
        for train_id, entry in enumerate(entry for entry in all_classes if entry.color)
    ]
    dataset = parse_mask_dataset(index, label_id_items, classes, default_classes=all_classes)
    train_id_dataset = parse_mask_dataset(
        index, train_id_items, classes, default_classes=[*scored_classes, SourceClass("void", 255)]
    )
    if dataset.classes == all_classes:
        dataset.ignored_names = frozenset(name for name, color in _COLOR_BY_NAME.items() if not color)
    dataset.items += train_id_dataset.items
    dataset.classes += train_id_dataset.classes
    return dataset
