import os
import shutil
from pathlib import Path

import pytest

NO_REAL_DATA = "set AGRISEG_DATA to run the tests on real data"
# The exact message of each skip that CI tolerates, and why CI cannot provide what the test needs.
SKIPS_ALLOWED_IN_CI = {
    NO_REAL_DATA: "The data sets' licences keep them out of the repository, so a bare clone has none.",
    "a small disk cannot be mounted here": "Mounting a tmpfs needs privileges that a container may lack.",
    "workers listen on every interface, so they run only in a network namespace of their own": (
        "Creating a network namespace needs privileges that a container may lack."
    ),
}


@pytest.fixture(scope="session")
def real_data():
    """The directory that contains camvid/, ycor/, annotations/, media/ and the rest."""
    directory = os.environ.get("AGRISEG_DATA")
    if not directory:
        pytest.skip(NO_REAL_DATA)
    return Path(directory).resolve()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Isolate the tests from the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AGRISEG_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def scenes():
    """A few small synthetic frames."""
    from agriseg_tf.data import synthetic

    return synthetic(7, 3, 3, size=(48, 80))


@pytest.fixture
def scenes_directory(scenes, tmp_path):
    scenes.save(tmp_path / "scenes")
    return tmp_path / "scenes"


@pytest.fixture(scope="session")
def hub_weights():
    """The paths of the pretrained encoders. Skips the test if they cannot be downloaded."""
    from agriseg_tf.backbones import ENCODERS, hub
    from agriseg_tf.errors import DataError

    try:
        rows = (ENCODERS[name] for name in ("dinov2-small", "mobilenetv4-small", "mobilenetv3-large"))
        return [hub.fetch_weights_file(row.source, row.revision) for row in rows]
    except DataError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def browser():
    """A headless Chromium, from the CHROMIUM variable or from PATH."""
    playwright = pytest.importorskip("playwright.sync_api")
    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    if not program:
        pytest.skip("install chromium to test the page")
    playwright.expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


def reject_unlisted_skip(report):
    """In CI, turn a skip into a failure unless `SKIPS_ALLOWED_IN_CI` lists its reason."""
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason not in SKIPS_ALLOWED_IN_CI:
            report.outcome = "failed"
            report.longrepr = f"Skipped in CI for a reason that SKIPS_ALLOWED_IN_CI does not list: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return reject_unlisted_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return reject_unlisted_skip((yield))
