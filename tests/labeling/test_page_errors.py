"""The pages in a real browser, while the server, the disk, the dataset or the download fails."""

import subprocess
from contextlib import suppress

import numpy as np
import pytest

from agriseg_tf import data
from agriseg_tf.backbones import hub
from agriseg_tf.classes import ClassEntry, ClassSet
from agriseg_tf.labeling import encoder_loader
from agriseg_tf.labeling.annotation_store import UNLABELED
from tests.helpers.hub_server import serve_mock_hub
from tests.labeling.browser_tab import expect

pytestmark = pytest.mark.slow


def reject_edits(tab):
    tab.page.context.route("**/paint?*", lambda route: route.fulfill(status=507, body="No space left."))


def test_later_stroke_wins_and_undo_keeps_another_tabs_stroke(start_server, open_editor):
    client = start_server()
    first_tab, second_tab = open_editor(client.url), open_editor(client.url, profile=1)
    client.stop_server()
    reject_edits(first_tab)
    first_tab.press_keys("f")
    first_tab.drag_mouse((20, 10))
    second_tab.press_keys("b", "2")
    second_tab.drag_mouse((20, 80))
    second_tab.expect_element("error").to_contain_text("Not saved yet")
    client = start_server(port=client.port)
    second_tab.wait_until_saved()
    first_tab.page.context.unroute_all()
    first_tab.wait_until_saved()
    assert client.fetch_map(0)[[10, 80], 20].tolist() == [0, 1]
    for tab in (first_tab, second_tab):
        tab.wait_for("editor.layer.labels[10 * 160 + 20] === 0 && editor.layer.labels[80 * 160 + 20] === 1")

    second_tab.press_keys("1")
    second_tab.drag_mouse((120, 20))
    second_tab.wait_until_saved()
    first_tab.press_keys("Control+z")
    first_tab.wait_until_saved()
    assert client.fetch_map(0)[[10, 80, 20], [20, 20, 120]].tolist() == [UNLABELED, 1, 0]
    first_tab.wait_for("editor.layer.labels[20 * 160 + 120] === 0")


def test_open_tab_sends_the_pending_stroke_of_a_closed_tab(start_server, open_editor):
    client = start_server()
    remaining_tab, closed_tab = open_editor(client.url), open_editor(client.url)
    client.stop_server()
    closed_tab.press_keys("b", "2")
    closed_tab.drag_mouse((20, 80))
    closed_tab.expect_element("save-status").to_have_text("Not saved")
    closed_tab.page.close()
    remaining_tab.expect_element("save-status").to_have_text("Not saved")
    client = start_server(port=client.port)
    remaining_tab.wait_until_saved()
    assert client.fetch_map(0)[80, 20] == 1
    remaining_tab.wait_for("editor.layer.labels[80 * 160 + 20] === 1")


def test_stroke_survives_its_tab_and_a_changed_class_list(start_server, open_editor, root, classes):
    client = start_server()
    tab = open_editor(client.url)
    client.stop_server()
    for key, x in (("1", 20), ("2", 120), ("3", 70)):
        tab.press_keys("b", key)
        tab.drag_mouse((x, 80))
    tab.expect_element("save-status").to_have_text("Not saved")
    tab.page.close()
    sky, crop, soil = classes.entries
    entries = [ClassEntry(9, "weed", (1, 2, 3)), crop._replace(name="maize"), sky, soil._replace(name="sky")]
    ClassSet(entries).write(root / "classes.csv")
    client = start_server(classes=None, port=client.port)
    tab = open_editor(client.url)
    tab.wait_until_saved()
    assert client.fetch_map(0)[80, [20, 120, 70]].tolist() == [2, 1, 2]

    tab.page.get_by_placeholder("Add a class").press_sequentially("=stone 1\n")
    expect(tab.find_button("=stone 1")).to_have_attribute("aria-pressed", "true")
    tab.wait_for("editor.layer?.regions")
    tab.drag_mouse((80, 20))
    tab.wait_until_saved()
    dataset = data.load(root)
    assert dataset.classes.names[dataset.frames("train")[0].mask()[20, 80]] == "=stone 1"


def test_edit_stored_by_an_earlier_release_is_sent(start_server, open_editor):
    client = start_server()
    tab = open_editor(client.url)
    tab.page.evaluate(
        """([datasetKey, frame]) => {
            const edit = { frame, name: "drive_0", time: 1790000000000123, careful: false,
                classes: [{ id: 1, name: "crop", color: "#00ff00" }], runs: Uint32Array.of(5, 2, 254, 0) };
            indexedDB.open(`unsaved-${datasetKey}`, 1).onsuccess = ({ target }) =>
                target.result.transaction("edits", "readwrite").objectStore("edits").put(edit);
        }""",
        [client.store.key, client.frame_keys[0]],
    )
    tab.expect_element("progress").to_have_text("0 done, 1 started")
    assert client.fetch_map(0)[0, 4:8].tolist() == [UNLABELED, 1, 1, UNLABELED]


def test_every_page_reports_an_invalid_class_file_and_recovers(start_server, open_tab, root, classes):
    client = start_server()
    (root / "classes.csv").write_text("id,name\n0,sky\n0,crop\n")
    tabs = [open_tab(client.url + page) for page in ("classes.html", "", "ask.html", "review.html")]
    for tab in tabs:
        tab.expect_element("error").to_contain_text("classes.csv: Id 0 names both 'sky' and 'crop'")
    classes.write(root / "classes.csv")
    for tab in tabs:
        expect(tab.page.locator("#classes button, #class-rows tr")).to_have_count(3)
        tab.expect_element("error").to_be_hidden()


