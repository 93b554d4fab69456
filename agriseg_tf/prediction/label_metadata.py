"""The files that describe all labels in an output directory: their classes, and any lens correction."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from agriseg_tf.camera import Camera
from agriseg_tf.classes import ClassSet
from agriseg_tf.errors import DataError
from agriseg_tf.io.output_directory import OutputDirectory
from agriseg_tf.media.sidecars import CAMERA_FILE

_CLASSES_FILE = "classes.csv"


class LabelMetadataWriter:
    """Writes `classes.csv`, and `camera.json` if labels are aligned with undistorted inputs.

    Several commands may add labels to one directory, so a file that already describes the new labels is kept.

    Args:
        output: The locked output directory.
        classes: The model's classes.
        camera: The camera that undistorts the inputs, if any.

    Raises:
        UsageError: If an existing file contradicts the new labels and may not be replaced.
    """

    def __init__(self, output: OutputDirectory, classes: ClassSet, camera: Camera | None) -> None:
        self._output = output
        self._pending_writers: dict[str, Callable[[Path], None]] = {}
        self._add_file(
            _CLASSES_FILE, classes.write, lambda path: _includes_classes(ClassSet.read(path), classes)
        )
        if camera:
            self._add_file(CAMERA_FILE, camera.write_file, lambda path: Camera.read_file(path) == camera)

    def write_once(self) -> None:
        """Write the files, unless that is already done. Call it before the first labels are written."""
        if self._pending_writers:
            with self._output.replace_atomically(*self._pending_writers) as staging:
                for name, write_file in self._pending_writers.items():
                    write_file(staging / name)
            self._pending_writers.clear()

    def _add_file(
        self, name: str, write_file: Callable[[Path], None], is_consistent: Callable[[Path], bool]
    ) -> None:
        path = self._output.path / name
        if path.is_file() and not (self._output.overwrite and self._output.owns_file(name)):
            with suppress(DataError):
                if is_consistent(path):
                    return
        self._output.check_replaceable(
            name, advice=f"This model needs another {name}. Choose another output directory"
        )
        self._pending_writers[name] = write_file


def _includes_classes(stored: ClassSet, classes: ClassSet) -> bool:
    stored_entries = {(entry.id, entry.name) for entry in stored.entries}
    return stored_entries.issuperset(zip(classes.ids, classes.names, strict=True))
