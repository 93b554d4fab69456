"""The question page and the review page in a real browser."""

import numpy as np
import pytest

from agriseg_tf import data
from agriseg_tf.classes import VOID, ClassSet
from agriseg_tf.labeling.annotation_store import UNLABELED
from tests.labeling.browser_tab import QUERY_PROMPT, decode_image, expect
from tests.labeling.server_client import wait_until

pytestmark = pytest.mark.slow


def wait_for_query(tab, client):
    """Return the frame index, y and x of the query on screen."""
    tab.expect_element("prompt").to_have_text(QUERY_PROMPT)
    frame_key, y, x = tab.wait_for_sample()
    return client.frame_keys.index(frame_key), y, x


def read_saved_labels(tab, client):
    tab.wait_until_saved()
    return client.fetch_all_labels()


def test_examples_and_answers_become_sparse_masks(start_server, open_tab, root, ground_truth, make_image):
    client, expected = start_server(), np.full((3, *ground_truth.shape), UNLABELED)
    tab = open_tab(client.server.query_url)
    for name, y, x in (("sky", 10, 20), ("crop", 80, 20), ("<b>soil</b>", 80, 70)):
        for count in range(3):
            tab.expect_element("prompt").to_have_text(f"Click on {name} ({count + 1} of 3)")
            tab.click_sample(x + 9 * count, y)
            expected[0, y, x + 9 * count] = ground_truth[y, x]
    for _ in range(6):
        frame_index, y, x = wait_for_query(tab, client)
        magnified = decode_image(tab.page.locator("#zoom-canvas").screenshot())
        center = magnified[len(magnified) // 2, magnified.shape[1] // 2]
        assert np.abs(center - make_image(frame_index)[y, x]).max() < 30
        expected[frame_index, y, x] = ground_truth[y, x]
        tab.press_keys(str(ground_truth[y, x] + 1))
    np.testing.assert_array_equal(read_saved_labels(tab, client), expected)
    tab.expect_element("progress").to_have_text("15 answers")

    skipped_query = wait_for_query(tab, client)
    tab.press_keys("Space")
    undone_query = wait_for_query(tab, client)
    tab.press_keys("1", "Backspace")
    assert wait_for_query(tab, client) == undone_query != skipped_query
    tab.press_keys("v")
    expected[undone_query] = VOID
    np.testing.assert_array_equal(read_saved_labels(tab, client), expected)
    for frames in data.load(root).splits.values():
        for frame in frames:
            assert frame.coverage == "sparse"
            np.testing.assert_array_equal(
                frame.get_unlabelled_pixels(), expected[int(frame.name[-5])] == UNLABELED
            )

    def has_overlay():
        preview = decode_image(client.call_frame_api(1, "preview")[1])[::2, ::2]
        return np.abs(preview - make_image(1)).mean() > 8

    wait_until(has_overlay)
    tab.wait_for(
        "[...document.querySelectorAll('#previews img')].filter((image) => image.naturalWidth).length === 3"
    )
    tab.page.reload()
    tab.expect_element("prompt").to_have_text(QUERY_PROMPT)


def test_answers_keep_existing_labels_and_survive_a_restart(start_server, open_tab):
    client = start_server()
    client.send_edit(0, [[0, 6400, UNLABELED, 0], [6400, 3200, UNLABELED, VOID]])
    expected = client.fetch_all_labels()
    tab = open_tab(client.server.query_url)
    tab.expect_element("prompt").to_have_text("Click on crop (1 of 3)")
    tab.page.locator("#previews img").nth(1).click()
    tab.expect_element("frame-name").to_have_text("drive_0")
    for x in (20, 30):
        tab.click_sample(x, 80, click_count=2)
        expected[0, 80, x] = 1
    tab.expect_element("prompt").to_have_text("Click on crop (3 of 3)")
    # Neither a repeated click nor a click on a painted pixel counts as the third example.
    for x, y in ((30, 80), (20, 10)):
        tab.click_sample(x, y)
        tab.wait_until_saved()
        tab.expect_element("notices").to_contain_text("already has a label")
        tab.expect_element("prompt").to_have_text("Click on crop (3 of 3)")
    np.testing.assert_array_equal(read_saved_labels(tab, client), expected)

    tab.press_keys("Space", "Space")
    frame_index, _, _ = wait_for_query(tab, client)
    client.stop_server()
    tab.click_sample(80, 100)
    tab.press_keys("3")
    tab.expect_element("save-status").to_have_text("Not saved")
    client = start_server(port=client.port)
    expected[frame_index, 100, 80] = 2
    np.testing.assert_array_equal(read_saved_labels(tab, client), expected)
    tab.page.reload()
    tab.expect_element("prompt").to_have_text(QUERY_PROMPT)


def test_key_repeats_and_double_presses_are_ignored_and_redo_works(start_server, open_tab):
    client = start_server()
    tab = open_tab(client.server.query_url)
    tab.wait_for_sample()
    tab.press_keys("Enter")
    snapshots = [client.fetch_all_labels()]
    for _ in range(3):
        query = wait_for_query(tab, client)
        # Dispatched in one task, so that the interval does not depend on the machine's load.
        tab.page.evaluate(
            """() => { for (const _ of [1, 2]) document.body.dispatchEvent(
                new KeyboardEvent("keydown", { key: "2", code: "Digit2", bubbles: true })); }"""
        )
        snapshots.append(read_saved_labels(tab, client))
        assert np.argwhere(snapshots[-1] != snapshots[-2]).tolist() == [list(query)]
    tab.expect_element("last-class").to_have_text("crop")
    expect(tab.page.locator("#last-thumbnail canvas")).to_be_visible()

    next_query = wait_for_query(tab, client)
    for _ in range(12):
        tab.page.keyboard.down("Backspace")
    tab.page.keyboard.up("Backspace")
    np.testing.assert_array_equal(read_saved_labels(tab, client), snapshots[2])
    assert wait_for_query(tab, client) == query
    for keys, index in (
        ("Control+z", 1),
        ("Control+Shift+z", 2),
        ("Control+Shift+z", 3),
        ("Control+Shift+z", 3),
    ):
        tab.press_keys(keys)
        np.testing.assert_array_equal(read_saved_labels(tab, client), snapshots[index])
        tab.wait_for_sample()
    assert wait_for_query(tab, client) == next_query


def test_long_class_list_is_fully_visible_and_can_be_filtered(start_server, open_tab):
    names = [f"broad-leaved weed at growth stage {index}" for index in range(40)]
    tab = open_tab(start_server(ClassSet.from_names(names)).server.query_url, viewport=(1366, 680))
    tab.wait_for_sample()
    for index in (0, 39):
        expect(tab.page.locator("#classes button").nth(index)).to_be_in_viewport(ratio=0.99)
    tab.press_keys("/")
    tab.page.keyboard.type("37 weed")
    expect(tab.page.locator("#classes button:visible")).to_have_count(1)
    tab.press_keys("Enter")
    tab.expect_element("prompt").to_contain_text(f"Click on {names[37]}")
    expect(tab.page.locator("#classes button:visible")).to_have_count(40)

    field = tab.page.get_by_placeholder("Add a class")
    field.press_sequentially("  \n")
    expect(field).to_have_js_property("validationMessage", "A class needs a name. Type one.")


def test_review_lists_wrong_answers_first_and_changes_them_after_a_restart(
    start_server, open_tab, ground_truth
):
    client = start_server()
    answers = {(y, x): ground_truth[y, x] for y in (15, 70, 100) for x in (15, 35, 80, 140)}
    for frame_index in range(3):
        client.send_answers(frame_index, answers | {(5, 60): 2} if frame_index == 1 else answers)
    client.send_edit(2, [[110 * 160, 320, UNLABELED, VOID]])
    expected = client.fetch_all_labels()
    client.stop_server()
    client = start_server()
    tab = open_tab(f"{client.url}review.html")
    headings, cards = tab.page.locator("#answers h2"), tab.page.locator(".answer")
    expect(headings.first).to_have_text("Most disputed (4)")
    expect(headings).to_contain_text(["Most disputed", "sky", "crop", "<b>soil</b>"])
    expect(cards).to_have_count(37)
    expect(cards.first).to_have_text("<b>soil</b>sky?")
    tab.wait_for("document.querySelector('.answer img').naturalWidth")

    cards.first.click()
    for key, label in (("1", 0), ("Delete", UNLABELED), ("Control+z", 0), ("Control+z", 2), ("Control+y", 0)):
        tab.press_keys(key)
        expected[1, 5, 60] = label
        np.testing.assert_array_equal(read_saved_labels(tab, client), expected)
    expect(cards.first).to_have_text("sky")

    tab.page.get_by_label("Show").select_option(label="<b>soil</b>")
    expect(cards).to_have_count(6)
    tab.press_keys("ArrowRight")
    tab.find_button("remove the answer").click()
    tab.find_button("Sort again").click()
    expect(cards).to_have_count(5)
    assert expected[client.fetch_all_labels() != expected].tolist() == [2]
