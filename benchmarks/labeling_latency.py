"""The latency of the labelling pages on a 1920×1080 frame, in Chromium, with the real server and encoder.

    OPENBLAS_NUM_THREADS=1 python benchmarks/labeling_latency.py IMAGE [--repeats 12]

`agriseg label` sets that variable itself.

It needs Playwright, and `chromium` on the path. The image and the window are both 1920×1080. A stroke is timed from
the mouse event to the end of the browser frame that draws it. Saving and proposals are timed from the button release,
proposals until they are drawn. A question is timed from the key that answers the previous one, at two keys a second.
"""

import argparse
import shutil
import tempfile
import threading
from pathlib import Path

import cv2
import numpy as np
from playwright.sync_api import sync_playwright

# A task posted from an animation frame runs after that frame has been painted and submitted.
AFTER_PAINT_SCRIPT = """window.runAfterPaint = (callback) =>
  requestAnimationFrame(() => {
    const channel = new MessageChannel();
    channel.port1.onmessage = callback;
    channel.port2.postMessage(0);
  });"""

PAINT_TIMER_SCRIPT = """async () => {
  const { editor } = await import("./paint_page.js");
  Object.assign(window, { editor, times: {} });
  const recordPaint = (name, start) => runAfterPaint(() => (times[name] = performance.now() - start));
  let releaseTime = null, proposalVersion = null;
  addEventListener("pointerdown", (event) => recordPaint("press", event.timeStamp));
  addEventListener("pointermove", (event) => event.buttons && recordPaint("drag", event.timeStamp));
  addEventListener("pointerup", (event) => {
    [releaseTime, proposalVersion] = [event.timeStamp, editor.layer.proposalVersion];
  });
  editor.addEventListener("change", () => {
    if (releaseTime === null || editor.saveQueue.pending.length) return;
    times.saved ??= performance.now() - releaseTime;
    if (editor.layer.proposalVersion === proposalVersion) return;
    recordPaint("proposed", releaseTime);
    releaseTime = null;
  });
}"""

QUERY_TIMER_SCRIPT = """async () => {
  const { controller } = await import("./query_page.js");
  Object.assign(window, { controller, times: [] });
  let keyTime = null, answeredSample = null;
  addEventListener("keydown", (event) => ([keyTime, answeredSample] = [event.timeStamp, controller.sample]), true);
  controller.addEventListener("change", () => {
    if (keyTime === null || !controller.sample || controller.sample === answeredSample) return;
    const start = keyTime;
    keyTime = null;
    runAfterPaint(() => times.push(performance.now() - start));
  });
}"""


def wait_for(page, expression):
    page.wait_for_function(f"() => Boolean({expression})", polling=50, timeout=300_000)


def time_stroke(page, rng):
    """Press at a random point and drag a short way. Return each latency in milliseconds."""
    page.evaluate("() => { window.times = {}; }")
    box = page.locator("#image").bounding_box()
    x, y = rng.uniform(0.05, 0.9, 2)
    page.keyboard.press(str(1 + int(8 * y)))
    x, y = box["x"] + x * box["width"], box["y"] + y * box["height"]
    page.mouse.move(x, y)
    page.wait_for_timeout(100)
    page.mouse.down()
    wait_for(page, "times.press")
    page.mouse.move(x + 90, y + 30)
    wait_for(page, "times.drag")
    page.mouse.up()
    wait_for(page, "times.proposed")
    return page.evaluate("times")


def time_answers(page, count):
    page.evaluate(QUERY_TIMER_SCRIPT)
    wait_for(page, "controller.mode !== 'loading'")
    page.locator("#questions").click()
    wait_for(page, "controller.sample")
    for index in range(count):
        page.wait_for_timeout(500)
        page.keyboard.press(str(1 + index % 8))
        wait_for(page, f"times.length > {index}")
    return page.evaluate("times")


def measure_latencies(url, repeats):
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1920, "height": 1080})
        page.add_init_script(AFTER_PAINT_SCRIPT)
        page.goto(url)
        page.evaluate(PAINT_TIMER_SCRIPT)
        wait_for(page, "!editor.notice && editor.layer?.proposalVersion?.endsWith('-0') === false")
        page.wait_for_timeout(4000)  # Lets the server prepare the next frames.
        rng, latencies = np.random.default_rng(0), {}
        for key, tool in (("s", "Regions"), ("b", "Brush")):
            page.keyboard.press(key)
            strokes = [time_stroke(page, rng) for _ in range(repeats)]
            for name, title in (("press", "a click is drawn"), ("drag", "a drag is drawn")):
                latencies[f"{tool}: {title}"] = [times[name] for times in strokes]
            for name, title in (("saved", "The edit is on disk"), ("proposed", "New proposals are drawn")):
                latencies.setdefault(title, []).extend(times[name] for times in strokes)
        page.goto(f"{url}ask.html")
        latencies["The next question is drawn"] = time_answers(page, 3 * repeats)
    return latencies


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("image")
    parser.add_argument("--repeats", type=int, default=12)
    args = parser.parse_args()

    from agriseg_tf.classes import FARM
    from agriseg_tf.data import read_image, write_image
    from agriseg_tf.labeling import AnnotationStore, LabelServer

    with tempfile.TemporaryDirectory() as root:
        image = cv2.resize(read_image(args.image), (1920, 1080))
        for index in range(4):
            write_image(Path(root, f"images/{index}.jpg"), np.roll(image, 100 * index, 1))
        with LabelServer(AnnotationStore(root, FARM)) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            latencies = measure_latencies(server.url, args.repeats)
            server.shutdown()
    print("| Milliseconds until | Minimum | Median | Maximum |\n|---|--:|--:|--:|")
    for title in sorted(latencies, key=lambda title: np.median(latencies[title])):
        minimum, median, maximum = np.percentile(latencies[title], [0, 50, 100])
        print(f"| {title} | {minimum:.0f} | {median:.0f} | {maximum:.0f} |")


if __name__ == "__main__":
    main()
