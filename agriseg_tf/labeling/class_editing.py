"""The classes page: choose a preset, and add, rename, merge and remove classes.

No mask is rewritten. Masks store ids, so a merge gives several ids one name, and a removal names an id "void".
"""

import itertools
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from agriseg_tf.classes import FARM, ROLES, VOID, ClassEntry, ClassSet, assign_colors
from agriseg_tf.classes.colors import format_hex_color
from agriseg_tf.data.masks import count_values, read_mask
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.io.csv_tables import normalize_text
from agriseg_tf.labeling.annotation_store import AnnotationStore
from agriseg_tf.labeling.class_file import add_void_entry, validate_class_names
from agriseg_tf.labeling.original_masks import find_original_mask
from agriseg_tf.mapping import find_name, get_mapped_name
from agriseg_tf.teaching.starting_model import StartingModel, list_bundled_classes

_PAPER_PRESET = "paper"


class EditedClass(msgspec.Struct):
    """A class of the new list.

    Attributes:
        sources: The classes of the base list whose pixels it takes. The first one provides its id and color.
    """

    name: str
    role: str | None = None
    sources: list[str] = []


class ClassListChange(msgspec.Struct):
    """A new class list, relative to a base list. Base classes that are no class's source are removed.

    Attributes:
        preset: The name of the base list, or None for the dataset's current classes.
        model: The name of the bundled starting model, or None for none.
        voided: The removed classes whose labeled pixels the user agreed to turn into void.
    """

    classes: list[EditedClass]
    preset: str | None = None
    model: str | None = None
    voided: list[str] = []

    @property
    def new_names(self) -> dict[str, str]:
        """The new name of each base class that is kept or merged."""
        return {source: normalize_text(edited.name) for edited in self.classes for source in edited.sources}


def describe_classes(classes: ClassSet) -> list[dict[str, Any]]:
    """Return each class as JSON for the pages. `ids` has all of its ids, of which `id` is the first."""
    return [
        {
            "id": class_id,
            "ids": [entry.id for entry in classes.entries if entry.name == name],
            "name": name,
            "color": format_hex_color(color),
            "role": role,
        }
        for class_id, name, color, role in zip(
            classes.ids, classes.names, classes.colors, classes.roles, strict=True
        )
    ]


def describe_class_settings(store: AnnotationStore) -> dict[str, Any]:
    """Return the JSON for the classes page: the classes of `store` with their pixel counts, and the choices."""
    bundled_classes = list_bundled_classes()
    classes = describe_classes(store.classes) if store.has_classes else []
    for description, pixel_count in zip(classes, _count_pixels(store, skip_errors=True), strict=False):
        description["pixelCount"] = int(pixel_count)
    return {
        "version": store.version,
        "classes": classes,
        "hasLabels": store.has_masks,
        "model": store.starting_model and store.starting_model.name,
        "models": list(bundled_classes),
        "roles": ROLES,
        "presets": [
            {
                "preset": name,
                "classes": describe_classes(preset),
                "model": name if name in bundled_classes else None,
            }
            for name, preset in _list_presets().items()
        ],
    }


def apply_class_change(store: AnnotationStore, change: ClassListChange) -> None:
    """Write a changed class list and starting model.

    Args:
        store: The dataset. Its `reload_classes` must be called afterwards.
        change: The change.

    Raises:
        UsageError: If a name, preset or model is invalid, or if a removed class has labeled pixels and is not in
            `change.voided`. Nothing is written in that case.
        DataError: If a role is invalid, or a class is removed while a mask is unreadable.
    """
    if not change.classes:
        raise UsageError("The class list is empty. Add a class, or choose a preset.")
    validate_class_names(edited.name for edited in change.classes)
    base = _get_base_classes(store, change.preset)
    base_names = base.names if base else ()
    sources = [source for edited in change.classes for source in edited.sources]
    if len(set(sources)) < len(sources) or not set(sources) <= set(base_names):
        raise UsageError(f"`sources` must be distinct classes among {list(base_names)}. Received {sources}.")
    removed_names = [name for name in base_names if name not in sources]
    voided_names = (
        _select_voided_classes(store, removed_names, change.voided) if change.preset is None else []
    )
    classes = _build_class_set(base, change, voided_names)
    store.write_classes(classes, _build_starting_model(store, change, base_names, classes))


def _list_presets() -> dict[str, ClassSet]:
    return list_bundled_classes() | {_PAPER_PRESET: FARM}


