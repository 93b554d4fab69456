"""Measurements of rendered scenes whose answers are known."""

import json
import math

import numpy as np
import pytest

from agriseg_tf.camera import Mount
from agriseg_tf.camera.frame_geometry import create_measurer
from agriseg_tf.errors import UsageError
from agriseg_tf.runtime import SegmentationResult
from agriseg_tf.runtime.measurement import compute_plant_probability
from agriseg_tf.runtime.occupancy_grid import list_free_ray_ends, list_occupied_points
from tests.helpers.ground_scenes import (
    BALE,
    DISTORTED,
    FISHEYE,
    NAMES,
    PERSON,
    PINHOLE,
    ROLES,
    SKY,
    SOIL,
    WHEAT,
    render_scene,
)

MOUNT = Mount(2, 15)
ALL_NAMES = "cover", "obstacles", "rows", "edge"


def create_result(labels, confidence=0.95):
    return SegmentationResult(labels, np.full(labels.shape, confidence, np.float32))


def measure_labels(labels, name, camera=PINHOLE, mount=MOUNT):
    return create_measurer(NAMES, ROLES, camera, mount).measure(create_result(labels), [name])[name]


def get_cell(grid, x, y):
    return grid[int((y + 20) // 0.1), int((x + 20) // 0.1)]


def compute_lateral_offset(x, y, heading):
    return y * math.cos(math.radians(heading)) - x * math.sin(math.radians(heading))


def render_rows(offset, heading=0.0, camera=PINHOLE, mount=MOUNT):
    def get_labels(x, y):
        return np.where((compute_lateral_offset(x, y, heading) - offset + 0.1) % 0.75 < 0.2, WHEAT, SOIL)

    return render_scene(camera, mount, get_labels)


@pytest.mark.parametrize(
    ("camera", "mount"),
    [(PINHOLE, MOUNT), (DISTORTED, Mount(2, 10, 8, -10, 1, 0.3)), (FISHEYE, Mount(1.5, 20, 180, 5))],
)
def test_obstacles_are_located_from_near_to_far(camera, mount):
    panels = [(BALE, 9, (1, 2.2), (0, 1.2)), (PERSON, 6, (-1.5, -1), (0, 1.7))]
    labels = render_scene(camera, mount, panels=panels)
    person, bale = measure_labels(labels, "obstacles", camera, mount)
    assert (person["class"], bale["class"]) == ("person", "bale")
    assert (person["x"], bale["x"]) == pytest.approx((6, 9), rel=0.02)
    assert -1.55 < person["y"] < -0.95
    assert 0.95 < bale["y"] < 2.25
    rows, columns = np.nonzero(labels == PERSON)
    assert person["box"] == [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize("mount", [MOUNT, Mount(0.7), Mount(3, 15, 5)])
@pytest.mark.parametrize("hidden_height", [0.4, 1.0, 1.3, 1.5])
def test_person_in_crop_is_never_placed_too_far(mount, hidden_height):
    body = [(PERSON, 10, (-0.22, 0.22), (0, 1.5)), (PERSON, 10, (-0.08, 0.08), (1.5, 1.73))]
    labels = render_scene(PINHOLE, mount, panels=[*body, (WHEAT, 9.99, (-9, 9), (0, hidden_height))])
    assert measure_labels(labels, "obstacles", mount=mount)[0]["x"] == pytest.approx(10, rel=0.04)
    # Crop up to the camera leaves only the apparent size.
    labels[labels == SOIL] = WHEAT
    assert 5 < measure_labels(labels, "obstacles", mount=mount)[0]["x"] <= 10


def test_region_above_the_horizon_or_without_a_mount_has_no_position():
    labels = render_scene(PINHOLE, MOUNT, panels=[(PERSON, 9, (0, 1), (2.3, 3)), (BALE, 9, (2, 3), (2.3, 3))])
    for mount in MOUNT, None:
        assert [(entry["x"], entry["y"]) for entry in measure_labels(labels, "obstacles", mount=mount)] == [
            (None, None)
        ] * 2


def test_obstacles_that_overlap_in_the_image_are_separated_by_range():
    labels = render_scene(
        PINHOLE, MOUNT, panels=[(BALE, 16, (0, 4), (0, 1.5)), (BALE, 8, (-1, 0.5), (0, 1.5))]
    )
    assert [entry["x"] for entry in measure_labels(labels, "obstacles")] == pytest.approx([8, 16], rel=0.02)
    assert len(measure_labels(labels, "obstacles", mount=None)) == 1


def test_region_inside_a_hole_of_its_class_is_separate():
    labels = np.full((9, 9), BALE, np.uint8)
    labels[2:7, 2:7], labels[4, 4] = SOIL, BALE
    assert [entry["box"] for entry in measure_labels(labels, "obstacles", None, None)] == [
        [0, 0, 9, 9],
        [4, 4, 5, 5],
    ]


@pytest.mark.parametrize("camera", [PINHOLE, FISHEYE])
def test_cover_is_a_fraction_and_an_area(camera):
    labels = render_scene(
        camera, MOUNT, lambda x, y: np.where((abs(x - 5) < 1.5) & (abs(y) < 1), WHEAT, SOIL)
    )
    record = create_measurer(NAMES, ROLES, camera, MOUNT).measure(create_result(labels), "cover")
    assert record["cover"]["wheat"] == pytest.approx((labels == WHEAT).mean(), abs=1e-6)
    assert record["cover_area"]["wheat"] == pytest.approx(6, rel=0.03)
    assert record["cover_area"]["sky"] == 0


@pytest.mark.parametrize("camera", [PINHOLE, FISHEYE])
def test_grid_frees_only_visible_drivable_ground(camera):
    def get_labels(x, y):
        return np.where(y < -2, WHEAT, SOIL)

    panels = [(BALE, 8.05, (1, 2.5), (0, 2.5)), (PERSON, 6.05, (-0.6, -0.2), (0, 2.1))]
    measurer, labels = (
        create_measurer(NAMES, ROLES, camera, MOUNT),
        render_scene(camera, MOUNT, get_labels, panels),
    )
    grid = measurer.compute_occupancy_grid(create_result(labels))
    assert (grid.shape, grid.dtype) == ((400, 400), np.int8)
    assert {get_cell(grid, *point) for point in [(5, 0.5), (7.5, 1.5), (15, 0.5)]} == {0}
    assert {get_cell(grid, *point) for point in [(8.05, 1.55), (6.05, -0.45), (7.05, -2.05)]} == {100}
    assert {
        get_cell(grid, *point) for point in [(12, 2.5), (9, -0.6), (8, -4), (-5, 0), (0.2, 0), (2, 15)]
    } == {-1}
    x, y = list_occupied_points(grid, 0.1).T
    assert ((abs(y + 2) < 0.2) | (abs(x - 8.05) < 0.3) | (abs(x - 6.05) < 0.6)).all()
    ends = list_free_ray_ends(grid, 0.1)
    assert all(get_cell(grid, *point) == 0 for point in ends)
    assert ends[abs(ends[:, 1] / ends[:, 0] - 0.2) < 0.05, 0] == pytest.approx(7.95, abs=0.15)
    assert not (measurer.compute_occupancy_grid(create_result(labels, 0.5)) == 0).any()


def test_blind_camera_measures_nothing_and_says_so():
    measurer, result = create_measurer(NAMES, ROLES, PINHOLE, MOUNT), create_result(render_rows(0), 0)
    record = measurer.measure(result, ALL_NAMES[1:])
    assert record == {"blind": True, "obstacles": [], "rows": None, "edge": None}
    assert (measurer.compute_occupancy_grid(result) == -1).all()


@pytest.mark.parametrize(("camera", "mount"), [(PINHOLE, MOUNT), (DISTORTED, Mount(1.6, 30, 0, 3, 1, 0.2))])
def test_rows_have_offset_heading_and_spacing(camera, mount):
    rows = measure_labels(render_rows(0.2, -4, camera, mount), "rows", camera, mount)
    assert (rows["offset"], rows["spacing"]) == pytest.approx((0.2, 0.75), abs=0.03)
    assert rows["heading"] == pytest.approx(-4, abs=0.5)


def test_followed_row_stays_the_same_until_a_reset():
    measurer, offsets = create_measurer(NAMES, ROLES, PINHOLE, MOUNT), [0.1, 0.3, 0.5, 0.7]
    results = [create_result(render_rows(offset)) for offset in offsets]
    assert [measurer.measure(result, "rows")["rows"]["offset"] for result in results] == pytest.approx(
        offsets, abs=0.04
    )
    measurer.reset()
    assert measurer.measure(results[-1], "rows")["rows"]["offset"] == pytest.approx(-0.05, abs=0.04)


def test_plant_probability_is_complemented_outside_crop():
    probability = compute_plant_probability(np.uint8([[WHEAT, SOIL]]), np.float32([[0.9, 0.8]]), ROLES)
    np.testing.assert_allclose(probability, [[0.9, 0.2]], atol=1e-6)


@pytest.mark.parametrize("camera", [PINHOLE, FISHEYE])
@pytest.mark.parametrize("side", [1, -1])
def test_edge_has_offset_and_heading_despite_patches_and_an_occluder(camera, side):
    def get_labels(x, y):
        is_patch = (abs(x - 5) < 0.3) & (abs(abs(y + 1) - 1.5) < 0.3)
        return np.where((side * (compute_lateral_offset(x, y, 3) + 1.1) < 0) ^ is_patch, WHEAT, SOIL)

    labels = render_scene(camera, MOUNT, get_labels, [(PERSON, 6, (-1, -0.6), (0, 0.7))])
    edge = measure_labels(labels, "edge", camera)
    assert edge["offset"] == pytest.approx(-1.1, abs=0.04)
    assert edge["heading"] == pytest.approx(3, abs=0.6)
    assert edge["line"][0][1] > 355 > 130 > edge["line"][-1][1]


@pytest.mark.parametrize("transpose", [False, True])
def test_curved_edge_is_traced_in_any_direction(transpose):
    y, x = np.mgrid[:300, :400] + 0.5
    labels = np.where(x < 200 + 40 * np.sin(y / 90), WHEAT, SOIL)
    edge = measure_labels(labels.T if transpose else labels, "edge", None, None)
    x, y = np.array(edge["line"]).T[:: -1 if transpose else 1]
    assert abs(x - 200 - 40 * np.sin(y / 90)).max() < 2
    assert np.ptp(y) > 295
    assert edge["offset"] is edge["heading"] is None


def test_uniform_field_and_isolated_patch_have_no_edge_or_rows():
    labels = np.full((360, 640), WHEAT, np.uint8)
    labels[:100], labels[200:260, 300:380] = SKY, SOIL
    assert measure_labels(labels, "edge") is measure_labels(labels, "rows") is None


@pytest.mark.parametrize("size", [(1, 1), (2, 50), (90, 160)])
def test_noise_of_any_size_gives_strict_json(size):
    labels = np.random.default_rng(0).integers(5, size=size)
    measurer = create_measurer(NAMES, ROLES, *((FISHEYE, MOUNT) if size == (90, 160) else (None, None)))
    record = measurer.measure(create_result(labels), ALL_NAMES)
    assert json.loads(json.dumps(record, allow_nan=False)) == record


def test_invalid_requests_are_named():
    result = create_result(np.zeros((8, 8), np.uint8))
    measurer = create_measurer(["road", "other"], ["drivable", None], None, None)
    for names, message in (
        ("rows", "role 'crop'"),
        ("obstacles", "'living' or 'obstacle'"),
        ("row", "has 'row'"),
    ):
        with pytest.raises(UsageError, match=message):
            measurer.measure(result, [names])
    with pytest.raises(UsageError, match="needs `camera` and `mount`"):
        measurer.compute_occupancy_grid(result)
    with pytest.raises(UsageError, match="Pass `camera`"):
        create_measurer(NAMES, ROLES, None, MOUNT)
    with pytest.raises(UsageError, match="aspect ratio of 360x640"):
        create_measurer(NAMES, ROLES, PINHOLE, MOUNT).measure(result, ["cover"])
    with pytest.raises(UsageError, match="`resolution` is 0"):
        create_measurer(NAMES, ROLES, PINHOLE, MOUNT).compute_occupancy_grid(create_result(render_rows(0)), 0)
