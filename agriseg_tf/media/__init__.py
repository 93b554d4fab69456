"""Image codecs, videos, ROS bags and live sources. Nothing here imports TensorFlow."""
