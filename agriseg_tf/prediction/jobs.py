"""Planning a prediction: one job for each input, and the names of its outputs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from agriseg_tf.camera import Camera
from agriseg_tf.data.frame_metadata import FrameMetadata, MetadataFinder
from agriseg_tf.data.undistortion_policy import resolve_undistortion
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.io.input_tracker import InputTracker, make_unique_stems
from agriseg_tf.media.band_files import BandFiles
from agriseg_tf.media.discovery import MediaFiles, find_media, is_top_level_input
from agriseg_tf.media.frame_source import FrameSource
from agriseg_tf.media.raster import is_geotiff
from agriseg_tf.runtime.measurement import FrameMeasurer


@dataclass
class ImageJob:
    """One image to label.

    Attributes:
        path: The image file.
        stem: The prefix of its outputs.
        camera: Undistorts the image, if it is raw and the model has a camera.
        recorded_correction: The camera that its metadata says it is already undistorted with.
        frame_camera: With a mount, the intrinsics of the image that the model labels.
        measurer: Is set if there are measurements or a mount.
        band_files: For a model with bands, the files to read. `path` then only names the frame.
    """

    path: Path
    stem: str
    camera: Camera | None
    recorded_correction: Camera | None = None
    frame_camera: Camera | None = None
    measurer: FrameMeasurer | None = None
    band_files: BandFiles | None = None

    @property
    def output_names(self) -> tuple[str, str, str]:
        """The labels, overlay and alternatives. All are replaced together, so that no stale overlay remains."""
        return f"{self.stem}.png", f"{self.stem}_overlay.jpg", f"{self.stem}_alternatives"


@dataclass
class RasterJob:
    """One GeoTIFF to label, or one for each band. The attributes are as in `ImageJob`."""

    path: Path
    stem: str
    band_files: BandFiles | None = None

    @property
    def output_names(self) -> tuple[str, str, str]:
        """The labels, their category names and the overlay."""
        return f"{self.stem}.tif", f"{self.stem}.tif.aux.xml", f"{self.stem}_overlay.jpg"


@dataclass
class SourceJob:
    """One video, bag or live source to label. The other attributes are as in `ImageJob`."""

    source: FrameSource
    stem: str
    camera: Camera | None
    recorded_correction: Camera | None = None
    frame_camera: Camera | None = None
    measurer: FrameMeasurer | None = None

    @property
    def output_names(self) -> tuple[str, str, str, str]:
        """The label directory, timestamps, overlay and bag."""
        return self.stem, f"{self.stem}_times.csv", f"{self.stem}_overlay.mp4", f"{self.stem}_bag"


def find_inputs(input_tracker: InputTracker) -> MediaFiles:
    """Return the images, videos and bags to label, which exclude earlier predictions.

    Raises:
        DataError: If there are none.
    """
    media = find_media(input_tracker, lambda path: is_top_level_input(input_tracker, path))
    if not media.images and not media.clips:
        message = (
            "There is no image, video or bag to label. Subdirectories are not searched: pass them as inputs."
        )
        raise DataError("\n  ".join([message, *input_tracker.format_warnings()]))
    return media


def plan_jobs(
    image_paths: Sequence[Path],
    sources: Mapping[Path, FrameSource],
    camera: Camera | None,
    corrected: bool | None,
    errors: list[str],
    has_mount: bool = False,
    band_files: Mapping[Path, BandFiles] | None = None,
) -> tuple[list[ImageJob], list[RasterJob], list[SourceJob]]:
    """Create a job for each input. An image whose lens correction conflicts with `camera` adds to `errors` instead."""
    source_paths = (path.absolute().parent / f"{source.stem}.x" for path, source in sources.items())
    stems = make_unique_stems([*image_paths, *source_paths])
    image_jobs, raster_jobs, find_metadata = [], [], MetadataFinder()
    for path, stem in zip(image_paths, stems, strict=False):
        files = band_files[path] if band_files else None
        if all(map(is_geotiff, files.values() if files else [path])):
            raster_jobs.append(RasterJob(path, stem, files))
            continue
        try:
            metadata = find_metadata(path) if has_mount or (camera and not corrected) else FrameMetadata()
            correction = resolve_undistortion(camera, metadata, path, corrected)
            image_jobs.append(ImageJob(path, stem, correction, metadata.camera, band_files=files))
        except DataError as error:
            errors.append(str(error))
    source_jobs = [
        create_source_job(source, stem, camera, corrected)
        for source, stem in zip(sources.values(), stems[len(image_paths) :], strict=True)
    ]
    return image_jobs, raster_jobs, source_jobs


def create_source_job(
    source: FrameSource, stem: str, camera: Camera | None, corrected: bool | None
) -> SourceJob:
    """Create the job of a video, bag or live source, for a model with `camera`."""
    return SourceJob(
        source, stem, resolve_undistortion(camera, FrameMetadata(source.name), source.name, corrected)
    )


def check_output_collisions(names: Sequence[str], inputs: Sequence[Path], output_directory: Path) -> None:
    """Raise `UsageError` if one of the output `names` occurs twice or would replace an input."""
    output_directory, input_paths = output_directory.resolve(), {path.resolve() for path in inputs}
    input_paths |= {path.parent for path in input_paths}
    counts = Counter(name.casefold() for name in names)
    for name in names:
        path = output_directory / name
        if path in input_paths:
            raise UsageError(
                f"{path} is an input, and the labels would replace it. Choose another output directory."
            )
        if counts[name.casefold()] > 1:
            raise UsageError(
                f"Two inputs would both be written to {path}. Rename one, or label them separately."
            )
