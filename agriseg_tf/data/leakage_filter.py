"""Excluding unlabelled frames that would leak the val or test split into training."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING

from agriseg_tf.data.frame_metadata import FrameMetadata, format_frame_stem
from agriseg_tf.data.recording_ids import get_original_stem
from agriseg_tf.data.undistortion_policy import has_lost_metadata
from agriseg_tf.io.paths import get_natural_sort_key

if TYPE_CHECKING:
    from agriseg_tf.data.dataset import Frame

_MARGIN_SECONDS = 3


class LeakageFilter:
    """Excludes the images of val and test, and all other frames of their recordings.

    A fallback validation split can be the final segment of a sequence whose other frames are in "train". Then only
    that segment is excluded, with a margin of 3 seconds.

    Args:
        splits: The dataset's frames.
        has_fallback_val: Whether "val" was held out of the training frames.
    """

    def __init__(self, splits: Mapping[str, Sequence[Frame]], has_fallback_val: bool) -> None:
        train_sequences = {_get_sequence_id(frame.metadata, frame.name) for frame in splits.get("train", ())}
        self._image_keys: set[str] = set()
        self._excluded_sequences: set[str] = set()
        # Maps a video's digest, or the current id of a moved recording, to its sequence id in the dataset.
        self._aliases: dict[str, str] = {}
        sort_keys: dict[str, list[list[str | int]]] = defaultdict(list)
        for split in ("val", "test"):
            for frame in splits.get(split, ()):
                sequence = _get_sequence_id(frame.metadata, frame.name)
                self._image_keys.add(frame.image_key)
                if frame.metadata.digest:
                    self._aliases[frame.metadata.digest] = sequence
                if split == "val" and has_fallback_val and sequence in train_sequences:
                    sort_keys[sequence] += [
                        _get_sort_key(frame.metadata, frame.name, offset)
                        for offset in (-_MARGIN_SECONDS, _MARGIN_SECONDS)
                    ]
                else:
                    self._excluded_sequences.add(sequence)
        self._excluded_segments = {sequence: (min(keys), max(keys)) for sequence, keys in sort_keys.items()}

    @property
    def key(self) -> str:
        """A string that identifies the held-out images, for use in a cache key."""
        return repr(sorted(self._image_keys))

    def register_videos(self, videos: Iterable[FrameMetadata]) -> None:
        """Match moved or renamed recordings to the dataset's, by the digest of any one of their `videos`."""
        for video in videos:
            if video.recording and video.digest in self._aliases:
                self._aliases[video.recording] = self._aliases[video.digest]

    def excludes_frame(self, frame: Frame) -> bool:
        """Return whether `frame` overlaps the val or test split, by its content or its metadata."""
        return frame.image_key in self._image_keys or self.excludes_metadata(frame.metadata, frame.name)

    def excludes_metadata(
        self, metadata: FrameMetadata, name: str, *, follows_clock_jump: bool = False
    ) -> bool:
        """Return whether a frame overlaps the val or test split, using only its `metadata` and file `name`.

        If `metadata.video` is set and `metadata.time` is None, return whether the entire recording is excluded.
        A frame that `follows_clock_jump` overlaps any segment of its recording, since datasets of earlier releases
        count the jump as elapsed time.
        """
        sequence = _get_sequence_id(metadata, name)
        # A recording id that was parsed from an image's name has no campaign prefix.
        unprefixed = metadata.recording and metadata.recording.rpartition("/")[2]
        candidates = sequence, self._aliases.get(sequence), unprefixed
        if not self._excluded_sequences.isdisjoint(candidates):
            return True
        if metadata.video is not None and metadata.time is None:
            return False
        segments = [self._excluded_segments[key] for key in candidates if key in self._excluded_segments]
        return any(
            follows_clock_jump or start <= _get_sort_key(metadata, name) <= end for start, end in segments
        )


def _get_sequence_id(metadata: FrameMetadata, name: str) -> str:
    """Return the frame's recording id, or else the video stem in its name, or else its directory."""
    path = PurePath(name)
    if not metadata.recording and has_lost_metadata(metadata, name):
        return get_original_stem(path.stem).rpartition("_")[0]
    return metadata.recording or f"{path.parent}/"


def _get_sort_key(metadata: FrameMetadata, name: str, offset_seconds: float = 0) -> list[str | int]:
    if metadata.video and isinstance(metadata.time, int | float):
        stem = format_frame_stem(PurePath(metadata.video).stem, max(metadata.time + offset_seconds, 0))
    else:
        stem = get_original_stem(PurePath(name).stem)
    return get_natural_sort_key(stem)
