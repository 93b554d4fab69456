"""Backups of masks as they were before their first edit in this tool. Revert restores them."""

import filecmp
import itertools
import shutil
from pathlib import Path
from typing import Literal

from agriseg_tf.data import sparse_masks
from agriseg_tf.data.unlabelled_index import LABELLING_DIRECTORY
from agriseg_tf.io.atomic_write import write_atomically
from agriseg_tf.labeling.frame_records import FrameRecord
from agriseg_tf.media.images import IMAGE_SUFFIXES

_ORIGINALS_DIRECTORY = Path(LABELLING_DIRECTORY, "v1", "originals")
# An empty file with this suffix records that the frame had no mask.
_NO_MASK_SUFFIX = ".none"


def find_original_mask(root: Path, frame: FrameRecord) -> Path | None:
    """Return the backup of the mask of `frame` in the dataset `root`, or None if there is none."""
    suffixes = frame.mask_path.suffix, *IMAGE_SUFFIXES, *map(str.upper, IMAGE_SUFFIXES)
    return next(filter(Path.exists, (_get_backup_path(root, frame, suffix) for suffix in suffixes)), None)


def get_revert_target(root: Path, frame: FrameRecord) -> Literal["mask", "none"] | None:
    """Return "mask" if `frame` has a backup, "none" if it began without a mask, and None if it was never edited."""
    if find_original_mask(root, frame):
        return "mask"
    return "none" if _get_backup_path(root, frame, _NO_MASK_SUFFIX).exists() else None


def back_up_original(root: Path, frame: FrameRecord) -> None:
    """Record the state of `frame` before a write, if it is the first write or another program replaced the mask.

    A superseded backup is kept under a numbered name.

    Args:
        root: The dataset directory.
        frame: The frame whose mask is about to be written.
    """
    has_mask = frame.mask_path.exists()
    is_external = (
        has_mask
        and sparse_masks.read_unlabelled_record(frame.mask_path) is None
        and (frame.state == "done" or not sparse_masks.get_sidecar_path(root, frame.mask_path).exists())
    )
    if is_external and (backup := find_original_mask(root, frame)):
        if filecmp.cmp(backup, frame.mask_path, shallow=False):
            return
        numbered_paths = (backup.with_name(f"{backup.name}.{number}") for number in itertools.count(1))
        backup.rename(next(path for path in numbered_paths if not path.exists()))
    elif not is_external and get_revert_target(root, frame):
        return
    # A finished mask with no record of its origin was copied here, or labeled before that record existed.
    if is_external or (has_mask and frame.state == "done"):
        copy_atomically(frame.mask_path, _get_backup_path(root, frame, frame.mask_path.suffix))
    else:
        marker_path = _get_backup_path(root, frame, _NO_MASK_SUFFIX)
        marker_path.parent.mkdir(parents=True, exist_ok=True)
        marker_path.touch()


def copy_atomically(source_path: Path, target_path: Path) -> None:
    """Copy a file so that `target_path` never holds a partial copy."""
    with write_atomically(target_path) as temporary_path:
        shutil.copyfile(source_path, temporary_path)


def _get_backup_path(root: Path, frame: FrameRecord, suffix: str) -> Path:
    return root / _ORIGINALS_DIRECTORY / f"{frame.name}{suffix}"
