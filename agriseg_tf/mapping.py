"""Matching one class list to another: by name, ignoring case, and through the user's mapping."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from agriseg_tf.classes import MAX_FILE_BYTES, VOID, ClassSet, merge_roles
from agriseg_tf.errors import DataError, prefix_errors
from agriseg_tf.io.csv_tables import find_table, normalize_text, split_rows
from agriseg_tf.io.paths import PathLike
from agriseg_tf.io.text_files import read_text

#: A CSV file of source classes and their groups, or the same as a dict.
MappingLike = PathLike | Mapping[str, str]

_HEADERS = [
    (source, group)
    for source in ("source", "source class", "from", "old", "name", "class")
    for group in ("group", "to", "target", "target class", "new", "class")
    if source != group
]


@dataclass(frozen=True, eq=False)
class ClassMapping:
    """The conversion from the classes of `source` to those of `target`.

    Attributes:
        lookup_table: The target index of each source index, or 255 where there is none. It is uint8 of shape
            (256,), so `lookup_table[labels]` converts labels, including void.
        unmatched_sources: Source classes without a target, except those that the mapping sends to void.
        unmatched_targets: Target classes without a source.
        unused_entries: Classes that the mapping names but the source does not have.
    """

    source: tuple[str, ...]
    target: tuple[str, ...]
    lookup_table: np.ndarray
    unmatched_sources: tuple[str, ...]
    unmatched_targets: tuple[str, ...]
    unused_entries: tuple[str, ...]

    @property
    def matrix(self) -> np.ndarray:
        """The one-hot matrix of shape (source, target). `probabilities @ matrix` sums each group."""
        return (self.lookup_table[: len(self.source), None] == np.arange(len(self.target))).astype(np.float32)

    def get_warnings(self, source: str = "the model", target: str = "the class list") -> list[str]:
        """Describe the unmatched classes and unused entries.

        Args:
            source, target: The phrases by which the warnings refer to the two class lists.

        Returns:
            Up to three sentences.
        """
        categories = (
            (f"Classes of {source} that {target} lacks, which stay unlabelled", self.unmatched_sources),
            (f"Classes of {target} that {source} lacks", self.unmatched_targets),
            (f"The mapping names classes that {source} lacks", self.unused_entries),
        )
        return [f"{description}: {', '.join(names)}." for description, names in categories if names]


def join(source: Sequence[str], target: Sequence[str], mapping: MappingLike | None = None) -> ClassMapping:
    """Match each source class to the target class that `mapping` names for it, or else to the one of its name.

    Args:
        source, target: Class names.
        mapping: A dict or a CSV file of source,group.

    Returns:
        The lookup table, and the names that matched nothing.

    Raises:
        DataError: If `mapping` is unreadable or invalid.

    Example:
        >>> joined = join(["Sky", "oak", "car"], ["tree", "sky"], {"oak": "tree"})
        >>> joined.lookup_table[:3].tolist(), joined.unmatched_sources
        ([1, 0, 255], ('car',))
    """
    groups = read_mapping(mapping)
    lookup_table, unmatched_sources = np.full(256, VOID, np.uint8), []
    for index, name in enumerate(source):
        group = get_mapped_name(name, groups)
        if (target_name := find_name(group, target)) is not None:
            lookup_table[index] = list(target).index(target_name)
        elif group.lower() != "void":
            unmatched_sources.append(name if group == name else f"{name} (mapped to {group})")
    return ClassMapping(
        tuple(source),
        tuple(target),
        lookup_table,
        tuple(unmatched_sources),
        tuple(name for index, name in enumerate(target) if index not in lookup_table),
        find_unused_entries(groups, source),
    )


def transfer_roles(source: ClassSet, target: ClassSet, mapping: MappingLike | None = None) -> ClassSet:
    """Pass the roles of `source` through `mapping` to a class set that declares none.

    A class that several source classes map to gets their most cautious role (see `merge_roles`).

    Args:
        source: The classes of a teacher, an initial model or an imported dataset.
        target: The classes that receive roles.
        mapping: As for `join`.

    Returns:
        `target` with roles. If `target` declares any role, its declaration is complete and it is returned as is.

    Raises:
        DataError: If `mapping` is unreadable or invalid.

    Example:
        >>> teacher = ClassSet.from_names(["person", "soil"], ["living", "drivable"])
        >>> transfer_roles(teacher, ClassSet.from_names(["Mensch", "Baum"]), {"person": "Mensch"}).roles
        ('living', None)
    """
    if any(target.roles):
        return target
    lookup_table = join(source.names, target.names, mapping).lookup_table
    return target.with_roles(
        {
            name: merge_roles(source.roles[member] for member in np.flatnonzero(lookup_table == index))
            for index, name in enumerate(target.names)
        }
    )


def read_mapping(mapping: MappingLike | None) -> dict[str, str]:
    """Read and validate a mapping. Group names that differ only in case take the first one's spelling.

    Args:
        mapping: A dict, a CSV file of source,group, or None.

    Returns:
        The group of each source class. It is empty for None.

    Raises:
        DataError: If the file is unreadable or empty, a name is blank, or a class is in two groups.
    """
    if mapping is None:
        return {}
    if isinstance(mapping, Mapping):
        return _build_mapping(
            (normalize_text(str(name)), normalize_text(str(group))) for name, group in mapping.items()
        )
    try:
        text = read_text(mapping, MAX_FILE_BYTES)
    except OSError as error:
        raise DataError(f"{mapping}: {error.strerror}. It must list classes as source,group.") from error
    with prefix_errors(mapping):
        if not (groups := _build_mapping(_parse_pairs(text))):
            raise DataError(
                "The file maps no class. Add a line of source,group for each, or omit the mapping."
            )
    return groups


def find_name(name: str, names: Collection[str]) -> str | None:
    """Return `name` if it is in `names`, or else its unique case-insensitive match, or else None."""
    if name in names:
        return name
    matches = {candidate for candidate in names if candidate.casefold() == name.casefold()}
    return matches.pop() if len(matches) == 1 else None


def get_mapped_name(name: str, groups: Mapping[str, str]) -> str:
    """Return the group of the class `name`, or `name` itself if `groups` has no entry for it."""
    return groups.get(find_name(name, groups) or name, name)


def find_unused_entries(groups: Mapping[str, str], names: Iterable[str]) -> tuple[str, ...]:
    """Return the source classes in `groups` that match none of `names`."""
    used_entries = {find_name(name, groups) for name in names}
    return tuple(name for name in groups if name not in used_entries)


def _build_mapping(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    groups: dict[str, str] = {}
    spellings = {"void": "void"}
    for name, raw_group in pairs:
        if not name or not raw_group:
            raise DataError(
                f"'{name}' is mapped to '{raw_group}', but neither name may be empty. "
                "Map a class to 'void' to ignore it."
            )
        group = spellings.setdefault(raw_group.casefold(), raw_group)
        if groups.setdefault(name, group) != group:
            raise DataError(f"'{name}' is mapped to both '{groups[name]}' and '{group}'. Keep one entry.")
    return groups


def _parse_pairs(text: str) -> Iterable[tuple[str, str]]:
    for header in _HEADERS:
        if (table := find_table(text, header)) is not None:
            rows = [(row.number, [*(row.cells[column] for column in header), *row.extra]) for row in table]
            break
    else:
        delimiter = max(",;\t", key=text.strip().partition("\n")[0].count)
        rows = list(split_rows(text, delimiter))
    for line_number, cells in rows:
        if len(cells) < 2 or not all(cells[:2]) or any(cells[2:]):
            raise DataError(
                f"Line {line_number} is {cells}, but each line must contain a source class and its group. "
                "Further columns require a header, such as source,group,note."
            )
        yield cells[0], cells[1]
