import copy
import io
import shlex
import zlib
from dataclasses import replace
from urllib.parse import parse_qsl, unquote

import numpy as np
import pytest
from PIL import Image

from agriseg_tf.classes import VOID, ClassSet
from agriseg_tf.data import Dataset
from agriseg_tf.evaluation import Evaluation
from agriseg_tf.evaluation.class_matching import NO_MATCH
from agriseg_tf.evaluation.html_report import render_html_report
from agriseg_tf.metrics import ModelComparison, ScoringInput
from tests.helpers.field_labels import make_field_labels

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=document.title='run'>"
CLASSES = ClassSet.from_names(["7", f"</script>{MARKUP}", "$page_data"])
FLIPPED_INDEX, MISSED_INDEX, SPARSE_INDEX = 3, 5, 9
IMAGE = np.full((96, 128, 3), 120, np.uint8)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Ten frames of two recordings. The baseline model never predicts the third class."""
    ground_truth = list(map(make_field_labels, range(10)))
    masks, labels = copy.deepcopy(ground_truth), copy.deepcopy(ground_truth)
    masks[FLIPPED_INDEX] = np.fliplr(masks[FLIPPED_INDEX])
    labels[MISSED_INDEX][labels[MISSED_INDEX] == 2] = 1
    masks[SPARSE_INDEX][:] = VOID
    masks[SPARSE_INDEX][48, 64] = (ground_truth[SPARSE_INDEX][48, 64] + 1) % 3
    root = tmp_path_factory.mktemp("it's a field")
    data = replace(Dataset.from_arrays(CLASSES, val=([IMAGE] * 10, masks)), root=root)
    (root / "val/masks").mkdir(parents=True)
    Image.fromarray(masks[FLIPPED_INDEX]).save(root / f"val/masks/{MARKUP}.png")

    def score_predictions(predictions, model_name):
        frames = (
            ScoringInput(
                masks[index],
                predictions[index],
                np.full((1, 1, 3), 1 / 3),
                f"{root}/val/images/{MARKUP if index == FLIPPED_INDEX else index}.png",
                ("north", MARKUP)[index // 5],
                is_sparse=index == SPARSE_INDEX,
            )
            for index in range(10)
        )
        return Evaluation(data, "val", frames, model_name)

    report = score_predictions(labels, MARKUP)
    baseline = score_predictions([mask % 2 for mask in ground_truth], "last month")
    report.against, report.notes = ModelComparison(report, baseline, baseline.model_name), [MARKUP]
    return report


@pytest.fixture(scope="module")
def html(report):
    return render_html_report(report)


@pytest.fixture
def open_page(browser, tmp_path):
    """Opens HTML in the browser, and fails the test on any script error or network request."""
    permissions, errors = ["clipboard-read", "clipboard-write"], []
    context = browser.new_context(permissions=permissions, viewport={"width": 1366, "height": 768})

    def open_html(html):
        (path := tmp_path / "report.html").write_text(html, "utf-8")
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("console", errors.append)
        page.on("request", lambda request: request.url == path.as_uri() or errors.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_html
    context.close()
    assert not errors


def parse_labelling_link(link):
    address, _, query = link.get_attribute("href").partition("?")
    return unquote(address), dict(parse_qsl(query))


def test_page_shows_the_scores_and_escapes_names(open_page, report, html):
    page = open_page(html)
    expect(page.locator("h1")).to_have_text(MARKUP)
    expect(page.locator("#classes tbody td:first-child")).to_have_text(list(CLASSES.names))
    low, high = 100 * report.mean_iou_interval
    expect(page.locator("#classes tfoot")).to_contain_text(
        f"{100 * report.mean_iou:.1f}{low:.1f} to {high:.1f}"
    )
    worst_first = sorted(report.by_recording, key=lambda name: report.by_recording[name].mean_iou)
    expect(page.locator("#recordings tbody td:first-child")).to_have_text(worst_first)
    expect(page.locator("#against th")).to_contain_text([MARKUP, "last month"])
    expect(page.locator("#against tbody tr").last).to_contain_text("better")
    expect(page.locator("#worst h4").first).to_have_text(f"{MARKUP}.png")
    expect(page.locator("#suspects .warning")).to_have_count(0)
    assert page.title() != "run"
    page.wait_for_function("() => [...document.images].every((image) => image.naturalWidth)")


def test_error_layer_marks_the_misclassified_pixels(open_page, report, html):
    page = open_page(html)
    page.get_by_role("button", name=f"{MISSED_INDEX}.png").click()
    screenshot = Image.open(io.BytesIO(page.locator("dialog .layers.errors").screenshot())).convert("RGB")
    red, green, _ = np.moveaxis(np.asarray(screenshot.resize((128, 96)), int), -1, 0)
    expected = report.data.frames("val")[MISSED_INDEX].mask() == 2
    assert np.mean((red - green > 80) != expected) < 0.25 * expected.mean()
    page.keyboard.press("Escape")
    expect(page.locator("dialog")).to_be_hidden()


def test_labelling_links_carry_the_dataset_and_any_repair(open_page, report, html):
    page, root = open_page(html), report.data.root.resolve()
    card = page.locator("#suspects article")
    expect(card).to_contain_text("flipped horizontally")
    checksum = zlib.crc32((root / f"val/masks/{MARKUP}.png").read_bytes())
    assert parse_labelling_link(card.get_by_role("link", name="Repair in agriseg label")) == (
        f"http://127.0.0.1:8765/#val/{MARKUP}",
        {"dataset": str(root), "repair": "flip_horizontal", "mask": str(checksum)},
    )
    link = page.locator("#frames tr", has_text="8.png").get_by_role("link", name="Open in agriseg label")
    assert parse_labelling_link(link) == ("http://127.0.0.1:8765/#val/8", {"dataset": str(root)})

    card.get_by_role("button", name="Copy command").click()
    expect(card.get_by_role("button")).to_have_text("Copied")
    command = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    assert command == ["agriseg", "label", str(root), "--frame", f"val/{MARKUP}"]


def test_object_crops_link_to_their_frames(open_page, html):
    page = open_page(html)
    page.locator("#objects .class-buttons button").nth(2).click()
    # The suspect mask's objects come after the model's errors.
    expect(page.locator(".missed h4")).to_have_text([f"{MISSED_INDEX}.png", f"{MARKUP}.png"])
    expect(page.locator(".missed article").first).to_contain_text(f"predicted as {CLASSES.names[1]}")
    expect(page.locator(".false-positive h4")).to_have_text([f"{MARKUP}.png"])

    names = page.locator("#frames tbody td:first-child")
    page.locator(".missed .zoomable").first.click()
    page.locator("dialog h4 a").click()
    expect(page.locator("dialog")).to_be_hidden()
    expect(names).to_have_text([f"{MISSED_INDEX}.png"])
    page.get_by_role("link", name="List the 2 frames with errors").click()
    expect(names).to_have_text([f"{MARKUP}.png", f"{MISSED_INDEX}.png"])


def test_frames_can_be_sorted_searched_and_filtered_by_class(open_page, report, html):
    page = open_page(html)
    names = page.locator("#frames tbody td:first-child")
    page.get_by_role("button", name="Suspicion").click()
    expect(names.first).to_have_text(f"{MARKUP}.png")
    page.locator("#recordings").get_by_role("link", name="north").click()
    expect(names).to_have_count(5)
    page.get_by_role("searchbox").fill("8.PNG")
    expect(names).to_have_text(["8.png"])

    page.locator("#classes").get_by_role("link", name="7", exact=True).click()
    expect(names).to_have_text([f"{MARKUP}.png", f"{SPARSE_INDEX}.png"])
    page.get_by_label("Filter by class").select_option("2")
    missed_count = f"{np.count_nonzero(report.data.frames('val')[MISSED_INDEX].mask() == 2):,}"
    cells = page.locator("#frames tbody tr").last.locator("td").all_inner_texts()
    assert cells[:6] == [f"{MISSED_INDEX}.png", MARKUP, "0.0", missed_count, missed_count, "0"]


def test_weak_model_with_long_and_unmatched_classes_fits_a_laptop_screen(open_page):
    classes = ClassSet.from_names(
        [*(f"non-traversable low vegetation of kind {kind}" for kind in "ABC"), NO_MATCH]
    )
    masks = list(map(make_field_labels, range(4)))
    data = Dataset.from_arrays(classes, val=([IMAGE] * 4, masks))
    frames = [(mask, np.where(mask == 0, 1, 3)) for mask in masks]
    page = open_page(render_html_report(Evaluation(data, "val", frames, "weak")))
    expect(page.locator("#suspects .warning")).to_contain_text("too weak to judge")
    expect(page.locator("#worst article").first).to_contain_text("predicted as an unscored class")
    assert NO_MATCH not in page.locator("main").inner_text()
    assert page.locator("#classes .scrollable").evaluate("(table) => table.scrollWidth <= table.clientWidth")


def test_page_size_is_bounded_for_ten_thousand_frames(open_page, report):
    large_report = copy.copy(report)
    large_report.by_frame = [copy.copy(frame) for frame in report.by_frame * 1000]
    large_report.frames, large_report.against = 10_000, None
    large_report.suspects = [frame for frame in large_report.by_frame if frame.cause]
    large_report.data = replace(report.data, splits={"val": report.data.frames("val") * 1000})
    html = render_html_report(large_report)
    assert len(html) < 2_000_000
    page = open_page(html)
    expect(page.locator("#frames .show-more")).to_have_text("Show more (9,975 left)")
    assert page.locator("*").count() < 3000
