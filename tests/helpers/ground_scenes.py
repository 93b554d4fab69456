"""Renders scenes of known geometry with OpenCV's projection, independently of `runtime.ground_projection`."""

import cv2
import numpy as np

from agriseg_tf.camera import Camera

NAMES = "soil", "wheat", "person", "bale", "sky"
ROLES = "drivable", "crop", "living", "obstacle", "sky"
SOIL, WHEAT, PERSON, BALE, SKY = range(5)

PINHOLE = Camera((360, 640), (420, 425), (322, 177), (), "pinhole")
DISTORTED = Camera((360, 640), (420, 425), (322, 177), (-0.2, 0.06, 0.002, -0.001, -0.005), "pinhole")
RATIONAL = Camera((360, 640), (420, 425), (322, 177), (0.3, 0.02, 0.002, -0.001, 0, 0.6, 0.05, 0), "pinhole")
FISHEYE = Camera((360, 640), (300, 302), (322, 177), (0.08, -0.012, 0.002, 0))


def get_matrix(camera):
    (focal_x, focal_y), (center_x, center_y) = camera.focal, camera.centre
    return np.array([[focal_x, 0, center_x], [0, focal_y, center_y], [0, 0, 1]])


def get_camera_to_vehicle(mount):
    rotation = np.eye(3)
    for axis, degrees in (2, mount.yaw), (1, mount.pitch), (0, mount.roll):
        rotation = rotation @ cv2.Rodrigues(np.radians(degrees) * np.eye(3)[axis])[0]
    right, down, forward = -rotation[:, 1], -rotation[:, 2], rotation[:, 0]
    return np.stack([right, down, forward], axis=1)


def project_points(points, camera, mount):
    """Return the pixels, from the image's corner, of (N, 3) points in the vehicle's frame."""
    points = (np.asarray(points, float) - (mount.x, mount.y, mount.height)) @ get_camera_to_vehicle(mount)
    project = cv2.fisheye.projectPoints if camera.model == "fisheye" else cv2.projectPoints
    pixels = project(
        points[:, None], np.zeros(3), np.zeros(3), get_matrix(camera), np.array(camera.distortion)
    )[0]
    return pixels.reshape(-1, 2) + 0.5


def render_scene(camera, mount, get_ground_labels=None, panels=()):
    """Ray-cast labels of the camera's size.

    Args:
        get_ground_labels: Maps arrays of ground x and y to labels. By default the ground is soil.
        panels: Vertical rectangles from far to near, as (label, x, (min_y, max_y), (min_z, max_z)).
    """
    pixels = np.dstack(np.meshgrid(*map(np.arange, camera.size[::-1]))).reshape(-1, 1, 2).astype(float)
    undistort = cv2.fisheye.undistortPoints if camera.model == "fisheye" else cv2.undistortPoints
    normalized = undistort(pixels, get_matrix(camera), np.array(camera.distortion)).reshape(*camera.size, 2)
    rays = np.dstack([normalized, np.ones(camera.size)]) @ get_camera_to_vehicle(mount).T
    origin = np.array([mount.x, mount.y, mount.height])
    x, y, _ = np.moveaxis(origin + rays * mount.height / np.maximum(-rays[..., 2:], 1e-9), -1, 0)
    labels = np.where(rays[..., 2] < 0, get_ground_labels(x, y) if get_ground_labels else SOIL, SKY)
    for label, panel_x, (min_y, max_y), (min_z, max_z) in panels:
        distances = (panel_x - mount.x) / rays[..., :1]
        _, y, z = np.moveaxis(origin + rays * distances, -1, 0)
        labels[(distances[..., 0] > 0) & (min_y <= y) & (y <= max_y) & (min_z <= z) & (z <= max_z)] = label
    return labels.astype(np.uint8)
