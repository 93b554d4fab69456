"""The inputs that `predict` takes, and the files that it writes and preserves."""

import csv
import datetime
import os
import shutil
import signal
import threading

import keras
import numpy as np
import pytest

import agriseg_tf as ag
from agriseg_tf.camera import Camera
from agriseg_tf.classes import ClassSet
from agriseg_tf.data import read_mask, write_image
from agriseg_tf.errors import UsageError
from agriseg_tf.media.video.reader import VideoFileSource
from agriseg_tf.media.video.writer import open_video_writer
from agriseg_tf.prediction import Stream, batch, predict_files
from tests.helpers import rosbag_factory


@pytest.fixture(scope="module")
def model(scenes):
    keras.utils.set_random_seed(0)
    model = ag.models.Softmax(scenes.classes, backbone="paper", image_size=(16, 24))
    rng = np.random.default_rng(0)
    model.set_weights([weights + rng.normal(0, 0.02, weights.shape) for weights in model.get_weights()])
    return model


@pytest.fixture(scope="module")
def stream(model):
    return Stream(model)


@pytest.fixture(autouse=True)
def shared_stream(stream, monkeypatch):
    """Reuse one `Stream`, so that the model is traced once."""
    monkeypatch.setattr(
        batch,
        "Stream",
        lambda model, **options: Stream(model, **options) if options["frame_by_frame"] else stream,
    )


@pytest.fixture(scope="module")
def images(scenes):
    """A slow pan."""
    return [np.roll(scenes.frames("train")[0].image()[:45], shift, 1) for shift in range(4)]


def write_video(path, images, times=(0, 0.1, 0.2, 0.35)):
    with open_video_writer(path, 10) as write_frame:
        for image, time in zip(images, times, strict=False):
            write_frame(image, time)
    return path


def write_camera_bag(path, images, kind="sqlite"):
    messages = [rosbag_factory.create_image_message(image, "rgb8") for image in images]
    return rosbag_factory.write_bag(path, {"/camera": messages}, kind)


def read_bag_messages(path):
    """Return each topic's messages, by the last component of its name."""
    with pytest.importorskip("rosbags.highlevel").AnyReader([path]) as bag:
        return {
            topic.rpartition("/")[2]: [
                bag.deserialize(data, info.msgtype) for *_, data in bag.messages(info.connections)
            ]
            for topic, info in bag.topics.items()
        }


def list_visible_names(directory):
    return sorted(path.name for path in directory.glob("[!.]*"))


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize("frame_by_frame", [False, True])
def test_video_is_labeled_by_the_stream_and_keeps_its_timestamps(
    model, stream, images, tmp_path, frame_by_frame
):
    video = write_video(tmp_path / "a.mp4", images)
    assert predict_files(model, video, tmp_path / "out", frame_by_frame=frame_by_frame).frame_count == 4
    stream.reset()
    rows = read_csv_rows(tmp_path / "out/a_times.csv")
    for row, frame in zip(rows, VideoFileSource(video).read_frames(), strict=True):
        if frame_by_frame:
            expected = model.predict_on_batch(frame.image[None])[0]
        else:
            expected = stream(frame.image, frame.time).labels
        np.testing.assert_array_equal(read_mask(tmp_path / "out/a" / row["file"], model.classes), expected)
        assert float(row["time"]) == pytest.approx(frame.time)


def test_stream_rejects_invalid_arguments_with_usage_errors(stream, images):
    with pytest.raises(UsageError, match="uint8 RGB"):
        stream(images[0] / 255)
    with pytest.raises(UsageError, match="number of seconds"):
        stream(images[0], datetime.datetime.now())


