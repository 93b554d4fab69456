"""Build the dataset's class set from a source's classes, the user's mapping and the existing classes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import count

from agriseg_tf.classes import (
    FARM,
    MAX_CLASSES,
    MAX_ID,
    VOID,
    ClassEntry,
    ClassSet,
    assign_colors,
    merge_roles,
)
from agriseg_tf.data.importers.annotations import ParsedDataset, SourceClass
from agriseg_tf.errors import DataError
from agriseg_tf.mapping import find_name, find_unused_entries, get_mapped_name


def merge_classes(
    source: ParsedDataset, mapping: Mapping[str, str], unlabelled: str | None, existing: ClassSet | None
) -> tuple[ClassSet, dict[str | None, int]]:
    """Map a source's classes to the dataset's.

    Args:
        source: The parsed source. Warnings are appended to its `notes`.
        mapping: The target name of each source class that is renamed or merged.
        unlabelled: The class of uncovered pixels, if the user specified it.
        existing: The classes of the dataset to append to, which keep their indices.

    Returns:
        The class set, and the class index of each source name. The key None is for uncovered pixels, and is present
        only if `unlabelled` or the format defines their class.

    Raises:
        DataError: If there are no classes or too many, or a class name is empty.
    """
    source_classes = _collect_classes(source, mapping)
    known_names = [unlabelled or "", *(entry.name for entry in (*source.classes, *source_classes))]
    if unused_names := find_unused_entries(mapping, known_names):
        source.notes.append(f"The mapping names classes that the source lacks: {', '.join(unused_names)}.")
    # Names that differ only in case are one class, spelt as in the dataset, or else the mapping or the source.
    existing_names = existing.names if existing else ()
    spellings = {name.casefold(): name for name in reversed(("void", *existing_names, *mapping.values()))}

    def get_target_name(name: str) -> str:
        is_ignored = name in source.ignored_names and not find_name(name, mapping)
        name = "void" if is_ignored else get_mapped_name(name, mapping)
        return name if name in existing_names else spellings.setdefault(name.casefold(), name)

    targets = {entry.name: get_target_name(entry.name) for entry in source_classes}
    uncovered_name = unlabelled and get_target_name(unlabelled)
    if uncovered_name and source.background_name in targets:
        targets[source.background_name] = uncovered_name
    unmapped = [entry for entry in source_classes if targets[entry.name].casefold() == entry.name.casefold()]
    if respelt := {entry.name for entry in unmapped if entry.name != targets[entry.name] != "void"}:
        pairs = ", ".join(f"{name} with {targets[name]}" for name in sorted(respelt))
        source.notes.append(f"Merged class names that differ only in case: {pairs}.")

    new_classes = [entry._replace(name=targets[entry.name]) for entry in unmapped]
    if uncovered_name and uncovered_name not in {entry.name for entry in new_classes}:
        background_id = next(
            (entry.id for entry in source_classes if entry.name == source.background_name), None
        )
        new_classes.insert(0, SourceClass(uncovered_name, background_id))
    if mapping:
        used_names = {uncovered_name, *targets.values()}
        names = [name for name in map(get_target_name, mapping) if name in used_names]
        names += [entry.name for entry in new_classes]
        colors = {entry.name: entry.color for entry in reversed(new_classes)}
        colors |= {entry.name: entry.color for entry in FARM.entries}
        new_classes = [SourceClass(name, None, colors.get(name)) for name in names]
    # A 255 that the masks contain and their list lacks stays unlisted, so that `check` can report the ambiguity.
    has_shapes = not all(item.read_raster for item in source.items)
    has_void = bool(uncovered_name or "void" in targets.values() or has_shapes)
    classes = _extend_class_set(existing.entries if existing else (), new_classes, has_void and not existing)

    members = {
        name: target for name, target in targets.items() if name != source.background_name or not unlabelled
    }
    if unlabelled and uncovered_name:
        members.setdefault(unlabelled, uncovered_name)
    classes = _assign_roles(classes, _merge_source_roles(source.classes, members), existing, source.notes)

    index_by_name = {name: index for index, name in enumerate(classes.names)}
    class_indices: dict[str | None, int] = {"void": VOID}
    class_indices |= {name: index_by_name.get(target, VOID) for name, target in targets.items()}
    if uncovered_name or source.uncovered_name:
        class_indices[None] = index_by_name.get(uncovered_name or "void", VOID)
    return classes, class_indices


def _collect_classes(source: ParsedDataset, mapping: Mapping[str, str]) -> list[SourceClass]:
    """Return the declared and the used classes, except those that only boxes and points use."""
    shapes = [shape for item in source.items for shape in item.shapes]
    drawn_names = {shape.class_name for shape in shapes if shape.encode and not shape.is_box}
    if "" in drawn_names:
        image = next(
            item.image_path for item in source.items if any(not shape.class_name for shape in item.shapes)
        )
        raise DataError(f"A shape on {image} has an empty class name. Name the class, and export again.")
    undrawn_names = {shape.class_name for shape in shapes} - drawn_names
    classes = [entry for entry in source.classes if entry.name not in undrawn_names]
    if drawn_names and len({get_mapped_name(entry.name, mapping) for entry in classes}) > MAX_CLASSES:
        classes = [entry for entry in classes if entry.name in drawn_names]
    return classes + [SourceClass(name) for name in sorted(drawn_names - {entry.name for entry in classes})]


def _merge_source_roles(declared: Sequence[SourceClass], targets: Mapping[str, str]) -> dict[str, str | None]:
    """Return the most cautious role among the source classes of each target class."""
    role_by_name: dict[str, str] = {}
    for entry in declared:
        if entry.role is not None:
            role_by_name.setdefault(entry.name.casefold(), entry.role)
    member_roles = defaultdict(list)
    for name, target in targets.items():
        # A class that no list with roles mentions takes the role declared for its target.
        member_roles[target].append(
            role_by_name.get(name.casefold(), role_by_name.get(target.casefold())) or None
        )
    return {target: merge_roles(roles) for target, roles in member_roles.items()}


def _assign_roles(
    classes: ClassSet, source_roles: Mapping[str, str | None], existing: ClassSet | None, notes: list[str]
) -> ClassSet:
    """Apply `source_roles`. They never replace an existing role, or make a non-drivable class drivable."""
    existing_roles = (
        dict(zip(existing.names, existing.roles, strict=True)) if existing and any(existing.roles) else {}
    )
    new_roles = {}
    for name in classes.names:
        role, existing_role = source_roles.get(name), existing_roles.get(name)
        if not role or role == existing_role:
            continue
        if existing_role or (name in existing_roles and role == "drivable"):
            notes.append(
                f"Class '{name}' has the role '{role}' in the source, but keeps its role in the dataset "
                f"({existing_role or 'none'}). Edit classes.csv to change it."
            )
        else:
            new_roles[name] = role
    return classes.with_roles(new_roles)


def _extend_class_set(
    existing: Sequence[ClassEntry], classes: Iterable[SourceClass], list_void: bool
) -> ClassSet:
    existing_names = {entry.name for entry in existing}
    new_classes: dict[str, SourceClass] = {}
    for entry in classes:
        if entry.name not in ("", "void") and entry.name not in existing_names:
            new_classes.setdefault(entry.name, entry)
    if not existing and not new_classes:
        raise DataError(
            "No shape or mask assigns a class to any pixel. Boxes become void without `fill_boxes=True`."
        )
    if len(existing_names | new_classes.keys()) > MAX_CLASSES:
        raise DataError(f"There are over {MAX_CLASSES} classes. Merge them with `mapping`.")

    # In the existing masks, an unlisted 255 is void.
    used_ids = {entry.id for entry in existing} | ({VOID} if existing else set())
    id_by_name, name_by_color = dict[str, int](), {entry.color: entry.name for entry in existing}
    for name, entry in new_classes.items():
        if entry.id is not None and 0 <= entry.id <= MAX_ID and entry.id not in used_ids:
            used_ids.add(id_by_name.setdefault(name, entry.id))
    unused_ids = (class_id for class_id in count() if class_id not in used_ids and class_id != VOID)
    rows = []
    for name, entry in new_classes.items():
        has_unique_color = entry.color and name_by_color.setdefault(entry.color, name) == name
        class_id = id_by_name[name] if name in id_by_name else next(unused_ids)
        rows.append((class_id, name, entry.color if has_unique_color else None))
    entries = [*existing, *sorted(assign_colors(rows, name_by_color))]
    is_255_used = any(entry.id == VOID for entry in entries)
    if (list_void or is_255_used) and not any(entry.name.lower() == "void" for entry in entries):
        grey = next(level for level in count() if (level,) * 3 not in name_by_color)
        entries.append(ClassEntry(next(unused_ids) if is_255_used else VOID, "void", (grey, grey, grey)))
    return ClassSet(entries)
