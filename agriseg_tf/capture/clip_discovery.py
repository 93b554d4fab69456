"""Opening videos and bags as clips, and grouping the clips into campaigns and recordings."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np

from agriseg_tf.camera import Camera
from agriseg_tf.data.frame_metadata import FrameMetadata
from agriseg_tf.data.recording_ids import parse_recording_id
from agriseg_tf.data.undistortion_policy import resolve_undistortion
from agriseg_tf.errors import DataError
from agriseg_tf.io.input_tracker import InputTracker
from agriseg_tf.io.paths import get_natural_sort_key
from agriseg_tf.media.card_layout import get_campaign_directory
from agriseg_tf.media.discovery import is_bag, list_clip_files, open_sources
from agriseg_tf.media.frame_source import FrameSource

# The longest gap between consecutive files of one recording.
_MAX_FILE_GAP_SECONDS = 0.5
_DIGEST_BLOCK_BYTES = 1 << 18


@dataclass(eq=False)
class Clip:
    """One video, or one camera topic of a bag.

    Attributes:
        metadata: The fields that all its frames share.
        undistortion: The camera that must undistort its frames, if any.
    """

    path: Path
    source: FrameSource
    campaign_directory: Path
    metadata: FrameMetadata
    undistortion: Camera | None = None

    def sample_frames(self, rate: float) -> Iterator[tuple[FrameMetadata, np.ndarray]]:
        """Yield `rate` raw frames per second, and at most one per millisecond, which names the frame's file."""
        last_time_ms = None
        for time, image in self.source.read_frames(rate):
            if last_time_ms is None or round(1000 * time) > last_time_ms:
                last_time_ms = round(1000 * time)
                yield replace(self.metadata, time=round(time, 6)), image

    def undistort_image(self, image: np.ndarray) -> np.ndarray:
        return self.undistortion.undistort_image(image) if self.undistortion else image


def open_clips(
    paths: Sequence[Path],
    input_tracker: InputTracker,
    errors: list[str],
    *,
    topic: str | None,
    bit_depth: int | None = None,
    existing_metadata: Iterable[FrameMetadata] = (),
) -> list[Clip]:
    """Open the clips, skip duplicates, and assign recording ids.

    Args:
        paths: Videos and bags.
        input_tracker: The command's inputs.
        errors: Receives a message for each clip that cannot be opened.
        topic: The camera topic, for bags that have several.
        bit_depth: The number of significant bits in the bags' 16-bit images.
        existing_metadata: That of frames extracted earlier, whose recording ids must not be reused.

    Returns:
        The clips, ordered by campaign, recording and file name.
    """
    clips: dict[str, Clip] = {}
    for path, source in open_sources(paths, topic, input_tracker, errors, bit_depth).items():
        digest = _compute_digest(path, source)
        if digest in clips:
            input_tracker.mark_skipped("copies", f"{path} (the same video as {clips[digest].path})")
            continue
        campaign_directory = get_campaign_directory(path.resolve() if path.is_dir() else path)
        name = source.stem + (path.suffix if path.is_file() else "") if is_bag(path) else path.name
        metadata = FrameMetadata(f"{campaign_directory.name}/{name}", digest=digest)
        clips[digest] = Clip(path, source, campaign_directory, metadata)
    recordings = _group_by_recording(list(clips.values()))
    _assign_recording_ids(recordings, existing_metadata)
    return [clip for _, recording_clips in recordings for clip in recording_clips]


