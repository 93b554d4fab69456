"""The painting page in a real browser."""

import zlib
from types import SimpleNamespace
from urllib.parse import urlencode

import numpy as np
import pytest

from agriseg_tf import data
from agriseg_tf.classes import VOID, ClassEntry, ClassSet
from agriseg_tf.data import read_mask, write_mask
from agriseg_tf.labeling.annotation_store import UNLABELED
from tests.labeling.browser_tab import expect

pytestmark = pytest.mark.slow


def test_clicks_and_accepted_proposals_label_a_frame(start_server, open_editor, root, classes, ground_truth):
    client, mask_path = start_server(), root / "masks/drive_0.png"
    tab = open_editor(client.url)
    expect(tab.page.locator("#classes .name").nth(2)).to_have_text("<b>soil</b>")
    regions = client.fetch_map(0, "regions?count=300")
    tab.drag_mouse((20, 10), (60, 10))
    tab.press_keys("2")
    tab.drag_mouse((20, 80))
    tab.find_button("soil").click()
    tab.drag_mouse((80, 80))
    tab.wait_until_saved()
    is_clicked = np.isin(regions, [*regions[10, 20:61], regions[80, 20], regions[80, 80]])
    np.testing.assert_array_equal(read_mask(mask_path, classes), np.where(is_clicked, ground_truth, VOID))

    tab.wait_for("editor.layer.proposal[80 * 160 + 100] === 2 && editor.layer.proposal[80 * 160 + 140] === 1")
    tab.press_keys("f")
    assert tab.measure_contrast(140, 80) > 30
    tab.press_keys("Enter")
    assert tab.measure_contrast(140, 80) < 15
    tab.wait_until_saved()
    assert np.mean(read_mask(mask_path, classes) == ground_truth) > 0.97
    tab.expect_element("progress").to_have_text("1 done, 0 started")

    tab.press_keys("Control+z")
    tab.wait_until_saved()
    np.testing.assert_array_equal(client.fetch_map(0) != UNLABELED, is_clicked)
    tab.press_keys("Control+Shift+z", "v")
    tab.drag_mouse((100, 20))
    tab.wait_until_saved()
    assert np.mean((client.fetch_map(0) == VOID) == (ground_truth == 0)) > 0.99

    tab.press_keys("n")
    tab.expect_element("frame-name").to_have_text("2 of 3: drive_1")
    tab.expect_element("accept").to_be_enabled()


def test_brush_has_its_stated_size_and_position_after_zoom_and_pan(start_server, open_editor):
    client = start_server()
    tab = open_editor(client.url)
    initial_scale = tab.page.evaluate("editor.view.scale")
    tab.page.mouse.move(*tab.get_screen_point(100, 60))
    tab.page.mouse.wheel(0, -600)
    tab.wait_for(f"editor.view.scale > 3 * {initial_scale}")
    zoomed_point = tab.get_screen_point(100, 60)
    tab.drag_mouse((100, 60), (95, 58), button="right")
    assert tab.get_screen_point(100, 60)[0] < zoomed_point[0] - 20
    tab.press_keys("b", "2", *"[" * 12)
    tab.drag_mouse((98, 61), (104, 61))
    tab.press_keys("x")
    tab.drag_mouse((100, 61))
    tab.wait_until_saved()
    painted = np.argwhere(client.fetch_map(0) != UNLABELED).tolist()
    assert painted == [[61, x] for x in (98, 99, 101, 102, 103, 104)]

    for diameter in (2, 3, 4):
        tab.press_keys("1", "]")
        tab.expect_element("brush-pixels").to_have_text(f"{diameter} px")
        tab.drag_mouse((100.2, 70.2))
        tab.wait_until_saved()
        assert (np.ptp(np.argwhere(client.fetch_map(0) == 0), axis=0) + 1).tolist() == [diameter, diameter]
        tab.press_keys("Control+z")
    tab.press_keys("s", "]", "]")
    tab.wait_for("editor.layer.regionBoxes.length <= 150")


def test_void_is_distinct_from_every_class_and_always_in_view(start_server, open_editor):
    client = start_server(
        ClassSet(ClassEntry(index, f"class {index}", (6 * index, 0, 0)) for index in range(40))
    )
    client.send_edit(0, [[0, 6400, UNLABELED, VOID], [12_800, 6400, UNLABELED, 0]])
    tab = open_editor(client.url)
    tab.press_keys("f", "Shift+p")
    for name in ("class 39", "void", "eraser"):
        expect(tab.find_button(name)).to_be_in_viewport()
    assert tab.measure_contrast(80, 30) > 100 > 15 > tab.measure_contrast(80, 100)
    client.send_edit(0, [[0, 3200, VOID, UNLABELED]])
    tab.expect_element("proposed-void").to_contain_text("% proposed as void")