def test_every_input_is_labeled_or_reported(model, images, tmp_path):
    card = tmp_path / "card"
    camera_video = write_video(card / "DCIM/100GOPRO/b.mp4", images[:1])
    shutil.move(write_video(tmp_path / "a.mp4", images[:1]), camera_video.with_name("a.3gp"))
    for name in ("c.jfif", "older/d.jpg"):
        write_image(card / name, images[0])
    write_image(card / "e.tif", np.dstack([images[0], images[0][..., 0]]))
    for name in ("f.HEIC", "g.txt"):
        (card / name).write_text("not an image")
    for overwrite in (False, True):
        summary = predict_files(model, card, card, overwrite=overwrite)
        assert summary.frame_count == 4 and len(summary.errors) == 1 and "f.HEIC" in summary.errors[0]
        assert all(name in " ".join(summary.warnings) for name in ("d.jpg", "e.tif", "g.txt"))


def test_overwrite_replaces_exactly_the_files_in_the_manifest(model, images, tmp_path):
    write_image(tmp_path / "in/a.jpg", images[0])
    write_video(tmp_path / "in/b.mp4", images[:1])
    predict_files(model, tmp_path / "in", output_directory := tmp_path / "out", overlay=True)
    with pytest.raises(UsageError, match="overwrite"):
        predict_files(model, tmp_path / "in", output_directory)
    predict_files(model, tmp_path / "in", output_directory, overwrite=True)
    assert list_visible_names(output_directory) == ["a.png", "b", "b_times.csv", "classes.csv"]
    shutil.rmtree(output_directory / ".agriseg")
    with pytest.raises(UsageError, match=r"a\.png, which it did not write"):
        predict_files(model, tmp_path / "in", output_directory, overwrite=True)


def test_class_list_is_written_and_shared_by_later_commands(model, images, tmp_path, monkeypatch):
    output_directory = tmp_path / "out"
    for name in "abc":
        write_image(tmp_path / f"{name}.jpg", images[0])
    for name in "ab":
        predict_files(model, tmp_path / f"{name}.jpg", output_directory)
    assert ClassSet.read(output_directory / "classes.csv").entries == model.classes.entries

    monkeypatch.setattr(model, "classes", ClassSet.from_names(model.classes.names[::-1]))
    with pytest.raises(UsageError, match=r"needs another classes\.csv"):
        predict_files(model, tmp_path / "c.jpg", output_directory)
    assert list_visible_names(output_directory) == ["a.png", "b.png", "classes.csv"]
    predict_files(model, tmp_path / "c.jpg", output_directory, overwrite=True)
    assert ClassSet.read(output_directory / "classes.csv") == model.classes


def test_nothing_is_written_if_no_input_is_readable(model, tmp_path):
    (tmp_path / "a.jpg").write_text("not an image")
    assert (
        predict_files(model, tmp_path / "a.jpg", tmp_path / "out").errors and not (tmp_path / "out").exists()
    )


def test_only_raw_frames_are_undistorted(model, images, tmp_path, monkeypatch):
    camera = Camera.load("gopro-hero3")
    monkeypatch.setattr(model, "camera", camera)
    raw = ag.data.Dataset.from_arrays(model.classes, train=(images[:1], [np.zeros((45, 80), np.uint8)]))
    raw.save(tmp_path / "raw")
    raw.adapt_to_camera(camera).save(tmp_path / "undistorted")
    expected = model.predict_on_batch(camera.undistort_image(images[0])[None])[0]
    assert (expected != model.predict_on_batch(images[0][None])[0]).any()
    for name in ("raw", "undistorted"):
        predict_files(model, tmp_path / name / "train/images", tmp_path / f"{name}_labels")
        np.testing.assert_array_equal(
            read_mask(tmp_path / f"{name}_labels/train_0000.png", model.classes), expected
        )
    assert Camera.load(tmp_path / "raw_labels/camera.json") == camera
    assert not (tmp_path / "undistorted_labels/camera.json").exists()


