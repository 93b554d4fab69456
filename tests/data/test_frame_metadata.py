from pathlib import Path

import numpy as np
import pytest

from agriseg_tf.camera import Camera
from agriseg_tf.classes import FARM
from agriseg_tf.data import Dataset, write_image
from agriseg_tf.data.frame_metadata import (
    FrameMetadata,
    MetadataFinder,
    read_metadata_file,
    write_metadata_file,
)
from agriseg_tf.data.recording_ids import guess_recording_ids, parse_recording_id
from agriseg_tf.data.undistortion_policy import resolve_undistortion
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.media.card_layout import get_campaign_directory

CAMERA = Camera.load("gopro-hero3")
ROBOFLOW = "_jpg.rf.0123456789abcdef0123456789abcdef"


def test_only_files_of_the_same_recording_share_an_id():
    recordings = [
        ["GOPR0042", "GP010042", "GX020042_00001000", f"gh030042_00002000{ROBOFLOW}"],
        ["GH010043"],
        ["GHAA0001", "GHAA0002"],
        ["GHAB0003"],
        ["G0010007", "G0010008"],
        ["G0020009"],
        ["DJI_0012_001", "DJI_0012_002_00003000"],
        ["DJI_0013"],
        ["VID_20240501_101500_00_007", "VID_20240501_101500_10_008"],
        [f"north_mp4-1{ROBOFLOW}", f"north_mp4-20{ROBOFLOW}"],
    ]
    names = [set(map(parse_recording_id, stems)) for stems in recordings]
    assert all(len(ids) == 1 for ids in names) and len(set.union(*names) - {None}) == len(names)
    assert not any(map(parse_recording_id, ["IMG0010007", "0001TP_006690", "DJI_20240501101500_0001_D"]))


def test_guess_groups_numbered_files_by_prefix():
    stems = ["Seq05VD_f00030", "Seq05VD_f00060", "1216-GX010015_00060", "IMG_1", "IMG_2", "lone_1"]
    recordings = guess_recording_ids(stems, list(map(parse_recording_id, stems)))
    assert recordings == ["Seq05VD", "Seq05VD", "1216-GX010015", None, None, None]


@pytest.mark.parametrize("card_directory", ["", "DCIM/101GOPRO", "DCIM/DJI_001", "PRIVATE/AVCHD/BDMV/STREAM"])
def test_campaign_directory_skips_memory_card_directories(card_directory):
    assert get_campaign_directory(Path("/cards/june", card_directory, "00000.MTS")) == Path("/cards/june")


@pytest.mark.parametrize("name", ["a_00001000.png", f"a_00001000{ROBOFLOW}.jpg", "0a1b2c3d-a_00001000.jpg"])
def test_frame_is_undistorted_once_and_lost_metadata_requires_a_declaration(tmp_path, name):
    path = tmp_path / "train/images" / name
    write_image(path, np.zeros((9, 16, 3), np.uint8))
    (tmp_path / "train/frames.json").write_text('{"frames": ["of another tool"]}')
    metadata = MetadataFinder()(path)
    with pytest.raises(UsageError, match="`corrected=True` or `corrected=False`"):
        resolve_undistortion(CAMERA, metadata, path)
    assert [resolve_undistortion(CAMERA, metadata, path, corrected) for corrected in (True, False)] == [
        None,
        CAMERA,
    ]
    assert resolve_undistortion(None, metadata, path) is None

    for camera, expected in ((None, CAMERA), (CAMERA, None)):
        write_metadata_file(tmp_path, {"a_00001000": FrameMetadata("north/a.mp4", camera=camera)})
        assert resolve_undistortion(CAMERA, MetadataFinder()(path), path) == expected
    with pytest.raises(DataError, match="another camera"):
        resolve_undistortion(Camera.from_field_of_view((9, 16), (60, 100, 115)), MetadataFinder()(path), path)


def test_raw_dataset_and_its_masks_are_undistorted_once():
    mask = np.zeros((90, 160), np.uint8)
    mask[10:40, 20:50] = 5
    raw = Dataset.from_arrays(FARM, train=([np.dstack([mask * 50] * 3)], [mask]))
    [frame] = raw.adapt_to_camera(CAMERA).adapt_to_camera(CAMERA).frames("train")
    np.testing.assert_array_equal(frame.image(), CAMERA.undistort_image(raw.frames("train")[0].image()))
    assert set(np.unique(frame.mask())) == {0, 5}
    assert np.mean((frame.mask() == 5) == (frame.image()[..., 0] > 125)) > 0.999


def test_metadata_file_accepts_numbered_recordings_and_names_an_invalid_field(tmp_path):
    (tmp_path / "frames.json").write_text('{"version": 1, "frames": {"a": {"recording": 7, "time": 2}}}')
    assert read_metadata_file(tmp_path) == {"a": FrameMetadata(time=2, recording="7")}
    (tmp_path / "frames.json").write_text('{"version": 1, "frames": {"a": {"time": "noon"}}}')
    with pytest.raises(DataError, match=r"frames\.json.*\.time"):
        read_metadata_file(tmp_path)
