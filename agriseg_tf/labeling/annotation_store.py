"""Read and write the classes and labels of a directory that is being labeled.

Nothing is written before the first edit. After every edit, the directory is a dataset that `data.load` reads.
"""

import os
import unicodedata
from contextlib import suppress
from pathlib import Path

import numpy as np

from agriseg_tf.classes import MAX_ID, VOID, ClassSet, append_class
from agriseg_tf.data import sparse_masks
from agriseg_tf.data.layout import find_split_directories, index_frames_by_stem, index_images_by_stem
from agriseg_tf.data.masks import apply_lookup_table, read_ids, read_mask, write_ids
from agriseg_tf.data.unlabelled_index import get_index_key, read_unlabelled_index, write_unlabelled_index
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.io.input_tracker import InputTracker
from agriseg_tf.io.paths import PathLike
from agriseg_tf.io.text_files import write_text
from agriseg_tf.labeling.class_file import add_void_entry, rewrite_class_file, validate_class_names
from agriseg_tf.labeling.frame_records import (
    LOOSE_IMAGES_MARKER,
    FileSignature,
    FrameRecord,
    FrameState,
    find_frames,
    get_file_signature,
    hash_text,
)
from agriseg_tf.labeling.original_masks import back_up_original, copy_atomically, find_original_mask
from agriseg_tf.teaching.starting_model import StartingModel, read_starting_model, write_starting_model

#: In a label array, the value of a pixel that has no label yet. VOID is a label, and means "ignore". A mask file
#: stores both as void, and `data.sparse_masks` records which are unlabeled.
UNLABELED = 254
MAX_CLASS_COUNT = UNLABELED
MAX_PIXELS = 50_000_000


