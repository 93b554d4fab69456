"""Name the staged frames, and move them and their metadata into the dataset."""

import unicodedata
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path

from agriseg_tf.data.dataset import Dataset
from agriseg_tf.data.frame_metadata import read_metadata_file, write_metadata_file
from agriseg_tf.data.importers.file_index import FileIndex
from agriseg_tf.data.importers.path_heuristics import parse_context
from agriseg_tf.data.importers.staging import StagedImage
from agriseg_tf.data.layout import find_split_directories
from agriseg_tf.data.splits import read_held_out, write_held_out
from agriseg_tf.io.paths import get_normalized_stem, list_files


def move_staged_files(
    transaction_directory: Path,
    root: Path,
    splits: Mapping[StagedImage, str],
    index: FileIndex,
    existing: Dataset | None,
) -> None:
    """Move the staged files into the dataset layout, and update the dataset's metadata files.

    Args:
        transaction_directory: Receives the images and masks. Its content is later merged into the dataset.
        root: The directory of the metadata files: the existing dataset, or else `transaction_directory`.
        splits: The split of each frame.
        index: The source's files.
        existing: The dataset to append to, if any.
    """
    split_directories = find_split_directories(root) if existing else {}
    names = _assign_names(list(splits), index, list(split_directories.values()))
    source_has_val = any(frame.item.split == split == "val" for frame, split in splits.items())
    if existing and existing.has_fallback_val and (read_held_out(root) or not source_has_val):
        # The val split is held out of train/ on loading, and would change as frames are added unless recorded.
        val_names = [get_normalized_stem(Path(frame.name)) for frame in existing.splits.get("val", ())]
        write_held_out(root, val_names + [names[frame] for frame, split in splits.items() if split == "val"])
        split_directories["val"] = split_directories["train"]
    write_metadata_file(root, read_metadata_file(root) | {names[frame]: frame.metadata for frame in splits})
    directories = {}
    for split in set(splits.values()):
        for kind in ("images", "masks"):
            relative_path = split_directories.get(split, root / split).relative_to(root)
            directories[split, kind] = transaction_directory / relative_path / kind
            directories[split, kind].mkdir(parents=True, exist_ok=True)
    for frame, split in splits.items():
        assert frame.image_path and frame.mask_path
        for kind, path in (("masks", frame.mask_path), ("images", frame.image_path)):
            path.rename(directories[split, kind] / (names[frame] + path.suffix))


def _assign_names(
    frames: Sequence[StagedImage], index: FileIndex, split_directories: Sequence[Path]
) -> dict[StagedImage, str]:
    """Use each image's stem. If any stems collide, all get their directories as a prefix, to keep their order."""
    directories = [parent / kind for parent in split_directories for kind in ("images", "masks")]
    # Names are compared without case, as on the file systems of macOS and Windows.
    used_names = {
        get_normalized_stem(path).casefold()
        for directory in directories
        if directory.is_dir()
        for path in list_files(directory)
    }
    has_collisions = len({get_normalized_stem(frame.item.image_path).casefold() for frame in frames}) < len(
        frames
    )
    names = {}
    for frame in frames:
        parents = index.get_directory_names(frame.item.image_path) if has_collisions else ()
        prefixes = [parent for parent in parents if any(parse_context((parent,)))]
        stem = unicodedata.normalize("NFC", "_".join([*prefixes, frame.item.image_path.stem]))
        candidates = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
        names[frame] = next(name for name in candidates if name.casefold() not in used_names)
        used_names.add(names[frame].casefold())
    return names
