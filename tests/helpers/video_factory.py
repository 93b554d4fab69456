"""Small test videos whose frames encode their own index."""

from fractions import Fraction

import av
import numpy as np


def create_indexed_image(index, size=(72, 128)):
    """Return a moving texture with a red top-left corner, whose bottom rows encode `index` in 8 bits."""
    height, width = size
    rows, columns = np.mgrid[:height, :width]
    image = np.stack([(columns + 3 * index) * 2, rows * 2, (rows + columns + index) * 5], -1) % 128 + 64
    image[:16, :16] = (255, 0, 0)
    image[-16:] = 255 * (index >> (8 * columns[-16:] // width) & 1)[..., None]
    return image.astype(np.uint8)


def read_frame_index(image):
    bits = image[-8, image.shape[1] // 16 :: image.shape[1] // 8, 1] > 128
    return sum(int(bit) << position for position, bit in enumerate(bits))


def create_video(
    path,
    frame_count=30,
    *,
    fps=10,
    first_index=0,
    size=(72, 128),
    times=None,
    ticks=None,
    codec="libx264",
    options=None,
    faststart=False,
    rotation=None,
    mirror=False,
):
    """Write indexed frames. `times` in seconds, or `ticks` in frame periods, override `frame_count`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options={"movflags": "+faststart"} if faststart else {}) as container:
        stream = container.add_stream(codec, fps, options or {"g": "8"})
        stream.codec_context.height, stream.codec_context.width = size
        stream.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
            ticks = [round(1000 * time) for time in times]
        if rotation is not None:
            stream.set_display_rotation(rotation, hflip=mirror)
        for index, tick in enumerate(ticks or range(frame_count), first_index):
            frame = av.VideoFrame.from_ndarray(create_indexed_image(index, size))
            frame.pts = tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
