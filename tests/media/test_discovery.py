import shutil

import numpy as np
import pytest

from agriseg_cli.main import main
from agriseg_tf.capture import Footage
from agriseg_tf.data import write_image
from agriseg_tf.errors import DataError
from agriseg_tf.io.input_tracker import InputTracker
from agriseg_tf.io.output_directory import open_output
from agriseg_tf.media.discovery import find_media
from tests.helpers.rosbag_factory import create_image_message, write_bag
from tests.helpers.video_factory import create_indexed_image, create_video


def write_outputs(directory, command, *names):
    """Write files as `command` would, so that the directory's manifest lists them."""
    with open_output(directory, command) as output, output.replace_atomically(*names) as staging_directory:
        for index, name in enumerate(names):
            path = staging_directory / name
            if name.endswith(".mp4"):
                create_video(path, 5, first_index=100)
            elif name.endswith("_bag"):
                write_bag(path, {"/mask": [create_image_message(np.zeros((8, 8), np.uint8), "mono8")]})
            else:
                write_image(path, create_indexed_image(200 + index))


def find_names(*inputs):
    media = find_media(InputTracker(inputs))
    return sorted(path.name for path in media.images + media.clips)


@pytest.mark.parametrize("output_name", [".", "labels"])
def test_frames_and_footage_skip_and_name_predictions(tmp_path, capsys, output_name):
    drives = create_video(tmp_path / "drives/a.mp4", 5).parent
    write_outputs(drives / output_name, "predict", "a_overlay.mp4", "a/000000.png", "a_bag")
    assert main(["frames", str(drives), "-o", str(tmp_path / "frames")]) == 0
    assert [path.name for path in tmp_path.glob("frames/images/*")] == ["a_00000000.jpg"]
    footage = Footage(drives)
    assert [metadata.video for metadata, _ in footage] == ["drives/a.mp4"]
    for warnings in ("".join(capsys.readouterr()), " ".join(footage.notes)):
        assert "predictions, overlays" in warnings and "000000.png" in warnings


def test_predictions_are_recognized_from_below_by_link_and_after_a_copy_or_edit(tmp_path, monkeypatch):
    write_outputs(tmp_path / "labels", "predict", "a_overlay.jpg", "drive/000000.png")
    copy = shutil.copytree(tmp_path / "labels", tmp_path / "copy")
    write_image(copy / "drive/000000.png", create_indexed_image(1))
    write_image(copy / "drive/camera.png", create_indexed_image(2))
    (tmp_path / "link.jpg").symlink_to(copy / "a_overlay.jpg")
    assert find_names(tmp_path) == find_names(copy / "drive", copy / "a_overlay.jpg") == ["camera.png"]
    monkeypatch.chdir(copy / "drive")
    assert find_names(".") == ["camera.png"]
    with pytest.raises(DataError, match=r"no video, bag or image.*a_overlay\.jpg"):
        Footage(tmp_path / "labels")


def test_reports_are_skipped_but_frames_and_datasets_are_not(tmp_path):
    write_outputs(tmp_path / "report", "evaluate", "confusion.png")
    write_outputs(tmp_path / "demo", "demo", "history.png", "data/test/images/scene.png")
    write_outputs(tmp_path / "frames", "frames", "images/frame.jpg")
    assert find_names(tmp_path) == ["frame.jpg", "scene.png"]
