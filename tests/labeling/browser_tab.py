"""One tab of a real browser, driven by mouse and keyboard."""

import io

import numpy as np
import pytest
from PIL import Image

from tests.labeling.server_client import FRAME_SIZE

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

QUERY_PROMPT = "What is at the centre of the mark?"


class BrowserTab:
    """Points are (x, y) in frame pixels."""

    def __init__(self, context, url, before_load=None):
        self.page = context.new_page()
        self.page.on("dialog", lambda dialog: dialog.accept())
        if before_load:
            before_load(self.page)
        self.page.goto(url)

    def expect_element(self, element_id):
        return expect(self.page.locator(f"#{element_id}"))

    def find_button(self, name, exact=False):
        return self.page.get_by_role("button", name=name, exact=exact)

    def wait_for(self, expression):
        self.page.wait_for_function(f"() => Boolean({expression})", polling=30, timeout=60_000)

    def wait_for_editor(self):
        self.page.evaluate("import('./paint_page.js').then(({ editor }) => { window.editor = editor; })")
        self.wait_for("editor.layer?.regions")

    def wait_for_sample(self):
        """Wait until the question page accepts input, and return its frame key, y and x."""
        self.page.evaluate(
            "import('./query_page.js').then(({ controller }) => { window.controller = controller; })"
        )
        self.wait_for("controller.acceptsAnswer")
        return self.page.evaluate(
            "[controller.sample.frameKey, controller.sample.point?.y, controller.sample.point?.x]"
        )

    def wait_until_saved(self):
        self.wait_for("document.getElementById('save-status').textContent === 'Saved'")

    def reload_editor(self):
        self.page.reload()
        self.wait_for_editor()

    def get_screen_point(self, x, y, element_id="image"):
        box = self.page.locator(f"#{element_id}").bounding_box()
        height, width = FRAME_SIZE
        return box["x"] + (x + 0.5) * box["width"] / width, box["y"] + (y + 0.5) * box["height"] / height

    def click_sample(self, x, y, click_count=1):
        """Click on the full frame of the question page."""
        self.wait_for_sample()
        self.page.mouse.click(*self.get_screen_point(x, y, "frame-canvas"), click_count=click_count)

    def drag_mouse(self, *points, button="left"):
        first, *others = [self.get_screen_point(*point) for point in points]
        self.page.mouse.move(*first)
        self.page.mouse.down(button=button)
        for point in others:
            self.page.mouse.move(*point)
        self.page.mouse.up(button=button)

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def capture_patch(self, x, y):
        """Return the RGB screen pixels of a 12-pixel square at a point of the painting page."""
        left, top = self.get_screen_point(x, y)
        return decode_image(self.page.screenshot(clip={"x": left, "y": top, "width": 12, "height": 12}))

    def measure_contrast(self, x, y):
        return np.ptp(self.capture_patch(x, y), axis=(0, 1)).max()


def decode_image(content):
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"), int)
