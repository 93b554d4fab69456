"""The values that every format parser returns, and the pairing of annotations with their images."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from agriseg_tf.classes.colors import Color
from agriseg_tf.data.importers.file_index import FileIndex
from agriseg_tf.data.importers.rasterization import Shape
from agriseg_tf.errors import DataError
from agriseg_tf.io.csv_tables import normalize_text

type JsonObject = dict[str, Any]

MISSING_IMAGE = "annotations whose image is missing"
#: The `SourceClass.role` of a class whose list has roles, but none for this class.
NO_ROLE = ""

_STRUCTURE_ERRORS = (
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    SyntaxError,
    OverflowError,
    RecursionError,
)


class SourceClass(NamedTuple):
    """A class of the source. The dataset keeps its `id` and `color` if they are set and unused.

    Attributes:
        values: The numbers or colours that encode it in masks, if those are not `id` and `color`.
        role: Its role, `NO_ROLE`, or None if its class list declares no roles.
    """

    name: str
    id: int | None = None
    color: Color | None = None
    values: tuple[int | Color, ...] | None = None
    role: str | None = None


class ClassRaster(NamedTuple):
    """A mask whose `codes` are indices into `names`. The name None marks uncovered pixels."""

    codes: np.ndarray
    names: Sequence[str | None]


@dataclass(eq=False)
class AnnotatedImage:
    """One image's annotation, which has either `shapes` or `read_raster`.

    Attributes:
        annotation_path: The file that contains the annotation.
        image_names: The references to try when resolving the image, in order.
        image_path: The resolved image, or the file that embeds it.
        split: The split that the annotation declares, if any.
        read_embedded_image: Returns the bytes of an embedded image.
        read_bands: Decodes an image that is not 8-bit RGB.
        sizes: Each (height, width) that the shapes' coordinates may refer to, if the format records it.
        has_z_order: If True, later shapes are above earlier ones. Otherwise smaller ones are above larger ones.
    """

    annotation_path: Path
    image_names: Sequence[str] = ()
    image_path: Path = Path()
    split: str | None = None
    shapes: list[Shape] = field(default_factory=list)
    read_raster: Callable[[], ClassRaster] | None = None
    read_embedded_image: Callable[[], bytes] | None = None
    read_bands: Callable[[], np.ndarray] | None = None
    sizes: Sequence[tuple[int, int]] = ()
    has_z_order: bool = False


@dataclass
class ParsedDataset:
    """A source after parsing and before rasterization.

    Attributes:
        classes: The declared classes. Shapes may use others.
        ignored_names: Classes that become void unless a mapping names them.
        uncovered_name: The class of uncovered pixels, if the format defines it.
        background_name: The class that the annotation tool itself assigns to uncovered pixels, if any.
        omits_empty_annotations: Whether an image without shapes has no annotation file.
        notes: Warnings for the user.
    """

    items: list[AnnotatedImage]
    classes: list[SourceClass] = field(default_factory=list)
    ignored_names: frozenset[str] = frozenset({"__ignore__"})
    uncovered_name: str | None = None
    background_name: str | None = None
    omits_empty_annotations: bool = False
    notes: list[str] = field(default_factory=list)


def pair_with_images(
    index: FileIndex, items: Iterable[AnnotatedImage], *, check_conflicts: bool = True
) -> list[AnnotatedImage]:
    """Set the `image_path` of each item that has `image_names`.

    Args:
        index: The source's files. Items whose image is missing are recorded in it as skipped.
        items: The annotations.
        check_conflicts: If two different references resolve to one image, keep only the exact one. A caller that
            allows only one annotation for an image passes False and reports the conflict itself.

    Returns:
        The items that have an image.

    Raises:
        DataError: If several different references resolve to one image and none is exact.
    """
    items = list(items)
    references: dict[Path, dict[frozenset[str], list[AnnotatedImage]]] = defaultdict(
        lambda: defaultdict(list)
    )
    index.mark_used(*{item.annotation_path for item in items})
    for item in items:
        for position, name in enumerate(item.image_names):
            if match := index.find_image(name, item.annotation_path.parent, item.split):
                item.image_path = match.path
                references[match.path][match.mismatches | set(item.image_names[:position])].append(item)
                break
    unpaired = {item for item in items if not item.image_path.name}
    for image, items_by_mismatch in references.items() if check_conflicts else ():
        if len(items_by_mismatch) == 1:
            continue
        if frozenset() not in items_by_mismatch:
            first, second = (_describe_item(group[0]) for group in list(items_by_mismatch.values())[:2])
            raise DataError(
                f"{first} and {second} both resolve to {image}. Keep the images in their original directories."
            )
        unpaired.update(
            item for mismatches, group in items_by_mismatch.items() if mismatches for item in group
        )
    for item in items:
        if item in unpaired:
            index.mark_skipped(MISSING_IMAGE, _describe_item(item))
        else:
            index.mark_used(item.image_path)
    return [item for item in items if item not in unpaired]


def _describe_item(item: AnnotatedImage) -> str:
    if not item.image_names or item.image_names[0] == item.annotation_path.stem:
        return str(item.annotation_path)
    return f"{item.image_names[0]} in {item.annotation_path}"


def raise_if_invalid_json(index: FileIndex) -> None:
    """Raise `DataError` if any JSON file is invalid. For formats in which one file annotates many images."""
    for path, error in index.json_errors.items():
        raise DataError(f"{path} cannot be read as JSON ({error}). Export it again, or import a single file.")


def skip_invalid_json(index: FileIndex) -> None:
    """Record each invalid JSON file as skipped. For formats in which one file annotates one image."""
    for path, error in index.json_errors.items():
        index.mark_skipped("invalid JSON files", f"{path} ({error})")


def raise_unknown_shape(path: Path, class_name: str, shape_type: object) -> NoReturn:
    """Raise `DataError` for a shape that cannot be rasterized. Skipping it would give its pixels another class."""
    raise DataError(
        f"{path} has a shape of class '{class_name}' with the unknown type {shape_type!r:.80}. "
        "Convert it to a polygon or a mask in the annotation tool, or delete it."
    )


def normalize_class_name(name: object) -> str:
    """Return `name` as `classes.csv` would read it back. Raises `TypeError` for None, a list or a dict."""
    if isinstance(name, list | dict) or name is None:
        raise TypeError(f"a class name is {'missing' if name is None else 'not a string'}")
    return normalize_text(str(name))


@contextmanager
def translate_parse_errors(path: Path, description: str) -> Iterator[None]:
    """Convert the exceptions that an unexpected file structure causes into a `DataError`.

    Args:
        path: The file that the block parses.
        description: What the file should be, such as "a COCO export".
    """
    try:
        yield
    except DataError:
        raise
    except _STRUCTURE_ERRORS as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else error
        raise DataError(
            f"{path} cannot be read as {description}: {cause}. Fix it, or export it again."
        ) from error
