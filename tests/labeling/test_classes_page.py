"""The classes page in a real browser."""

import numpy as np
import pytest

from agriseg_tf import data
from agriseg_tf.classes import VOID, ClassSet
from agriseg_tf.labeling.annotation_store import UNLABELED
from agriseg_tf.models.loading import read_model_classes
from agriseg_tf.teaching.starting_model import StartingModel, read_starting_model
from tests.labeling.browser_tab import QUERY_PROMPT, decode_image, expect
from tests.labeling.server_client import wait_until

pytestmark = pytest.mark.slow


def find_row(tab, index):
    return tab.page.locator("#class-rows tr").nth(index)


def test_directory_without_classes_asks_for_them(start_server, open_tab, root):
    tab = open_tab(start_server(classes=None).server.query_url)
    tab.expect_element("heading").to_have_text("Which classes do you want to label?")
    expect(tab.page.locator("#presets b")).to_contain_text(["farm", "paper"])
    tab.find_button("Start labelling").click()
    tab.expect_element("error").to_contain_text("The class list is empty")
    tab.page.get_by_placeholder("Add a class").press_sequentially("Boden\nMensch\nboden")
    find_row(tab, 0).get_by_label("Role").select_option("drivable")
    find_row(tab, 1).get_by_label("Role").select_option("living")
    tab.find_button("Start labelling").click()
    tab.expect_element("error").to_contain_text("already a class named 'boden'")
    assert not (root / "classes.csv").exists()

    find_row(tab, 2).get_by_role("button", name="Remove").click()
    tab.find_button("Start labelling").click()
    tab.expect_element("prompt").to_have_text("Click on Boden (1 of 3)")
    classes = ClassSet.read(root / "classes.csv")
    assert (classes.names, classes.roles) == (("Boden", "Mensch"), ("drivable", "living"))


def test_bundled_preset_starts_from_the_models_labels(start_server, open_tab, root, make_image):
    client, model_classes = start_server(classes=None), read_model_classes("offroad")
    tab = open_tab(client.server.query_url)
    tab.page.locator("#presets button", has_text="offroad").click()
    find_row(tab, model_classes.names.index("sky")).get_by_label("Class name").fill("Himmel")
    tab.find_button("Start labelling").click()
    tab.page.wait_for_url("**/ask.html")
    # Loading and tracing the model can exceed the browser's timeout on a busy machine.
    wait_until(lambda: client.fetch_json("learner")["fitCount"], timeout=300, interval=0.5)
    tab.expect_element("prompt").to_have_text(QUERY_PROMPT)
    tab.expect_element("preview-caption").to_contain_text("offroad, corrected by your answers")
    assert read_starting_model(root) == StartingModel("offroad", {"sky": "Himmel"})
    assert client.store.classes.roles == model_classes.roles

    def has_overlay():
        preview = decode_image(client.call_frame_api(0, "preview")[1])[::2, ::2]
        return np.abs(preview - make_image(0)).mean() > 8

    wait_until(has_overlay)
    model_labels = read_starting_model(root).load_model().predictor(make_image(0)[None]).labels[0]
    wait_until(lambda: np.mean(client.fetch_map(0, "proposal") == model_labels) > 0.99)


def test_rename_merge_and_remove_lose_no_pixel_unasked(start_server, open_tab, open_editor, root):
    client = start_server(ClassSet.from_names(["sky", "maize", "soil", "wheat", "bonnet", "unused"]))
    client.send_edit(0, [[100 * index, 100, UNLABELED, index] for index in range(5)])
    mask_content = (root / "masks/drive_0.png").read_bytes()
    editor_tab, tab = open_editor(client.url), open_tab(f"{client.url}classes.html")
    tab.expect_element("preset-section").to_be_hidden()
    tab.find_button("Remove unused classes").click()
    find_row(tab, 4).get_by_role("button", name="Remove").click()
    tab.expect_element("removal-question").to_have_text(
        "'bonnet' labels 100 pixels. What should they become?"
    )
    tab.find_button("Cancel").click()
    find_row(tab, 4).get_by_role("button", name="Remove").click()
    tab.find_button("Make them void").click()
    find_row(tab, 3).get_by_label("Class name").fill("crop")
    find_row(tab, 1).get_by_label("Merge into").focus()
    find_row(tab, 1).get_by_label("Merge into").select_option(label="crop")
    tab.find_button("Save", exact=True).click()
    tab.expect_element("class-warnings").to_contain_text("Saved 3 classes")

    dataset = data.load(root)
    assert dataset.classes.names == ("sky", "soil", "crop")
    assert dataset.frames("train")[0].mask().ravel()[:500:100].tolist() == [0, 2, 1, 2, VOID]
    assert (root / "masks/drive_0.png").read_bytes() == mask_content
    editor_tab.page.bring_to_front()
    expect(editor_tab.page.locator("#classes .name")).to_have_text(["sky", "soil", "crop"])
    editor_tab.wait_for("editor.layer?.labels[100] === 2")
