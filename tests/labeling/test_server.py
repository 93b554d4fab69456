import errno
import json
import os
import signal
import subprocess
import sys
import urllib.request
from types import SimpleNamespace

import numpy as np
import pytest

from agriseg_tf import data, models
from agriseg_tf.camera import Camera
from agriseg_tf.capture import extract_frames
from agriseg_tf.classes import VOID, ClassSet
from agriseg_tf.errors import UsageError
from agriseg_tf.labeling import AnnotationStore, LabelServer, annotation_store
from agriseg_tf.labeling.access_token import derive_access_token
from agriseg_tf.labeling.annotation_store import UNLABELED
from agriseg_tf.labeling.model_prior import ModelPrior
from agriseg_tf.media.video.writer import open_video_writer
from agriseg_tf.teaching.starting_model import StartingModel, read_starting_model
from tests.helpers.fuzzing import get_fuzz_iterations, mutate_bytes
from tests.labeling.server_client import wait_until

FIRST_PIXEL_EDIT = [[0, 1, UNLABELED, 1]]


def test_edit_is_on_disk_when_the_response_arrives(start_server, root):
    assert start_server().send_edit(1, [[3, 2, UNLABELED, 1], [5, 1, UNLABELED, 2]])[0] == 200
    [frame] = data.load(root).frames("train")
    assert frame.mask()[0, 2:7].tolist() == [VOID, 1, 1, 2, VOID]


def test_conditional_edit_keeps_later_strokes(start_server):
    client = start_server()
    client.send_edit(0, [[0, 4, UNLABELED, 1]])
    client.send_edit(0, [[2, 3, UNLABELED, 2]])
    client.send_edit(0, [[0, 4, 1, UNLABELED]], "replace")
    assert client.fetch_map(0)[0, :6].tolist() == [UNLABELED, UNLABELED, 2, 2, 2, UNLABELED]


def test_resent_answer_counts_as_applied_and_a_blocked_one_does_not(start_server):
    client = start_server()
    responses = [
        client.send_edit(0, FIRST_PIXEL_EDIT, f"replace?time={timestamp}") for timestamp in (5, 5, 6)
    ]
    assert [json.loads(body)["isApplied"] for _, body in responses] == [True, True, False]


def test_mask_written_by_another_program_is_not_overwritten(start_server, root, classes, ground_truth):
    client = start_server()
    client.send_edit(0, FIRST_PIXEL_EDIT)
    data.write_mask(root / "masks/drive_0.png", ground_truth, classes)
    client.send_edit(0, [[0, 1, 1, 2]])
    ground_truth[0, 0] = 2
    np.testing.assert_array_equal(data.read_mask(root / "masks/drive_0.png", classes), ground_truth)


def test_unreadable_mask_is_not_modified(start_server, root, ground_truth):
    data.write_image(path := root / "masks/drive_0.png", ground_truth + 40)
    content, client = path.read_bytes(), start_server()
    status, message = client.send_edit(0, FIRST_PIXEL_EDIT)
    assert status == 422 and b"drive_0.png" in message and b"id 41" in message
    assert path.read_bytes() == content
    assert client.send_edit(1, FIRST_PIXEL_EDIT)[0] == 200


@pytest.mark.parametrize("failing_function", ["write_ids", "write_unlabelled_index"])
def test_edit_can_be_resent_after_a_full_disk(start_server, root, monkeypatch, failing_function):
    client = start_server()
    client.send_edit(1, FIRST_PIXEL_EDIT)

    def raise_no_space(path, *_, **__):
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    with monkeypatch.context() as patch:
        patch.setattr(annotation_store, failing_function, raise_no_space)
        status, message = client.send_edit(0, [[0, 2, UNLABELED, 1]])
    assert status == 507 and b"No space left" in message
    assert client.send_edit(0, [[0, 2, UNLABELED, 1]])[0] == 200
    assert json.loads((root / "to_label.json").read_text())["frames"] == ["drive_2"]
    assert client.fetch_map(0)[0, :3].tolist() == [1, 1, UNLABELED]