def test_large_edits_survive_a_reload(start_server, open_editor, tmp_path, classes):
    # With these stripes, each fill has as many runs as a fill of 8 megapixels.
    mask, root = np.zeros((600, 800), np.uint8), tmp_path / "large"
    mask[1:, ::20] = 1
    data.write_image(root / "images/a.png", np.zeros((*mask.shape, 3), np.uint8))
    data.write_mask(root / "masks/a.png", mask, classes)
    tab = open_editor(start_server(directory=root).url)
    reject_edits(tab)
    for step in range(21):
        tab.press_keys("f", "31"[step % 2])
        tab.drag_mouse((82, 60))
    tab.reload_editor()
    tab.expect_element("save-status").to_have_text("Not saved")
    tab.page.context.unroute_all()
    tab.wait_until_saved()
    np.testing.assert_array_equal(data.read_mask(root / "masks/a.png", classes), 2 - mask)


def test_editing_pauses_while_an_edit_is_neither_saved_nor_stored(start_server, open_editor):
    client = start_server()
    tab = open_editor(client.url)
    tab.page.evaluate("() => { IDBObjectStore.prototype.put = function () { this.transaction.abort(); }; }")
    reject_edits(tab)
    tab.drag_mouse((20, 10))
    tab.expect_element("error").to_contain_text("editing is paused")
    tab.drag_mouse((20, 80))
    assert tab.page.evaluate("editor.layer.labels[80 * 160 + 20]") == UNLABELED
    tab.page.context.unroute_all()
    tab.wait_until_saved()
    tab.drag_mouse((120, 80))
    tab.wait_until_saved()
    assert client.fetch_map(0)[[10, 80, 80], [20, 20, 120]].tolist() == [0, UNLABELED, 0]


def test_deleted_image_does_not_block_other_frames(start_server, open_editor, root):
    client = start_server()
    tab = open_editor(client.url)
    (root / "images/drive_0.png").unlink()
    tab.drag_mouse((20, 10))
    tab.expect_element("error").to_contain_text("Not saved yet on drive_0")
    tab.press_keys("ArrowRight")
    tab.wait_for(f"editor.layer?.frameKey === '{client.frame_keys[1]}'")
    tab.drag_mouse((20, 10))
    tab.expect_element("progress").to_have_text("0 done, 1 started")
    assert [path.name for path in (root / "masks").iterdir()] == ["drive_1.png"]
    tab.expect_element("save-status").to_have_text("Not saved")
    tab.find_button("Discard").click()
    tab.wait_until_saved()
    tab.expect_element("error").to_be_hidden()


@pytest.fixture
def small_disk(tmp_path):
    (mount_point := tmp_path / "disk").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", mount_point]
    try:
        subprocess.run(command, check=True, capture_output=True)
    except OSError, subprocess.CalledProcessError:
        pytest.skip("a small disk cannot be mounted here")
    yield mount_point
    subprocess.run(["umount", "--lazy", mount_point], check=True)


@pytest.mark.parametrize("earlier_stroke_count", [0, 1])
def test_full_disk_loses_no_edit(
    small_disk, start_server, open_editor, make_image, monkeypatch, earlier_stroke_count
):
    monkeypatch.setenv("AGRISEG_CACHE", str(small_disk / "cache"))
    data.write_image(small_disk / "frames/images/a.png", make_image())
    client = start_server(directory=small_disk / "frames")
    tab = open_editor(client.url)
    for _ in range(earlier_stroke_count):
        tab.drag_mouse((20, 10))
        tab.wait_until_saved()
    saved_labels = client.fetch_map(0)
    with suppress(OSError):
        (small_disk / "filler").write_bytes(bytes(1 << 20))
    tab.press_keys("2")
    tab.drag_mouse((20, 80))
    tab.expect_element("error").to_contain_text("No space left on device")
    tab.reload_editor()
    tab.expect_element("save-status").to_have_text("Not saved")
    np.testing.assert_array_equal(client.fetch_map(0), saved_labels)

    (small_disk / "filler").unlink()
    tab.wait_until_saved()
    mask = data.load(small_disk / "frames").frames("train")[0].mask()
    assert mask[80, 20] == 1 and (mask[10, 20] == 0) == bool(earlier_stroke_count)


@pytest.mark.parametrize(
    ("failure_mode", "notice"), [("stall", "may have stalled"), ("break", "could not be downloaded")]
)
def test_painting_works_while_the_encoder_download_fails(
    start_server, open_editor, tmp_path, monkeypatch, failure_mode, notice
):
    class DownloadedEncoder(encoder_loader.FeatureEncoder):
        def __init__(self):
            hub.fetch_weights_file("farm/encoder")

    monkeypatch.setattr(encoder_loader, "FeatureEncoder", DownloadedEncoder)
    monkeypatch.setattr(encoder_loader, "_SLOW_LOAD_SECONDS", 0)
    monkeypatch.setattr(encoder_loader, "_RETRY_SECONDS", 0.5)
    with serve_mock_hub(tmp_path / "hub", bytes(4096), timeout=600) as hub_server:
        hub_server.failure_mode = failure_mode
        client = start_server()
        try:
            tab = open_editor(client.url)
            tab.expect_element("notices").to_contain_text(notice)
            tab.drag_mouse((20, 20))
            tab.press_keys("2")
            tab.drag_mouse((20, 80))
            tab.wait_until_saved()
            tab.wait_for(
                "editor.layer.proposal[30 * 160 + 60] === 0 && editor.layer.proposal[100 * 160 + 30] === 1"
            )
            hub_server.failure_mode = None
            hub_server.release.set()
            tab.expect_element("notices").to_be_empty()
        finally:
            # The loader must not retry after the hub client stops pointing at the mock hub.
            client.stop_server()
