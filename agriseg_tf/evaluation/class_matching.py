"""The classes on which a dataset and one or two models can be compared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from agriseg_tf.classes import VOID, ClassEntry, ClassSet
from agriseg_tf.classes.colors import Color, choose_colors
from agriseg_tf.data import Dataset, Frame
from agriseg_tf.errors import DataError
from agriseg_tf.io.input_tracker import format_truncated_list
from agriseg_tf.mapping import (
    MappingLike,
    find_name,
    find_unused_entries,
    get_mapped_name,
    join,
    read_mapping,
    transfer_roles,
)

#: The class of predictions that match no scored class. It is in no mask, so predicting it is always an error.
NO_MATCH = "(no match)"


@dataclass(frozen=True)
class ClassMatch:
    """The scored classes, and the conversions to them.

    Attributes:
        classes: The classes that the dataset and every model have, followed by `NO_MATCH` if it is needed.
        mask_lookup_table: The scored index of each dataset index, (256,).
        label_lookup_tables: The same for each model.
        dataset_names: The dataset's name for each scored class that does not merge several of its classes.
        warnings: Sentences that name the unmatched classes.
    """

    classes: ClassSet
    mask_lookup_table: np.ndarray
    label_lookup_tables: list[np.ndarray]
    dataset_names: dict[str, str]
    warnings: list[str]

    def remap_frame(self, frame: Frame) -> Frame:
        """Return `frame` with its mask converted to the scored classes."""
        counts = np.bincount(self.mask_lookup_table, frame.pixel_counts, 256).astype(frame.pixel_counts.dtype)
        return replace(frame, mask=lambda: self.mask_lookup_table.take(frame.mask()), pixel_counts=counts)


def match_classes(
    data: Dataset, models: Mapping[str, Sequence[str]], mapping: MappingLike | None
) -> ClassMatch:
    """Rename the classes of the dataset and of each model by `mapping`, and keep those that they all have.

    Args:
        data: The dataset.
        models: Each model's class names, keyed by the phrase that refers to the model in warnings.
        mapping: A dict or a CSV file of source,group.

    Returns:
        The scored classes and their lookup tables.

    Raises:
        DataError: If no class is common to all, or `mapping` is invalid.
    """
    groups, names = read_mapping(mapping), data.classes.names
    colors: dict[str, Color] = {}
    for name, color in zip(names, data.classes.colors.tolist(), strict=True):
        if (group := get_mapped_name(name, groups)).lower() != "void":
            colors.setdefault(group if group == name else find_name(group, names) or group, color)
    missing_names = {
        name
        for model_names in models.values()
        for name in join(model_names, list(colors), groups).unmatched_targets
    }
    common_names = [name for name in colors if name not in missing_names]
    if not common_names:
        class_lists = {str(data.root or "the dataset"): names, **models}
        listing = "; ".join(
            f"{owner} has {format_truncated_list(items, 20)}" for owner, items in class_lists.items()
        )
        raise DataError(
            f"No class can be scored: {listing}. Match them with `mapping`, a CSV file of source,group, "
            "or fine-tune the model on this dataset."
        )

    mask_mapping, warnings = join(names, common_names, groups), []
    if mask_mapping.unmatched_sources:
        warnings.append(
            f"Not scored, because {' or '.join(models)} has no such class: "
            f"{', '.join(mask_mapping.unmatched_sources)}. `mapping` matches classes whose names differ."
        )
    label_lookup_tables, needs_no_match = [], False
    for owner, model_names in models.items():
        label_mapping = join(model_names, common_names, groups)
        if label_mapping.unmatched_sources:
            warnings.append(
                f"These classes of {owner} match no scored class, so predicting them on a labelled pixel is an "
                f"error: {', '.join(label_mapping.unmatched_sources)}."
            )
        is_unmatched = label_mapping.lookup_table == VOID
        needs_no_match |= bool(is_unmatched[: len(model_names)].any())
        label_lookup_tables.append(
            np.where(is_unmatched, np.uint8(len(common_names)), label_mapping.lookup_table)
        )
    all_names = [*names, *(name for model_names in models.values() for name in model_names)]
    if unused_entries := find_unused_entries(groups, all_names):
        warnings.append(
            f"The mapping names classes that no model or dataset has: {', '.join(unused_entries)}."
        )

    entries = [ClassEntry(index, name, colors[name]) for index, name in enumerate(common_names)]
    if needs_no_match:
        (color,) = choose_colors([NO_MATCH], [entry.color for entry in entries])
        entries.append(ClassEntry(len(entries), NO_MATCH, color))
    classes = ClassSet(entries)
    classes = data.classes if classes.names == names else transfer_roles(data.classes, classes, groups)
    members = {
        name: np.flatnonzero(mask_mapping.lookup_table == index) for index, name in enumerate(common_names)
    }
    dataset_names = {name: names[indices[0]] for name, indices in members.items() if len(indices) == 1}
    return ClassMatch(classes, mask_mapping.lookup_table, label_lookup_tables, dataset_names, warnings)
