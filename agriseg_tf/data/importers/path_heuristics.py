"""Parse directory and file names for a file's kind (image, mask or auxiliary), its split and its subject."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Literal, NamedTuple

type FileKind = Literal["image", "mask", "auxiliary"]

# If a name has words of two kinds, the earlier kind applies: `instance_masks` contains no class masks.
_WORDS_BY_KIND: dict[FileKind, frozenset[str]] = {
    "auxiliary": frozenset(
        {"instance", "instances", "instanceids", "object", "visibility", "depth", "disparity"}
        | {"visualization", "visualizations", "viz", "overlay", "overlays", "alternatives"}
    ),
    "mask": frozenset(
        {"mask", "masks", "label", "labels", "labelids", "ann", "anns", "annot", "annotation", "annotations"}
        | {"gt", "groundtruth", "truth", "seg", "segmentation", "segmentations", "semantic", "semantics"}
    ),
    "image": frozenset(
        {"image", "images", "img", "imgs", "jpegimages", "rgb", "photo", "photos", "frame", "frames"}
        | {"pics", "pictures"}
    ),
}
_STOP_WORDS = frozenset(
    {"dir", "set", "sets", "data", "dataset", "default", "ground", "class", "export", "exports", "list"}
    | {"split", "splits", "png", "jpg", "json", "xml", "txt", "coco", "cvat", "labelme", "yolo"}
).union(*_WORDS_BY_KIND.values())
_SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_COLOR_WORDS = frozenset({"color", "colour", "colored", "coloured"})
#: Words in an image's name that identify the band that it contains.
VISIBLE_BAND_WORDS = frozenset({"vis", "visible", "rgb", "color", "colour"})
INVISIBLE_BAND_WORDS = frozenset({"nir", "ir", "infrared", "ndvi", "thermal", "depth", "disparity"})


def _join_alternatives(words: Iterable[str]) -> str:
    return "|".join(sorted(words, key=len, reverse=True))


_MASK, _IMAGE = _join_alternatives(_WORDS_BY_KIND["mask"]), _join_alternatives(_WORDS_BY_KIND["image"])
_SPLIT, _STOP = _join_alternatives(_SPLIT_BY_WORD), _join_alternatives(_STOP_WORDS)
_PREFIX, _SUFFIX = r"^(?i:{})(?:[_.\- ]|(?=[0-9]))", r"(?:[_.\- ]|(?<=[0-9]))(?i:{})"
_MASK_AFFIX = re.compile(f"{_PREFIX.format(_MASK)}|(?:{_SUFFIX.format(_MASK)})+(?:_colou?r|_ids?)?$|_L$")
_IMAGE_PREFIX, _IMAGE_SUFFIX = re.compile(_PREFIX.format(_IMAGE)), re.compile(_SUFFIX.format(_IMAGE) + "$")
_COMPOUND_WORD = re.compile(f"({_SPLIT})({_STOP})|({_STOP})({_SPLIT})|(.+)(annot)")
_VARIANT_WORDS = _join_alternatives(_WORDS_BY_KIND["mask"] | _WORDS_BY_KIND["auxiliary"] | _COLOR_WORDS)
_VARIANT_SUFFIX = re.compile(rf"(?i:[_.\- ](?:{_VARIANT_WORDS})(?:[_.\- ]?ids?)?)$")


class PathContext(NamedTuple):
    """A file's directories, without the words that only give its kind: `day1/masks/val` equals `val/day1_rgb`.

    Attributes:
        subjects: The remaining words of each directory, from the outermost.
        certain_subjects: The subjects of directories that name no kind. The others may only qualify the kind, as
            in `raw_images`.
        split: The split that a directory names, or None.
    """

    subjects: tuple[str, ...]
    certain_subjects: frozenset[str]
    split: str | None

    def find_missing_subjects(self, other: PathContext) -> set[str]:
        """Return the subjects of `other` that do not occur in `self.subjects` in the same order."""
        remaining, missing = self.subjects, set()
        for subject in other.subjects:
            if subject in remaining:
                remaining = remaining[remaining.index(subject) + 1 :]
            else:
                missing.add(subject)
        return missing


@lru_cache(1 << 16)
def parse_context(directories: tuple[str, ...], split_names: frozenset[str] = frozenset()) -> PathContext:
    """Parse the directory names of a path.

    `valid`, `train2017`, `trainannot` and `images_prepped_test` name a split. `test_drive` names one only if it is
    in `split_names`.

    Args:
        directories: Directory names, from the outermost.
        split_names: The result of `find_split_names` for the source.

    Returns:
        The subjects and the split.
    """
    subjects, certain_subjects, split = [], set(), None
    for directory in directories:
        words, kind = _list_subject_words(directory), classify_directory((directory,))
        undated_words = [word for word in words if not re.fullmatch("20[0-9]{2}", word)]
        if (named_split := find_split_word(directory)) and (
            len(undated_words) == 1
            or directory in split_names
            or (kind and undated_words[-1] in _SPLIT_BY_WORD)
        ):
            split = named_split
            words = [word for word in undated_words if word not in _SPLIT_BY_WORD]
        if words:
            subjects.append(" ".join(words))
            if kind is None:
                certain_subjects.add(subjects[-1])
    return PathContext(tuple(subjects), frozenset(certain_subjects), split)


def find_split_names(entries: Iterable[tuple[object, str]]) -> frozenset[str]:
    """Find the names that contain a split word and have a sibling with another split's word.

    `weeds_train` beside `weeds_test` is a split, whereas `field_test` beside `day1` is not.

    Args:
        entries: The parent and the name of each directory or file.

    Returns:
        The names that denote a split.
    """
    splits_by_parent: dict[object, dict[str, str]] = defaultdict(dict)
    for parent, name in entries:
        if split := find_split_word(name):
            splits_by_parent[parent][name] = split
    return frozenset(
        name for splits in splits_by_parent.values() if len(set(splits.values())) > 1 for name in splits
    )


@lru_cache(1 << 16)
def classify_directory(directories: tuple[str, ...]) -> FileKind | None:
    """Return the kind that the innermost informative name in `directories` gives, or None."""
    for directory in reversed(directories):
        words = split_words(directory)
        for kind, kind_words in _WORDS_BY_KIND.items():
            if not kind_words.isdisjoint(words):
                return kind
    return None


def classify_generic_stem(stem: str) -> FileKind | None:
    """Return the kind of a file whose stem, such as `img` or `label_viz`, has only kind words. Otherwise None."""
    words = split_words(stem)
    return classify_directory((stem,)) if _STOP_WORDS.issuperset(words) else None


def split_words(name: str) -> list[str]:
    """Split a name into lower-case words and numbers: `TrainAnnot_2017` gives train, annot and 2017."""
    words: list[str] = []
    for word in re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()):
        compound = _COMPOUND_WORD.fullmatch(word)
        words += filter(None, compound.groups()) if compound else [word]
    return words


def find_split_word(name: str) -> str | None:
    """Return the split that a word anywhere in `name` denotes, or None unless there is exactly one."""
    splits = {_SPLIT_BY_WORD[word] for word in split_words(name) if word in _SPLIT_BY_WORD}
    return splits.pop() if len(splits) == 1 else None


def parse_split_name(name: object) -> str | None:
    """Return the split that ends a name such as `instances_val2017`, `train_list` or `Validation`, or None."""
    words = [word for word in _list_subject_words(str(name)) if not word.isdigit()]
    return _SPLIT_BY_WORD.get(words[-1]) if words else None


def strip_mask_affixes(stem: str) -> str:
    """Return `001` for `001_annotation` or `mask_001`."""
    return _MASK_AFFIX.sub("", stem) or stem


def parse_mask_variant(stem: str) -> tuple[str, Literal["ids", "color", "auxiliary"]]:
    """Split a stem such as `001_instanceids` into its base name and the encoding that its suffixes denote."""
    words = set()
    while (match := _VARIANT_SUFFIX.search(stem)) and match.start():
        words.update(split_words(match[0]))
        stem = stem[: match.start()]
    if words & _WORDS_BY_KIND["auxiliary"]:
        return stem, "auxiliary"
    return stem, "color" if words & _COLOR_WORDS else "ids"


def list_stem_prefixes(stem: str) -> list[str]:
    """Return the prefixes of `stem` that are followed only by words, longest first: `7_a_b` gives `7_a` and `7`."""
    prefixes = []
    while match := re.fullmatch(r"(.+)[_.\- ][^\W\d_][^\W_]*", stem):
        stem = match[1]
        prefixes.append(stem)
    return prefixes


def get_stem_aliases(stem: str) -> Collection[str]:
    """Return the other names by which a mask or list may refer to an image: `001` and `1` for `img_001`."""
    without_suffix = _IMAGE_SUFFIX.sub("", stem)
    core = _IMAGE_PREFIX.sub("", without_suffix)
    return {without_suffix, core, core.lstrip("0") or "0" if core.isdigit() else core} - {stem}


def _list_subject_words(name: str) -> list[str]:
    return [word for word in split_words(name) if word not in _STOP_WORDS]