@pytest.mark.parametrize("kind", ["ros1", "sqlite"])
def test_bag_produces_a_nav2_bag_with_the_input_stamps(model, stream, images, tmp_path, kind):
    pytest.importorskip("rosbags")
    summary = predict_files(model, write_camera_bag(tmp_path / "drive", images[:2], kind), tmp_path / "out")
    assert (summary.frame_count, summary.warnings) == (2, [])
    messages = read_bag_messages(tmp_path / "out/drive_bag")
    names = {entry.class_id: entry.class_name for entry in messages["label_info"][0].class_map}
    stream.reset()
    for index, (mask, confidence) in enumerate(zip(messages["mask"], messages["confidence"], strict=True)):
        expected, stamp = stream(images[index], index / 10), mask.header.stamp
        assert stamp.sec * 10**9 + stamp.nanosec == rosbag_factory.START_TIME_NS + index * 10**8
        assert mask.header.frame_id == "optical" and mask.header == confidence.header
        assert mask.encoding == confidence.encoding == "mono8"
        assert [names[value] for value in mask.data] == [
            model.classes.names[label] for label in expected.labels.flat
        ]
        np.testing.assert_allclose(confidence.data / 255, expected.confidence.ravel(), atol=0.003)
    assert read_csv_rows(tmp_path / "out/drive_times.csv")[1]["stamp"] == "1700000000.100000000"


def test_bag_mask_is_unlabeled_for_a_covered_or_frozen_camera(model, images, tmp_path):
    pytest.importorskip("rosbags")
    # At 10 frames a second, the eleventh identical frame is one second after the first.
    predict_files(
        model, write_camera_bag(tmp_path / "drive", [0 * images[0], *[images[0]] * 12]), tmp_path / "out"
    )
    masks = [message.data for message in read_bag_messages(tmp_path / "out/drive_bag")["mask"]]
    assert all((mask == 255).all() for mask in (masks[0], masks[-1]))
    assert all((mask != 255).all() for mask in masks[1:11])


def test_input_options_require_a_live_source(model, tmp_path):
    with pytest.raises(UsageError, match="no input is live"):
        predict_files(model, tmp_path, tmp_path / "out", input_options={"framerate": "30"})


def test_live_source_rejects_a_second_writer_and_finishes_its_files_on_sigint(model, images, tmp_path):
    os.mkfifo(tmp_path / "camera")
    write_image(tmp_path / "a.jpg", images[0])
    finished, output_directory, handler = threading.Event(), tmp_path / "out", signal.getsignal(signal.SIGINT)
    second_writer_errors = []

    def write_concurrently():
        try:
            predict_files(model, tmp_path / "a.jpg", output_directory)
        except UsageError as error:
            second_writer_errors.append(str(error))

    def send_frames():
        with (tmp_path / "camera").open("wb", 0) as pipe:
            while not (output_directory / "camera/000001.png").exists() and not finished.wait(0.02):
                pipe.write((tmp_path / "a.jpg").read_bytes())
            if not finished.is_set():
                (second_writer := threading.Thread(target=write_concurrently, daemon=True)).start()
                second_writer.join(60)
                os.kill(os.getpid(), signal.SIGINT)
            finished.wait()

    threading.Thread(target=send_frames, daemon=True).start()
    try:
        summary = predict_files(model, tmp_path / "camera", output_directory, overlay=True)
    finally:
        finished.set()
    assert f"predict on the live source {tmp_path / 'camera'}" in second_writer_errors[0]
    label_names = list_visible_names(output_directory / "camera")
    assert [row["file"] for row in read_csv_rows(output_directory / "camera_times.csv")] == label_names
    overlay_frames = list(VideoFileSource(output_directory / "camera_overlay.mp4").read_frames())
    assert len(overlay_frames) == len(label_names) == summary.frame_count
    assert (
        not summary.errors and summary.latency.frame_rate > 0 and signal.getsignal(signal.SIGINT) is handler
    )
    assert predict_files(model, tmp_path / "a.jpg", output_directory).frame_count == 1