class AnnotationStore:
    """The frames, classes and labels of a dataset, an output of `agriseg frames`, or a directory of images.

    Args:
        root: The directory.
        classes: The class list, if `root` has no classes.csv. If it has one, that file must contain these classes.
        default_classes: The class list if there is no other. Without it, the user chooses one in the page.

    Raises:
        DataError: If `root` has no images, or one of its tables is invalid.
        UsageError: If `classes` contradicts classes.csv, or there are masks but no class list.

    Attributes:
        key: The identifier of `root`.
        frames: The frame records by key.
        bands: The bands of the frames, or None for RGB.
        starting_model: The bundled model whose labels the answers correct. It is saved with the next edit.
    """

    def __init__(
        self, root: PathLike, classes: ClassSet | None = None, default_classes: ClassSet | None = None
    ) -> None:
        self.root = Path(root)
        if not self.root.is_dir():
            raise DataError(f"{root} is not a directory. Pass a directory of images, or a dataset.")
        self.key = hash_text(str(self.root.resolve()))
        self.frames = {frame.key: frame for frame in find_frames(self.root, self.key)}
        if not self.frames:
            raise DataError(
                f"{root} contains no images. To extract frames from videos, run `agriseg frames`."
            )
        self.bands = next(iter(self.frames.values())).bands
        self._mask_directories = sorted({frame.mask_path.parent for frame in self.frames.values()})
        self._directory_signatures: list[FileSignature] | None = None
        self.reload_states()
        self.starting_model = self._saved_starting_model = read_starting_model(self.root)
        self._class_path = self.root / "classes.csv"
        self._class_signature = get_file_signature(self._class_path)
        self._set_classes(self._choose_classes(classes, default_classes))
        read_unlabelled_index(self.root)  # Reports a corrupt index now, and not at the first edit.
        self._indexed_names: set[str] | None = None
        self._known_image_names: dict[Path, set[str]] = {}

    @property
    def has_classes(self) -> bool:
        return self._classes is not None

    @property
    def has_masks(self) -> bool:
        return any(frame.state != "unlabeled" for frame in self.frames.values())

    @property
    def classes(self) -> ClassSet:
        """The class list. Raises `UsageError` unless `has_classes`."""
        if self._classes is None:
            raise UsageError(f"{self.root} has no class list yet. Choose the classes first.")
        return self._classes

    def find_frame(self, name: PathLike) -> FrameRecord:
        """Look up one frame.

        Args:
            name: Its name or stem, or the path of its image or mask.

        Returns:
            The frame.

        Raises:
            UsageError: If no frame or several frames match.
        """
        text = unicodedata.normalize("NFC", os.fspath(name))
        paths = {Path(name).resolve(), (self.root / name).resolve()}
        frames = self.frames.values()
        matches = (
            [frame for frame in frames if frame.name == text]
            or [frame for frame in frames if paths & {frame.source_path.resolve(), frame.mask_path.resolve()}]
            or [frame for frame in frames if text in (frame.name.rpartition("/")[2], frame.source_path.name)]
        )
        if len(matches) != 1:
            examples = " or ".join(frame.name for frame in matches or list(frames)[:1])
            raise UsageError(
                f"{self.root} has {len(matches) or 'no'} frames named '{name}'. Use a name such as {examples}."
            )
        return matches[0]

    def get_warnings(self) -> list[str]:
        """Return warnings that name the files under `root` that are neither frames nor tables."""
        tracker = InputTracker(self.root)
        tracker.mark_used(*(path for path in tracker.files if path.suffix in (".csv", ".json", ".txt")))
        for frame in self.frames.values():
            tracker.mark_used(frame.source_path, frame.mask_path, self.root / frame.source_path.name)
            tracker.mark_used(*(frame.band_files or {}).values())
        return tracker.format_warnings()

    def reload_classes(self) -> bool:
        """Read classes.csv if it has changed, and return whether it had. Raises `DataError` if it is invalid."""
        signature = get_file_signature(self._class_path)
        if signature in (None, self._class_signature):
            return False
        self._set_classes(ClassSet.read(self._class_path))
        self._class_signature = signature
        return True

    def add_class(self, name: str) -> None:
        """Append a class to classes.csv. It takes effect at the next `reload_classes`.

        Raises:
            UsageError: If `name` is blank, reserved or taken.
            DataError: If the class limit is reached.
        """
        validate_class_names([name], self.classes.names)
        _check_class_count(len(self.classes) + 1)
        self._write_metadata()
        self.update_unlabeled_index()
        append_class(self._class_path, name)

    def write_classes(self, classes: ClassSet, starting_model: StartingModel | None) -> None:
        """Replace classes.csv and the starting model. The classes take effect at the next `reload_classes`.

        Args:
            classes: The new list. It must contain every id that the masks use.
            starting_model: The new starting model, or None for none.

        Raises:
            DataError: If there are more than `MAX_CLASS_COUNT` classes.
        """
        _check_class_count(len(classes))
        self.update_unlabeled_index()
        rewrite_class_file(self._class_path, classes)
        self.starting_model = starting_model
        self._write_metadata()

    def reload_states(self) -> list[FrameRecord]:
        """Update and return the frames whose masks another program has added, removed or replaced."""
        directory_signatures = list(map(get_file_signature, self._mask_directories))
        if directory_signatures == self._directory_signatures:
            return []
        changed_frames = []
        for frame in self.frames.values():
            if (signature := get_file_signature(frame.mask_path)) != frame.mask_signature:
                frame.state = self._read_state_from_header(frame) if signature else "unlabeled"
                frame.mask_signature = signature
                changed_frames.append(frame)
        self._directory_signatures = directory_signatures
        return changed_frames

    def read_labels(self, frame: FrameRecord) -> np.ndarray:
        """Read a frame's labels.

        Returns:
            A uint8 array of the image's size, with class indices, VOID and UNLABELED.

        Raises:
            DataError: If the image or mask is unreadable, their sizes differ, or the image exceeds `MAX_PIXELS`.
        """
        return get_labels_at_size(frame.read_size(), frame, self.read_saved_labels(frame))

    def read_saved_labels(self, frame: FrameRecord) -> np.ndarray | None:
        """Like `read_labels`, but does not open the image, and returns None if the frame has no mask."""
        signature = get_file_signature(frame.mask_path)
        labels = self._read_label_file(frame.mask_path) if signature else None
        state: FrameState = "unlabeled" if labels is None else "started" if UNLABELED in labels else "done"
        frame.state, frame.mask_signature = state, signature
        return labels

    def read_original_labels(self, frame: FrameRecord) -> np.ndarray | None:
        """Return the labels from before the frame's first edit in this tool, or None if it has no backup."""
        backup_path = find_original_mask(self.root, frame)
        return self._read_label_file(backup_path) if backup_path else None

    def write_labels(self, frame: FrameRecord, labels: np.ndarray) -> None:
        """Save a frame's labels. The steps are ordered so that an interruption leaves a valid dataset.

        Args:
            frame: The frame.
            labels: Class indices, VOID and UNLABELED. If all are UNLABELED, the mask is deleted.
        """
        is_unlabeled, previous_path = labels == UNLABELED, frame.mask_path
        self._write_metadata()
        back_up_original(self.root, frame)
        if is_unlabeled.all():
            frame.state = "unlabeled"
            self.update_unlabeled_index()
            previous_path.unlink(missing_ok=True)
        else:
            self.update_unlabeled_index()
            if not frame.image_path.exists():
                write_text(self.root / LOOSE_IMAGES_MARKER, "")
                copy_atomically(frame.source_path, frame.image_path)
            path = (
                previous_path if previous_path.suffix.lower() == ".png" else previous_path.with_suffix(".png")
            )
            ids = self._convert_to_ids(frame, np.where(is_unlabeled, np.uint8(VOID), labels))
            record = sparse_masks.encode_unlabelled_record(is_unlabeled)
            write_ids(path, ids, self.classes, chunks={sparse_masks.UNLABELLED_CHUNK: record})
            frame.mask_path, frame.state = path, "started" if is_unlabeled.any() else "done"
            if path != previous_path:
                previous_path.unlink()
        sparse_masks.get_sidecar_path(self.root, previous_path).unlink(missing_ok=True)
        frame.mask_signature = get_file_signature(frame.mask_path)
        self._directory_signatures = list(map(get_file_signature, self._mask_directories))
        self.update_unlabeled_index()

    def update_unlabeled_index(self) -> None:
        """Write the names of the frames without a mask to to_label.json, including images added since opening."""
        unlabeled_names = {frame.name for frame in self.frames.values() if frame.state == "unlabeled"}
        if unlabeled_names == self._indexed_names:
            return
        all_names = unlabeled_names | self._find_new_unlabeled_images()
        if all_names != read_unlabelled_index(self.root):
            write_unlabelled_index(self.root, all_names)
        self._indexed_names = unlabeled_names

    def _find_new_unlabeled_images(self) -> set[str]:
        new_names = set()
        for directory in find_split_directories(self.root).values():
            image_directory = directory / "images"
            # Pairing thousands of files takes much longer than a save, so it is skipped if no file name is new.
            file_names = set(os.listdir(image_directory)) if image_directory.is_dir() else set()  # noqa: PTH208
            if file_names - self._known_image_names.get(directory, set()):
                images = index_frames_by_stem(image_directory, self.bands, [])
                masks = index_images_by_stem(directory / "masks", [])
                names = {get_index_key(self.root, directory, stem) for stem in images.keys() - masks.keys()}
                if names := names - {frame.name for frame in self.frames.values()}:
                    new_names |= names
                else:
                    self._known_image_names[directory] = file_names
        return new_names

    def _choose_classes(self, classes: ClassSet | None, default_classes: ClassSet | None) -> ClassSet | None:
        if self._class_path.exists():
            saved_classes = ClassSet.read(self._class_path)
            # The file may have more classes, because the page can add some between two runs of one command.
            saved_pairs = {(entry.id, entry.name) for entry in saved_classes.entries}
            if classes and not {(entry.id, entry.name) for entry in classes.entries} <= saved_pairs:
                raise UsageError(
                    f"{self._class_path} lists other classes than `classes` does. Omit `classes`, and change "
                    "them on the Classes page or in that file."
                )
            return saved_classes
        if not classes and self.has_masks:
            raise UsageError(
                f"{self.root} has masks, but no classes.csv that defines their ids. Pass `classes`."
            )
        initial_classes = classes or default_classes
        return add_void_entry(initial_classes) if initial_classes else None

    def _set_classes(self, classes: ClassSet | None) -> None:
        if classes:
            _check_class_count(len(classes))
            self._id_by_index = np.full(256, classes.void_id, np.uint16)
            self._id_by_index[: len(classes)] = classes.ids
        self._classes = classes
        #: Changes with the class list and the frame list. A page with another version must reload both.
        self.version = hash_text(repr((classes and classes.entries, self.starting_model, list(self.frames))))

    def _write_metadata(self) -> None:
        if not self._class_path.exists():
            self.classes.write(self._class_path)
            self._class_signature = get_file_signature(self._class_path)
        if self.starting_model != self._saved_starting_model:
            write_starting_model(self.root, self.starting_model)
            self._saved_starting_model = self.starting_model

    def _read_state_from_header(self, frame: FrameRecord) -> FrameState:
        record = sparse_masks.read_unlabelled_record(frame.mask_path)
        has_sidecar = record is None and sparse_masks.get_sidecar_path(self.root, frame.mask_path).exists()
        return "started" if record or has_sidecar else "done"

    def _read_label_file(self, path: Path) -> np.ndarray:
        labels = read_mask(path, self.classes)
        np.putmask(labels, sparse_masks.read_unlabelled_pixels(self.root, path, labels), UNLABELED)
        return labels

    def _convert_to_ids(self, frame: FrameRecord, mask: np.ndarray) -> np.ndarray:
        """Map class indices to ids. If a class has several ids, a pixel whose class is unchanged keeps its id."""
        id_table = self._id_by_index.astype(np.min_scalar_type(self._id_by_index.max()))
        ids, index_by_id = apply_lookup_table(id_table, mask), self.classes.index_by_id
        if len(index_by_id) > len(self.classes) + 1:
            index_table = np.zeros(MAX_ID + 1, np.uint8)
            index_table[list(index_by_id)] = list(index_by_id.values())
            for path in filter(None, (find_original_mask(self.root, frame), frame.mask_path)):
                with suppress(DataError):
                    if (previous_ids := read_ids(path, self.classes)).shape == mask.shape:
                        return np.where(index_table.take(previous_ids) == mask, previous_ids, ids)
        return ids


