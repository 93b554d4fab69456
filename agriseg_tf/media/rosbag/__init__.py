"""ROS 1 and ROS 2 bags. Only `paths` works without the optional `rosbags` package."""
