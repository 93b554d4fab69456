"""Camera intrinsics, a camera's mount on the vehicle, and their files."""

from agriseg_tf.camera.intrinsics import Camera
from agriseg_tf.camera.mount import Mount

__all__ = ["Camera", "Mount"]