def test_revert_and_external_writes_restore_a_mask(start_server, open_editor, root, classes, ground_truth):
    original, path = np.uint8([VOID, 1, 2])[ground_truth], root / "masks/drive_0.png"
    write_mask(path, original, classes)
    content, client = path.read_bytes(), start_server()
    tab = open_editor(f"{client.url}#drive_0")
    tab.expect_element("revert").to_be_disabled()
    for restore in (tab.page.locator("#revert").click, lambda: path.write_bytes(content)):
        tab.press_keys("x", "b")
        tab.drag_mouse((80, 20), (80, 80))
        tab.expect_element("progress").to_have_text("0 done, 1 started")
        tab.reload_editor()
        restore()
        tab.expect_element("progress").to_have_text("1 done, 0 started")
        tab.press_keys("Enter")
        tab.wait_until_saved()
        np.testing.assert_array_equal(read_mask(path, classes), original)

    for name in ("drive_1", "drive_2"):
        write_mask(root / f"masks/{name}.png", ground_truth, classes)
    tab.expect_element("notices").to_contain_text("Every frame is done")
    tab.find_button("Close").click()
    tab.expect_element("notices").to_be_empty()


def test_revert_returns_to_no_mask_after_a_frame_was_finished(start_server, open_editor, root):
    client = start_server()
    client.send_edit(0, [[0, 19_200, UNLABELED, 1]])
    client.send_edit(0, [[0, 100, 1, 2]])
    finished_labels = client.fetch_map(0)
    client.stop_server()
    client = start_server()
    tab = open_editor(f"{client.url}#drive_0")
    tab.find_button("Revert").click()
    tab.expect_element("progress").to_have_text("0 done, 0 started")
    assert not (root / "masks/drive_0.png").exists()
    tab.press_keys("Control+z")
    tab.wait_until_saved()
    np.testing.assert_array_equal(client.fetch_map(0), finished_labels)


def test_click_before_the_superpixels_load_is_saved(start_server, open_tab):
    client, blocked_routes = start_server(), []
    tab = open_tab(
        client.url,
        before_load=lambda page: page.route("**/regions?*", lambda route: blocked_routes.append(route)),
    )
    tab.expect_element("coverage").to_have_text("0% labelled")
    tab.drag_mouse((20, 10))
    tab.expect_element("error").to_contain_text("not responding")
    tab.expect_element("save-status").to_have_text("Not saved")
    tab.press_keys("ArrowRight")
    tab.page.unroute_all(behavior="ignoreErrors")
    tab.wait_until_saved()
    tab.expect_element("error").to_be_hidden()
    regions = client.fetch_map(0, "regions?count=300")
    np.testing.assert_array_equal(client.fetch_map(0) == 0, regions == regions[10, 20])


def test_links_open_a_frame_and_the_zoom_persists(start_server, open_tab):
    client = start_server()
    tokenless_url = f"http://127.0.0.1:{client.port}/"
    tab = open_tab(tokenless_url)
    expect(tab.page.locator("body")).to_contain_text("Open the full URL")
    tab.page.goto(client.server.get_frame_url(client.store.find_frame("drive_2")))
    tab.expect_element("frame-name").to_have_text("3 of 3: drive_2")
    tab.page.goto(f"{tokenless_url}#drive_1")
    tab.expect_element("frame-name").to_have_text("2 of 3: drive_1")
    tab.wait_for_editor()
    tab.press_keys("+")
    zoomed_origin = tab.get_screen_point(0, 0)
    tab.drag_mouse((80, 60))
    tab.expect_element("hovered-class").to_have_text("sky")
    tab.press_keys("ArrowLeft")
    tab.wait_for(f"editor.layer?.frameKey === '{client.frame_keys[0]}'")
    assert tab.get_screen_point(0, 0) == zoomed_origin
    tab.expect_element("hovered-class").not_to_have_text("sky")
    tab.page.goto(f"{client.url}#absent")
    tab.expect_element("notices").to_contain_text("no frame named absent")