def _get_base_classes(store: AnnotationStore, preset: str | None) -> ClassSet | None:
    if preset is None:
        return store.classes if store.has_classes else None
    if store.has_masks:
        raise UsageError(
            f"{store.root} has masks, so a preset cannot replace its classes. Edit them instead."
        )
    if preset not in (presets := _list_presets()):
        raise UsageError(f"`preset` must be one of {', '.join(presets)}. Received {preset!r:.50}.")
    return presets[preset]


def _count_pixels(
    store: AnnotationStore, *, skip_errors: bool = False, in_backups: bool = False
) -> np.ndarray:
    """Count the pixels of each class index in the masks, or in the backups that Revert restores."""
    counts = np.zeros(VOID + 1, np.int64)
    for frame in store.frames.values():
        path = find_original_mask(store.root, frame) if in_backups else frame.mask_path
        try:
            if path and path.exists():
                counts += count_values(read_mask(path, store.classes))
        except DataError:
            if not skip_errors:
                raise
    return counts


def _select_voided_classes(
    store: AnnotationStore, removed_names: list[str], confirmed_names: list[str]
) -> list[str]:
    """Return the removed classes whose ids occur in a mask or a backup, and must therefore stay listed as void."""
    if not removed_names:
        return []
    counts = dict(zip(store.classes.names, _count_pixels(store), strict=False))
    for name in removed_names:
        if counts[name] and name not in confirmed_names:
            raise UsageError(
                f"The class '{name}' labels {counts[name]:,} pixels. Reload this page, and merge it into another "
                "class or make its pixels void."
            )
    backup_counts = _count_pixels(store, skip_errors=True, in_backups=True)
    return [name for name in removed_names if counts[name] or backup_counts[store.classes.names.index(name)]]


def _build_class_set(base: ClassSet | None, change: ClassListChange, voided_names: list[str]) -> ClassSet:
    base_entries = add_void_entry(base).entries if base else ()
    used_ids = {VOID, *(entry.id for entry in base_entries)}
    free_ids = (class_id for class_id in itertools.count() if class_id not in used_ids)
    new_rows = [
        (next(free_ids), normalize_text(edited.name), None) for edited in change.classes if not edited.sources
    ]
    new_entries = iter(assign_colors(new_rows, [entry.color for entry in base_entries]))
    entries: list[ClassEntry] = []
    for edited in change.classes:
        members = [entry for source in edited.sources for entry in base_entries if entry.name == source]
        name = normalize_text(edited.name)
        entries += [entry._replace(name=name, role=edited.role) for entry in members or [next(new_entries)]]
    # The existing void entries come first, because new void pixels get the id of the first one.
    entries += [entry for entry in base_entries if entry.name.lower() == "void"]
    entries += [
        entry._replace(name="void", role=None) for entry in base_entries if entry.name in voided_names
    ]
    return add_void_entry(ClassSet(entries))


def _build_starting_model(
    store: AnnotationStore, change: ClassListChange, base_names: tuple[str, ...], classes: ClassSet
) -> StartingModel | None:
    if change.model is None:
        return None
    bundled_classes = list_bundled_classes()
    if change.model not in bundled_classes:
        raise UsageError(
            f"`model` must be one of {', '.join(bundled_classes)}. Received {change.model!r:.50}."
        )
    current = store.starting_model
    mapping = current.mapping if current and current.name == change.model and change.preset is None else {}
    model_names = bundled_classes[change.model].names
    model = StartingModel(change.model, update_mapping(mapping, model_names, base_names, change.new_names))
    if not model.match_classes(classes).matrix.any():
        raise UsageError(
            f"None of the classes of '{change.model}' ({', '.join(model_names)}) is in this list. "
            "Use some of those names, or start from no model."
        )
    return model


def update_mapping(
    mapping: Mapping[str, str],
    model_names: tuple[str, ...],
    previous_names: tuple[str, ...],
    new_names: Mapping[str, str],
) -> dict[str, str]:
    """Update a model's class mapping after dataset classes were renamed or merged.

    Args:
        mapping: The dataset class of each model class that does not match by name.
        model_names: The model's classes.
        previous_names: The dataset's classes before the change.
        new_names: The new name of each of `previous_names` that was kept.

    Returns:
        A mapping under which each model class keeps its dataset class.
    """
    updated = dict(mapping)
    for model_name in model_names:
        previous_name = find_name(get_mapped_name(model_name, mapping), previous_names)
        if previous_name is not None and new_names.get(previous_name, previous_name) != previous_name:
            updated[find_name(model_name, mapping) or model_name] = new_names[previous_name]
    return updated