def get_labels_at_size(
    size: tuple[int, int], frame: FrameRecord, saved_labels: np.ndarray | None
) -> np.ndarray:
    """Check a frame's saved labels against its image size.

    Args:
        size: The image's (height, width).
        frame: The frame, for error messages.
        saved_labels: The result of `AnnotationStore.read_saved_labels`.

    Returns:
        `saved_labels`, or an array of UNLABELED if that is None.

    Raises:
        DataError: If the sizes differ, or `size` exceeds `MAX_PIXELS`.
    """
    if size[0] * size[1] > MAX_PIXELS:
        raise DataError(
            f"{frame.source_path} exceeds the labelling limit of {MAX_PIXELS // 10**6} megapixels."
        )
    if saved_labels is None:
        return np.full(size, UNLABELED, np.uint8)
    if saved_labels.shape != size:
        raise DataError(
            f"{frame.mask_path} is {saved_labels.shape[0]}x{saved_labels.shape[1]} (height x width), but its "
            f"image is {size[0]}x{size[1]}. Export it at the image's size, or remove it."
        )
    return saved_labels


def _check_class_count(class_count: int) -> None:
    if class_count > MAX_CLASS_COUNT:
        raise DataError(f"{class_count} classes exceed the labelling limit of {MAX_CLASS_COUNT}. Merge some.")
