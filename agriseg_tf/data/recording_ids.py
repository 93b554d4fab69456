"""Recording ids from file names, following the naming schemes of cameras and labelling tools."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

# Pairs of a pattern and an id template. A pattern may match anywhere in a stem, since frames are named after their
# video.
_RECORDING_PATTERNS = [
    (re.compile(rf"(?<![A-Z0-9]){pattern}(?![0-9])", re.IGNORECASE), template)
    for pattern, template in (
        # GoPro's chapters: GOPR1234, GP011234, ... or GH011234, GH021234, ... X is HEVC, S is 360° and L a proxy.
        (r"G(?:OPR|[PHXSL][0-9]{2})([0-9]{4})", r"GOPR\1"),
        # GoPro's looping video: the letters name the loop, and the number prefix_counts its files.
        (r"G[HXSL]([A-Z]{2})[0-9]{4}", r"GH\1"),
        # GoPro's bursts and time lapses, and its older loops: G, the group, and the file's number.
        (r"G([0-9]{3})[0-9]{4}", r"G\1"),
        # DJI's parts: DJI_0012_001, DJI_0012_002, ...
        (r"DJI_([0-9]{4})(?:_[0-9]{3})?", r"DJI_\1"),
        # Insta360: every lens, proxy and part of a recording contains its start time.
        (r"(?:VID|LRV)_([0-9]{8}_[0-9]{6})_[01]{2}_[0-9]{3}", r"VID_\1"),
        # Roboflow's frames of an uploaded video: drive_mp4-12.
        (r"^(.+)_(?:mp4|mov|avi|mkv)-[0-9]+", r"\1"),
    )
]
# Roboflow renames a.jpg to a_jpg.rf.HASH.jpg at each upload. Label Studio adds a hash prefix, which is not a date.
_TOOL_AFFIX_PATTERN = re.compile(
    r"^(?!20[0-9]{2}[01][0-9][0-3][0-9])[0-9a-f]{8}(?:-|__)"
    r"|(?:_(?:jpe?g|png))+(?:\.rf\.[0-9a-z]+)(?:(?:_(?:jpe?g|png))*\.rf\.[0-9a-z]+)*$",
    re.IGNORECASE,
)
_NUMBERED_STEM_PATTERN = re.compile(
    r"(?!(?:img|image|frame|dsc|photo|pic)s?[-_][0-9]+$)(.+)[-_][a-z]{0,5}[0-9]+", re.IGNORECASE
)


def parse_recording_id(stem: str) -> str | None:
    """Return the recording id in the `stem` of a video or image, or None if it follows no known naming scheme."""
    for pattern, template in _RECORDING_PATTERNS:
        if match := pattern.search(get_original_stem(stem)):
            return match.expand(template).upper()
    return None


def guess_recording_ids(stems: Sequence[str], known: Sequence[str | None]) -> list[str | None]:
    """Group frames into recordings that are named after their files. This is a heuristic, for use only on request.

    Args:
        stems: Each frame's file stem.
        known: Each frame's recording id, or None. Frames without one are grouped if their stems differ only in a
            numeric suffix.

    Returns:
        Each frame's recording id, or None.
    """
    prefixes = [
        match and match[1]
        for match in (_NUMBERED_STEM_PATTERN.fullmatch(get_original_stem(stem)) for stem in stems)
    ]
    prefix_counts, prefixes_by_recording, recordings_by_prefix = (
        Counter(prefixes),
        defaultdict(set),
        defaultdict(set),
    )
    for prefix, recording in zip(prefixes, known, strict=True):
        prefixes_by_recording[recording].add(prefix)
        recordings_by_prefix[prefix].add(recording)

    def choose_id(prefix: str | None, recording: str | None) -> str | None:
        if recording is None:
            return prefix if prefix_counts[prefix] > 1 else None
        is_one_to_one = len(prefixes_by_recording[recording]) == len(recordings_by_prefix[prefix]) == 1
        return prefix if prefix and is_one_to_one and parse_recording_id(prefix) == recording else recording

    return list(map(choose_id, prefixes, known))


def get_original_stem(stem: str) -> str:
    """Return an image's `stem` without the prefix or suffix that a labelling tool added."""
    return _TOOL_AFFIX_PATTERN.sub("", stem)
