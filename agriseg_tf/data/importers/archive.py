"""Build the file index of a source, which may be a directory, a zip archive or one annotation file."""

import errno
import lzma
import os
import shutil
import zipfile
import zlib
from pathlib import Path

from agriseg_tf.data.frame_metadata import CAMERA_FILE
from agriseg_tf.data.importers.file_index import CLASSES_FILE, YAML_SUFFIXES, FileIndex
from agriseg_tf.data.importers.split_definitions import list_config_directories
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.io.input_tracker import MAX_FILES
from agriseg_tf.io.paths import PathLike

_ZIP_ERRORS = zipfile.BadZipFile, RuntimeError, ValueError, IndexError, EOFError, zlib.error, lzma.LZMAError
# Invalid offsets and conflicting names in an archive cause these. A full disk does not.
_ZIP_ERRNOS = None, errno.EINVAL, errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG


def index_source(
    source: Path, output: Path, extraction_directory: Path, images: PathLike | None, masks: PathLike | None
) -> FileIndex:
    """Index the files of `source`.

    Args:
        source: A directory, a zip archive or one annotation file.
        output: The dataset directory, which is excluded from the index.
        extraction_directory: A new directory to extract a zip archive to.
        images, masks: The image and mask directories, relative to the source or else to the working directory.

    Returns:
        The index.

    Raises:
        DataError: If `source` cannot be read.
        UsageError: If `images` or `masks` is not a directory.
    """
    root, annotation_file = get_absolute_path(source), None
    if source.suffix.lower() == ".zip" and source.is_file():
        _extract_zip(source, root := extraction_directory)
    elif source.is_file():
        # COCO stores its images beside the `annotations` directory.
        root, annotation_file = root.parents[root.parent.name.lower() == "annotations"], root
    elif not source.is_dir():
        raise DataError(f"{source} is neither a directory nor a file. Pass the export to import.")

    def resolve_directory(parameter: str, value: PathLike | None) -> Path | None:
        if not value:
            return None
        for candidate in (root / value, Path(value)):
            if candidate.is_dir():
                return get_absolute_path(candidate)
        raise UsageError(
            f"`{parameter}` is {value}, which is not a directory, either in {source} or outside it."
        )

    is_config = annotation_file and annotation_file.suffix.lower() in YAML_SUFFIXES
    config_directories = list_config_directories(annotation_file) if annotation_file and is_config else []
    image_directory, mask_directory = resolve_directory("images", images), resolve_directory("masks", masks)
    if image_directory and not (mask_directory or annotation_file) and _is_prediction_directory(root):
        mask_directory = root if image_directory != root else None
    return FileIndex(
        root,
        annotation_file=annotation_file,
        image_directory=image_directory,
        mask_directory=mask_directory,
        extra_directories=[
            directory for directory in config_directories if not directory.is_relative_to(root)
        ],
        excluded_directories=[output],
    )


def get_absolute_path(path: PathLike) -> Path:
    """Return `path` as absolute without resolving symbolic links, whose names may give a directory's kind."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def _is_prediction_directory(directory: Path) -> bool:
    """Return whether `directory` has the layout that `predict` writes: PNG files, `classes.csv` and no annotations."""
    if not (directory / CLASSES_FILE).is_file() or not any(directory.glob("*.png")):
        return False
    return not any(
        path.suffix in (".json", ".txt", ".xml") and path.name != CAMERA_FILE for path in directory.rglob("*")
    )


def _extract_zip(source: Path, directory: Path) -> None:
    try:
        with _open_zip(source) as archive:
            members = archive.infolist()
            if len(members) > MAX_FILES:
                raise DataError(
                    f"{source} contains over {MAX_FILES:,} files. Import it in parts, with `append=True`."
                )
            if not members:
                raise DataError(f"{source} is empty or corrupt. Export it again.")
            required_bytes = 2 * sum(member.file_size for member in members)
            if required_bytes > shutil.disk_usage(directory.parent).free:
                raise DataError(
                    f"Importing {source} needs {required_bytes / 1e9:.1f} GB of free space on the dataset's disk."
                )
            directory.mkdir()
            archive.extractall(directory)
    except DataError:
        raise
    except (*_ZIP_ERRORS, OSError) as error:
        if isinstance(error, OSError) and error.errno not in _ZIP_ERRNOS:
            raise
        raise DataError(f"{source} cannot be unzipped: {error}. Download it again.") from error


def _open_zip(path: Path) -> zipfile.ZipFile:
    # macOS writes member names in UTF-8 without setting the flag that declares it.
    try:
        return zipfile.ZipFile(path, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        return zipfile.ZipFile(path)