def test_cross_origin_and_malformed_requests_are_rejected(start_server, root):
    client = start_server()
    assert client.server.socket.getsockname()[0] == "127.0.0.1"
    for headers in (
        {"Host": "farm.example"},
        {"Host": f"127.0.0.1.farm.example:{client.port}"},
        {"Origin": "http://farm.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ):
        assert client.call_frame_api(0, "image", headers=headers)[0] == 403
        assert client.send_edit(0, FIRST_PIXEL_EDIT, headers=headers)[0] == 403
    prefix = f"/{client.server.access_token}"
    tunnel_headers = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    assert client.send_request(f"{prefix}/", headers=tunnel_headers)[0] == 200
    for path in ("/images/drive_0.png", "/../server.py", "/api/frames/0123/image", "/api/frames/../image"):
        assert client.send_request(prefix + path)[0] == 404
    assert client.send_edit(0, FIRST_PIXEL_EDIT, headers={"Content-Type": "text/plain"})[0] == 400
    for run in ([0, 1, UNLABELED, 3], [19_199, 2, UNLABELED, 1], [2**32 - 1, 2, UNLABELED, 1], [0, 1, 1]):
        assert client.send_edit(0, [run])[0] == 400
    for resource in ("regions?count=0", "thumbnail?y=120", "thumbnail?x=-1"):
        assert client.call_frame_api(0, resource)[0] == 400
    for body in (b"", b"\xff", b'{"classes": 3}'):
        assert client.call_api("classes", body)[0] == 400
    assert [path.name for path in root.glob("[!.]*")] == ["images"]


def test_edit_for_an_outdated_class_order_is_rejected(start_server, root, classes):
    client = start_server()
    client.send_edit(0, [[0, 1, UNLABELED, 0]])
    version = client.store.version
    ClassSet(classes.entries[::-1]).write(root / "classes.csv")
    assert client.fetch_map(0)[0, 0] == 2
    assert client.send_edit(0, [[1, 1, UNLABELED, 0]], f"paint?version={version}")[0] == 409


def test_requests_that_need_classes_fail_cleanly_without_them(start_server, root):
    client = start_server(classes=None)
    for status, message in (client.call_api("learner"), client.send_edit(0, FIRST_PIXEL_EDIT)):
        assert status == 400 and b"no class list yet" in message
    assert [path.name for path in root.glob("[!.]*")] == ["images"]


def test_nothing_is_read_or_written_without_the_access_token(start_server, root, tmp_path, make_image):
    client = start_server()
    token, edit = client.server.access_token, np.array(FIRST_PIXEL_EDIT, "<u4").tobytes()
    for prefix in ("", "/", f"/{token[:-1]}", f"/{token}0", f"/{'0' * len(token)}"):
        for path in ("/", "/paint_page.js", "/api/dataset", f"/api/frames/{client.frame_keys[0]}/image"):
            status, body = client.send_request(prefix + path)
            assert status == 403 and token.encode() not in body
        assert client.send_request(f"{prefix}/api/frames/{client.frame_keys[0]}/paint", edit)[0] == 403
    assert not (root / "masks").exists()

    client.stop_server()
    data.write_image(tmp_path / "other/a.png", make_image())
    key, other_key = AnnotationStore(root).key, AnnotationStore(tmp_path / "other").key
    assert derive_access_token(key) == token != derive_access_token(other_key)
    [key_path] = (tmp_path / "cache").glob("*.key")
    assert key_path.stat().st_mode & 0o777 == 0o600
    key_path.chmod(0o644)
    assert derive_access_token(key) != token


def test_edits_apply_in_timestamp_order_across_restarts(start_server):
    rng, client = np.random.default_rng(0), start_server()
    runs = {
        int(timestamp): [*rng.integers(1, 12, 2), UNLABELED, rng.integers(3)]
        for timestamp in rng.permutation(12) + 1
    }
    undone_timestamps = list(runs)[::3]
    requests = [(f"paint?time={timestamp}", run) for timestamp, run in runs.items()]
    requests += [
        (f"replace?time={100 + timestamp}&undoes={timestamp}", [0, 30, runs[timestamp][3], UNLABELED])
        for timestamp in undone_timestamps
    ]
    for step, (resource, run) in enumerate(requests + requests[:2]):
        if step % 5 == 4:
            client.stop_server()
            client = start_server()
        assert client.send_edit(0, [run], resource)[0] == 200
    expected = np.full(30, UNLABELED)
    for timestamp in sorted(runs.keys() - undone_timestamps):
        start, length, _, value = runs[timestamp]
        expected[start : start + length] = value
    np.testing.assert_array_equal(client.fetch_map(0)[0, :30], expected)


def test_second_server_on_the_same_dataset_or_port_is_rejected(start_server, root, tmp_path, make_image):
    port = start_server().port
    with pytest.raises(UsageError, match="being labelled already"):
        LabelServer(AnnotationStore(root))
    data.write_image(tmp_path / "other/a.png", make_image())
    with pytest.raises(UsageError, match="`port`"):
        LabelServer(AnnotationStore(tmp_path / "other"), port=port)


def test_proposals_learn_from_other_frames_and_are_not_saved(start_server, root, ground_truth):
    (root / "images/drive_2.png").write_bytes(b"truncated")
    client = start_server()
    client.send_answers(0, dict(np.ndenumerate(ground_truth)))
    wait_until(lambda: np.mean(client.fetch_map(1, "proposal") == ground_truth) > 0.98)
    assert [path.name for path in (root / "masks").iterdir()] == ["drive_0.png"]


@pytest.mark.slow
def test_proposals_follow_the_models_classes_by_name_and_through_a_rename(
    start_server, root, classes, make_image
):
    model_classes = ClassSet.from_names(classes.names[::-1])
    model = models.Softmax(model_classes, backbone="fast", image_size=(64, 96), weights=None)
    client = start_server(model=model)
    expected = 2 - model.predictor(make_image(0)[None]).labels[0]
    wait_until(lambda: np.mean(client.fetch_map(0, "proposal") == expected) > 0.999)
    renamed_classes = [{"name": f"new {name}", "sources": [name]} for name in classes.names]
    client.fetch_json("classes", json.dumps({"classes": renamed_classes}).encode())
    wait_until(lambda: np.mean(client.fetch_map(0, "proposal") == expected) > 0.999)
    client.stop_server()
    with pytest.raises(UsageError, match="include none"):
        LabelServer(AnnotationStore(root), model)


def test_prediction_of_a_model_with_a_camera_is_aligned_with_the_raw_frame(make_image, classes, root):
    model_labels = np.broadcast_to(np.arange(160) >= 40, (1, 120, 160)).astype(np.int32)
    model = SimpleNamespace(
        classes=ClassSet.from_names(["left", "right"]),
        camera=Camera.from_field_of_view((120, 160), (120, 90, 150)),
        bands=None,
        predictor=SimpleNamespace(
            predict_with_grid_scores=lambda images: (model_labels, np.eye(2)[model_labels])
        ),
    )
    prior = ModelPrior(model, {"left": "Crop"})
    prediction = prior.predict_prior(root / "images/drive_0.png", make_image(), classes)
    undistorted_labels = model.camera.undistort_mask(prediction.labels)
    assert np.mean(undistorted_labels == np.where(np.arange(160) >= 40, UNLABELED, 1)) > 0.95
    assert prediction.labels[60, 38] == UNLABELED != prediction.labels[60, 25]
    np.testing.assert_array_equal(prediction.scores[..., 1] == 1, prediction.labels == 1)
    assert "right" in prior.get_warnings(classes)[0]


@pytest.mark.slow
def test_killed_command_keeps_its_edits_classes_and_starting_model(root, tmp_path):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    command = [sys.executable, "-m", "agriseg_cli", "label", str(root), "--port", "0", "--model", "offroad"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[1]
            description = json.load(opener.open(url + "api/dataset"))
            sky_index = [entry["name"] for entry in description["classes"]].index("sky")
            edit = np.array([0, 5, UNLABELED, sky_index], "<u4").tobytes()
            edit_url = f"{url}api/frames/{description['frames'][2]['key']}/paint"
            opener.open(
                urllib.request.Request(edit_url, edit, {"Content-Type": "application/octet-stream"})
            ).close()
        finally:
            process.send_signal(signal.SIGKILL)
    dataset = data.load(root)
    assert dataset.class_frequencies()[dataset.classes.names.index("sky")] == 1
    assert read_starting_model(root) == StartingModel("offroad", {})
    LabelServer(AnnotationStore(root)).server_close()


def test_mutated_edit_is_applied_completely_or_rejected(start_server, root):
    client, expected = start_server(), np.full(120 * 160, UNLABELED)
    valid_edit = np.array([[5, 300, UNLABELED, 1], [200, 4000, 1, 2]], "<u4").tobytes()
    for rng in get_fuzz_iterations(20):
        edit, resource = mutate_bytes(valid_edit, rng), rng.choice(["paint", "replace"])
        status, _ = client.call_frame_api(0, resource, edit)
        assert status in (200, 400)
        runs = np.frombuffer(edit, "<u4").reshape(-1, 4).tolist() if status == 200 else []
        for start, length, old_value, new_value in runs:
            run = expected[start : start + length]
            run[(run == old_value) | (resource == "paint")] = new_value
        np.testing.assert_array_equal(client.fetch_map(0).ravel(), expected)
    data.load(root)


@pytest.mark.parametrize("earlier_edit_count", [0, 1])
def test_frames_added_while_serving_are_indexed_as_unlabeled(
    start_server, root, make_image, tmp_path, earlier_edit_count
):
    client = start_server()
    for _ in range(earlier_edit_count):
        client.send_edit(0, FIRST_PIXEL_EDIT)
    with open_video_writer(tmp_path / "later.mp4", 1) as write_frame:
        write_frame(make_image(7))
    extract_frames(tmp_path / "later.mp4", root)
    if earlier_edit_count:
        data.load(root)
    client.send_edit(1, FIRST_PIXEL_EDIT)
    assert len(data.load(root).unlabelled_frames) == 3 - earlier_edit_count