def prepare_clips(
    clips: Sequence[Clip], camera: Camera | None, corrected: bool | None, errors: list[str]
) -> list[Clip]:
    """Decode each clip's first frame and resolve its undistortion, so that errors surface before the long work.

    Args:
        clips: The result of `open_clips`.
        camera: The camera that the frames must be undistorted with, if any.
        corrected: Whether the clips are already undistorted.
        errors: Receives a message for each clip that has no decodable frame.

    Returns:
        The other clips.

    Raises:
        DataError: If `camera` does not match a clip's aspect ratio.
    """
    readable_clips = []
    for clip in clips:
        try:
            with closing(clip.source.read_frames()) as frames:
                first_frame = next(frames)
        except DataError as error:
            errors.append(str(error))
            continue
        if undistortion := resolve_undistortion(camera, clip.metadata, clip.source.name, corrected):
            undistortion.check_size(first_frame.image.shape[:2], clip.source.name)
        readable_clips.append(
            replace(clip, metadata=replace(clip.metadata, camera=camera), undistortion=undistortion)
        )
    return readable_clips


def _group_by_recording(clips: Sequence[Clip]) -> list[tuple[str, list[Clip]]]:
    """Files belong to one recording if their names say so, or if one's clock continues from the other's."""
    campaigns = dict.fromkeys(clip.campaign_directory for clip in clips)
    campaign_indices = {campaign: index for index, campaign in enumerate(campaigns)}
    name_counts = Counter((clip.campaign_directory, clip.path.name) for clip in clips)
    groups: dict[tuple[Path, str, Path | None], list[Clip]] = defaultdict(list)
    previous_clip = key = None
    for clip in sorted(
        clips,
        key=lambda clip: (campaign_indices[clip.campaign_directory], get_natural_sort_key(clip.path.name)),
    ):
        if key is None or previous_clip is None or not _is_continuation(previous_clip, clip):
            stem = clip.path.resolve().name if clip.path.is_dir() else clip.path.stem
            # A camera that restarts its file numbering does so in a new directory.
            directory = clip.path.parent if name_counts[clip.campaign_directory, clip.path.name] > 1 else None
            key = clip.campaign_directory, parse_recording_id(stem) or stem, directory
        groups[key].append(clip)
        previous_clip = clip
    keys = sorted(groups, key=lambda key: (campaign_indices[key[0]], get_natural_sort_key(key[1])))
    return [(f"{key[0].name}/{key[1]}", groups[key]) for key in keys]


def _is_continuation(clip: Clip, next_clip: Clip) -> bool:
    if not clip.source.clock_range or not next_clip.source.clock_range:
        return False
    (start_time, end_time), (next_start_time, _) = clip.source.clock_range, next_clip.source.clock_range
    return (
        clip.path.parent == next_clip.path.parent
        and end_time - start_time >= 2 * _MAX_FILE_GAP_SECONDS
        and abs(end_time - next_start_time) < _MAX_FILE_GAP_SECONDS
    )


def _assign_recording_ids(
    recordings: Sequence[tuple[str, list[Clip]]], existing_metadata: Iterable[FrameMetadata]
) -> None:
    """If two memory cards have different files of the same name, the second's recording id gets a number."""
    digests = {(metadata.recording, metadata.video): metadata.digest for metadata in existing_metadata}
    for base_id, clips in recordings:
        for number in count(1):
            recording_id = base_id if number == 1 else f"{base_id} ({number})"
            if all(
                digests.get((recording_id, clip.metadata.video)) in (None, clip.metadata.digest)
                for clip in clips
            ):
                break
        for clip in clips:
            clip.metadata = replace(clip.metadata, recording=recording_id)
            digests[recording_id, clip.metadata.video] = clip.metadata.digest


def _compute_digest(path: Path, source: FrameSource) -> str:
    """Hash the topic, and each file's size and first, middle and last blocks. `frames.json` stores the result."""
    digest = hashlib.sha256(getattr(source, "topic", "").encode())
    for file_path in list_clip_files(path):
        size = file_path.stat().st_size
        digest.update(str(size).encode())
        with file_path.open("rb") as file:
            for position in (0, size // 2, max(0, size - _DIGEST_BLOCK_BYTES)):
                file.seek(position)
                digest.update(file.read(_DIGEST_BLOCK_BYTES))
    return digest.hexdigest()[:12]