def test_gaps_from_unmatched_model_classes_are_shown_and_filled(start_server, open_editor, ground_truth):
    predicted = ground_truth.astype(np.int32)
    predicted[[10, 80, 100], [20, 20, 80]] = predicted[60:62, 130:133] = 3
    unmatched_names = [f"unmatched class with a long name {index}" for index in range(40)]
    model = SimpleNamespace(
        classes=ClassSet.from_names(["Sky", "bush", "<b>soil</b>", *unmatched_names]),
        camera=None,
        bands=None,
        predictor=SimpleNamespace(
            predict_with_grid_scores=lambda images: (predicted[None], np.eye(43)[predicted[None]])
        ),
    )
    client = start_server(model=model, mapping={"bush": "crop"})
    tab = open_editor(client.url)
    tab.expect_element("notices").to_contain_text("long name 39")
    image_box, notice_box = (
        tab.page.locator(selector).bounding_box() for selector in ("#image", "#notices p")
    )
    assert notice_box["y"] >= image_box["y"] + image_box["height"] - 1

    tab.expect_element("accept").to_be_enabled()
    tab.press_keys("f", "Enter")
    tab.expect_element("gap-summary").to_have_text("9 pixels unlabelled, in 4 gaps")
    red, green, blue = tab.capture_patch(20, 80)[0, 0]
    assert min(red, blue) > green + 80
    tab.press_keys("Shift+Enter")
    tab.expect_element("progress").to_have_text("1 done, 0 started")
    np.testing.assert_array_equal(client.fetch_map(0), ground_truth)
    tab.press_keys("Control+z", "v")
    tab.find_button("selected").click()
    tab.wait_until_saved()
    np.testing.assert_array_equal(client.fetch_map(0), np.where(predicted == 3, VOID, ground_truth))


def test_report_links_repair_a_mask_with_one_undoable_click(start_server, open_editor, tmp_path, classes):
    root, rng = tmp_path / "square", np.random.default_rng(0)
    correct = rng.integers(0, 3, (24, 24), np.uint8)
    swap_parameters = {"repair": "swap", "first": "crop", "second": "<b>soil</b>"}
    shifted, unshifted = np.roll(correct, (3, -2), (0, 1)), correct.copy()
    unshifted[-3:] = unshifted[:, :2] = VOID
    cases = [
        (swap_parameters, np.uint8([0, 2, 1])[correct], correct),
        ({"repair": "shift", "dy": -3, "dx": 2}, shifted, unshifted),
        ({"repair": "flip_horizontal"}, np.fliplr(correct), correct),
        ({"repair": "flip_vertical"}, np.flipud(correct), correct),
        ({"repair": "rotate_180"}, np.rot90(correct, 2), correct),
        ({"repair": "rotate_clockwise"}, np.rot90(correct), correct),
        ({"repair": "rotate_counterclockwise"}, np.rot90(correct, -1), correct),
        ({"repair": "transpose"}, correct.T, correct),
    ]
    for index, (_, corrupt, _) in enumerate(cases):
        data.write_image(root / f"val/images/{index}.png", rng.integers(0, 256, (24, 24, 3), np.uint8))
        write_mask(root / f"val/masks/{index}.png", np.ascontiguousarray(corrupt), classes)
    client = start_server(directory=root)
    tab = open_editor(client.url)
    for index, (parameters, corrupt, expected) in enumerate(cases):
        path = root / f"val/masks/{index}.png"
        query = urlencode({"dataset": root.resolve(), "mask": zlib.crc32(path.read_bytes()), **parameters})
        tab.page.goto(link := f"{client.url}#val/{index}?{query}")
        tab.expect_element("frame-name").to_contain_text(f"val/{index}")
        for button_name, labels in (("Apply", expected), ("Undo", corrupt), ("Apply", expected)):
            tab.find_button(f"{button_name} the repair").click()
            tab.wait_until_saved()
            np.testing.assert_array_equal(read_mask(path, classes), labels)
    tab.expect_element("progress").to_have_text("8 done, 0 started")
    tab.find_button("Undo", exact=True).click()
    tab.find_button("Redo").click()
    tab.expect_element("banner-action").to_have_text("Undo the repair")
    tab.wait_until_saved()

    tab.page.goto(link)
    tab.expect_element("banner").to_contain_text("has changed since the report")
    tab.expect_element("banner-action").to_be_hidden()
    tab.find_button("Repair…").click()
    tab.find_button("Flip top to bottom").click()
    tab.wait_until_saved()
    np.testing.assert_array_equal(read_mask(path, classes), np.flipud(correct))


def test_link_for_another_dataset_warns_and_opens_nothing(start_server, open_editor, root, tmp_path):
    client = start_server()
    query = urlencode({"dataset": tmp_path / "<i>other</i>", "repair": "rotate_clockwise"})
    tab = open_editor(f"{client.url}#drive_2?{query}")
    tab.expect_element("banner").to_contain_text(f"is for another dataset, {tmp_path}/<i>other</i>.")
    tab.expect_element("frame-name").to_have_text("1 of 3: drive_0")
    tab.find_button("Open it here anyway").click()
    tab.expect_element("frame-name").to_have_text("3 of 3: drive_2")
    tab.expect_element("banner").to_contain_text("Only a square mask")
    assert not (root / "masks").exists()
