"""The ROS messages of a mounted camera's prediction, for both bags and a live node."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .measurement import FrameMeasurer
from .occupancy_grid import RESOLUTION, list_free_ray_ends, list_occupied_points
from .undistortion import is_pinhole

#: The message type of each topic under `segmentation/`.
GEOMETRY_TOPICS = {
    "grid": "nav_msgs/msg/OccupancyGrid",
    "obstacles": "sensor_msgs/msg/PointCloud2",
    "free_space": "sensor_msgs/msg/PointCloud2",
    "camera_info": "sensor_msgs/msg/CameraInfo",
}
VEHICLE_FRAME = "base_link"

# Nav2 discards points below `min_obstacle_height`, which is 0 by default, after transforming them.
_POINT_HEIGHT = 0.5
_FLOAT32_DATATYPE = 7


def build_geometry_messages(
    create_message: Callable[..., Any],
    measurer: FrameMeasurer,
    result: Any,
    header: Any,
    vehicle_frame: str = VEHICLE_FRAME,
) -> dict[str, Any]:
    """Build one message for each of `GEOMETRY_TOPICS`.

    Args:
        create_message: Takes a type's name and its fields as keywords. Numeric sequences are NumPy arrays.
        measurer: It must have a mount.
        result: The frame's labels and confidence.
        header: The `std_msgs/Header` of the frame.
        vehicle_frame: The `frame_id` of the frame that the mount refers to.
    """
    grid = measurer.compute_occupancy_grid(result)
    vehicle_header = create_message("std_msgs/msg/Header", stamp=header.stamp, frame_id=vehicle_frame)
    obstacles, free_space = (
        _build_point_cloud(create_message, vehicle_header, list_points(grid, RESOLUTION))
        for list_points in (list_occupied_points, list_free_ray_ends)
    )
    return {
        "grid": _build_occupancy_grid(create_message, vehicle_header, grid),
        "obstacles": obstacles,
        "free_space": free_space,
        "camera_info": _build_camera_info(create_message, header, measurer.lens or {}, result.labels.shape),
    }


def _build_occupancy_grid(create_message: Callable[..., Any], header: Any, grid: np.ndarray) -> Any:
    corner = -len(grid) * RESOLUTION / 2
    origin = create_message(
        "geometry_msgs/msg/Pose",
        position=create_message("geometry_msgs/msg/Point", x=corner, y=corner, z=0.0),
        orientation=create_message("geometry_msgs/msg/Quaternion", x=0.0, y=0.0, z=0.0, w=1.0),
    )
    info = create_message(
        "nav_msgs/msg/MapMetaData",
        map_load_time=header.stamp,
        resolution=RESOLUTION,
        width=grid.shape[1],
        height=grid.shape[0],
        origin=origin,
    )
    return create_message(GEOMETRY_TOPICS["grid"], header=header, info=info, data=grid.ravel())


def _build_point_cloud(create_message: Callable[..., Any], header: Any, points: np.ndarray) -> Any:
    coordinates = np.full((len(points), 3), _POINT_HEIGHT, "<f4")
    coordinates[:, :2] = points
    fields = [
        create_message(
            "sensor_msgs/msg/PointField", name=name, offset=4 * index, datatype=_FLOAT32_DATATYPE, count=1
        )
        for index, name in enumerate("xyz")
    ]
    return create_message(
        GEOMETRY_TOPICS["obstacles"],
        header=header,
        height=1,
        width=len(points),
        fields=fields,
        is_bigendian=False,
        point_step=12,
        row_step=coordinates.nbytes,
        data=coordinates.ravel().view(np.uint8),
        is_dense=True,
    )


def _build_camera_info(
    create_message: Callable[..., Any], header: Any, lens: Mapping[str, Any], size: tuple[int, int]
) -> Any:
    scale = np.divide(size, lens["size"])[::-1]
    matrix = np.diag([*(scale * lens["focal"]), 1.0])
    matrix[:2, 2] = (np.add(lens["centre"], 0.5) * scale) - 0.5
    model, distortion = "equidistant", np.array(lens["distortion"], float)
    if is_pinhole(lens):
        model, distortion = (
            ("rational_polynomial", distortion) if distortion[5:].any() else ("plumb_bob", distortion[:5])
        )
    return create_message(
        GEOMETRY_TOPICS["camera_info"],
        header=header,
        height=size[0],
        width=size[1],
        distortion_model=model,
        d=distortion,
        k=matrix.ravel(),
        r=np.eye(3).ravel(),
        p=np.pad(matrix, ((0, 0), (0, 1))).ravel(),
        binning_x=0,
        binning_y=0,
        roi=create_message(
            "sensor_msgs/msg/RegionOfInterest", x_offset=0, y_offset=0, height=0, width=0, do_rectify=False
        ),
    )
