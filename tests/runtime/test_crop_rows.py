import cv2
import numpy as np
import pytest

from agriseg_tf.runtime.crop_rows import RowTracker, find_crop_rows


def get_row_x(y, index, size, offset=0.0, horizon=-0.2, heading=0.1, bend=0.0, spacing=0.3):
    """The exact position of a row on flat ground, in pixels from the top left corner."""
    nearness = (y / size[0] - horizon) / (1 - horizon)
    lateral = heading * (1 - nearness) + bend * (1 - nearness) ** 3 + (index + offset) * spacing * nearness
    return size[1] * (0.5 + lateral)


def render_rows(size, seed=0, row_width=0.25, **geometry):
    """Rows with gaps, and weeds between them."""
    rng = np.random.default_rng(seed)
    y, x = np.indices(size) + 0.5
    first, second = (get_row_x(y, index, size, **geometry) for index in (0, 1))
    position = (x - first) / np.maximum(second - first, 1e-3)
    noise = cv2.resize(rng.random((30, 40)), size[::-1])
    plants = (np.abs(position - np.rint(position)) < row_width / 2) & (noise > 0.3) | (noise < 0.1)
    return (plants & (second > first)).astype(np.float32)


@pytest.mark.parametrize("size", [(240, 320), (720, 1280), (400, 300)])
@pytest.mark.parametrize(
    "geometry",
    [
        {},
        {"offset": 0.4, "heading": -0.25},
        {"bend": 0.3, "spacing": 0.2},
        {"horizon": 0.3},
        {"horizon": -50, "heading": 8, "spacing": 0.12},
    ],
)
@pytest.mark.parametrize("row_width", [0.1, 0.6])
def test_rows_match_the_rendered_geometry(size, geometry, row_width):
    rows = find_crop_rows(render_rows(size, row_width=row_width, **geometry))
    assert (np.diff(rows.lines[:, 0, 0]) > 0).all() and (np.diff(rows.lines[0, :, 1]) < 0).all()
    assert rows.lines[0, -1, 1] >= size[0] * geometry.get("horizon", 0)
    middle = np.abs(rows.lines[:, 0, 0] - size[1] / 2).argmin()
    x, y = rows.lines[middle - 1 : middle + 2, :20].transpose(2, 0, 1)
    first, second = (get_row_x(y, index, size, **geometry) for index in (0, 1))
    position = (x - first) / (second - first)
    expected = np.rint(position[1, 0]) + np.array([[-1], [0], [1]])
    assert np.abs(position - expected).mean() < 0.03


@pytest.mark.parametrize("seed", range(10))
def test_texture_without_rows_has_none(seed):
    rng = np.random.default_rng(seed)
    noise = cv2.resize(rng.random((12 + 8 * seed, 16 + 10 * seed)), (320, 240))
    assert find_crop_rows(noise > 0.6) is None


@pytest.mark.parametrize("value", [0, 0.5, 1])
@pytest.mark.parametrize("size", [(1, 1), (240, 320)])
def test_uniform_map_has_no_rows(value, size):
    assert find_crop_rows(np.full(size, value)) is None


def test_trail_with_a_grass_strip_has_no_rows():
    y, x = np.indices((240, 320))
    lateral = np.abs(x - 160) / np.maximum(y - 60, 1)
    assert find_crop_rows((lateral < 0.1) | (lateral > 0.5)) is None


def test_tracker_keeps_its_row_while_the_camera_drifts_over_another():
    tracker, size = RowTracker(), (240, 320)
    for step, offset in enumerate(np.linspace(0, 1.4, 8)):
        rows = find_crop_rows(render_rows(size, seed=step, offset=offset))
        index = tracker.follow_row(rows, int(np.abs(rows.lines[:, 0, 0] - 160).argmin()))
        x, y = rows.lines[index, 3]
        assert x == pytest.approx(get_row_x(y, 0, size, offset=offset), abs=8)
        assert tracker.follow_row(None, 0) is None
