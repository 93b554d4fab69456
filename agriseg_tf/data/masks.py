"""Converting between mask files, which contain class ids or colours, and arrays of class indices."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image, PngImagePlugin

from agriseg_tf.classes import MAX_ID, VOID, ClassSet
from agriseg_tf.classes.colors import Color, format_hex_color
from agriseg_tf.errors import DataError
from agriseg_tf.io.atomic_write import write_atomically
from agriseg_tf.io.paths import PathLike
from agriseg_tf.media.images import open_oriented_image, read_16_bit_color
from agriseg_tf.media.raster import needs_gdal, open_raster
from agriseg_tf.run_length_encoding import find_runs

# One interpretation of a file: the id or colour of each distinct pixel value, and the class index of each such key.
_Interpretation = tuple[Sequence[Any], Mapping[Any, int]]
_BLACK_AND_WHITE = 0, 255, (0, 0, 0), (255, 255, 255)


class MaskFile(NamedTuple):
    """A decoded mask file, independent of any class set.

    Attributes:
        path: The file, for error messages.
        mode, palette: Pillow's image mode, and the palette if it has one.
        codes: A small integer for each pixel, which identifies its value.
        used_codes: The codes of the pixels that are not transparent.
        counts, values: For each of `used_codes`, its pixel count and its number or colour.
        transparent: Which pixels are transparent, or None if none is.
    """

    path: PathLike
    mode: str
    palette: list[Color]
    codes: np.ndarray
    used_codes: np.ndarray
    counts: np.ndarray
    values: list[Any]
    transparent: np.ndarray | None

    @classmethod
    def read(cls, path: PathLike) -> MaskFile:
        """Decode the file `path`. Raises `DataError` if it is corrupt or has a lossy format."""
        if needs_gdal(path):
            with open_raster(path) as raster:
                raster.check_lossless()
                bands = raster.color_bands
                return cls.from_samples(path, *raster.read_bands(bands), raster.palette)
        with open_oriented_image(path) as image:
            if lossy_format := _get_lossy_format(path, image):
                raise DataError(
                    f"{path} is a {lossy_format}, whose compression changes ids. Export the mask again as PNG."
                )
            if image.mode in ("RGB", "RGBA", "LA") and (samples := read_16_bit_color(path)) is not None:
                return cls._from_16_bit_color(path, samples)
            return cls.from_image(path, image)

    @classmethod
    def from_samples(
        cls, path: PathLike, samples: np.ndarray, is_valid: np.ndarray, palette: np.ndarray | None = None
    ) -> MaskFile:
        """Decode a raster's ids or colours `samples` (H, W, 1 or 3). Pixels without `is_valid` are transparent."""
        samples = np.where(is_valid[..., None], samples, 0)
        if samples.dtype != np.uint8:
            check_mask_ids(path, samples)
            samples = samples.astype(np.uint16)
            if samples.shape[2] == 3:
                return cls._from_16_bit_color(path, np.dstack([samples, is_valid]))
        image = Image.fromarray(samples if samples.shape[2] == 3 else samples[..., 0])
        if palette is not None and image.mode == "L":
            image.putpalette(palette.tobytes())
        return cls.from_image(path, image, ~is_valid)

    @classmethod
    def _from_16_bit_color(cls, path: PathLike, samples: np.ndarray) -> MaskFile:
        """Decode uint16 RGB or RGBA `samples`, which are ids, 8-bit colours, or colours scaled to 16 bits."""
        colors, transparent = samples[..., :3], (samples[..., 3:] == 0).any(axis=-1)
        if colors.max() <= 255:
            pixels = colors.astype(np.uint8)
        elif (colors == colors[..., :1]).all() and (colors % 257).any():
            pixels = np.ascontiguousarray(colors[..., 0])
        else:
            pixels = (colors >> 8).astype(np.uint8)
            color_counts = {len(np.unique(array @ [1 << 32, 1 << 16, 1])) for array in (colors, pixels)}
            if len(color_counts) > 1:
                raise DataError(
                    f"{path} has colours that differ only in the low 8 of their 16 bits. Save it with 8 bits per "
                    "channel, or as a greyscale PNG of ids."
                )
        return cls.from_image(path, Image.fromarray(pixels), transparent)

    @classmethod
    def from_image(
        cls, path: PathLike, image: Image.Image, transparent: np.ndarray | None = None
    ) -> MaskFile:
        """Decode an open `image` of the file `path`. `transparent` applies if it has no transparency itself."""
        codes, values = _encode_pixel_values(image)
        transparent = (
            np.asarray(image.convert("RGBA").getchannel("A")) == 0
            if image.has_transparency_data
            else transparent
        )
        transparent = transparent if transparent is not None and transparent.any() else None
        counts = count_values(codes if transparent is None else codes[~transparent])
        used_codes = np.flatnonzero(counts)
        used_values = [values[code] for code in used_codes.tolist()]
        return cls(
            path,
            image.mode,
            _read_palette(image),
            codes,
            used_codes,
            counts[used_codes],
            used_values,
            transparent,
        )

    def to_class_indices(self, classes: ClassSet, transparent_label: int = VOID) -> np.ndarray:
        """Return uint8 indices into `classes`, with `transparent_label` for transparent pixels."""
        keys, index = self._choose_interpretation(classes)
        return self._map_pixels([index[key] for key in keys], np.uint8, transparent_label)

    def to_class_ids(self, classes: ClassSet) -> np.ndarray:
        """Return uint16 ids of `classes`, with the void id for transparent pixels."""
        id_by_color = {entry.color: entry.id for entry in reversed(classes.entries)}
        ids = [id_by_color.get(key, key) for key in self._choose_interpretation(classes)[0]]
        return self._map_pixels(ids, np.uint16, 0 if self.transparent is None else classes.void_id)

    def get_displayed_values(self) -> set[tuple[int | None, Any]]:
        """Return each value as (id, displayed colour). The id is None for a true colour that is not grey."""
        palette, white = self.palette, 255 if self.mode == "1" else 1
        if not all(map(_is_grey, palette)):
            return {(value, palette[value] if value < len(palette) else (0, 0, 0)) for value in self.values}
        greys = [palette[value][0] if palette and value < len(palette) else value for value in self.values]
        displayed = [value if isinstance(value, tuple) else (int(white * value),) * 3 for value in greys]
        return {(color[0] if _is_grey(color) else None, color) for color in displayed}

    def _map_pixels(self, entries: Sequence[Any], dtype: type, transparent_value: int) -> np.ndarray:
        size = 256 if self.codes.dtype == np.uint8 else int(self.codes.max()) + 1
        table: np.ndarray = np.zeros(size, dtype)
        table[self.used_codes] = entries
        pixels = apply_lookup_table(table, self.codes)
        if self.transparent is not None:
            pixels[self.transparent] = transparent_value
        return pixels

    def _choose_interpretation(self, classes: ClassSet) -> _Interpretation:
        interpretations = _list_interpretations(self, classes) if self.values else [([], {})]
        if valid_interpretations := [
            interpretation
            for interpretation in interpretations
            if all(item in interpretation[1] for item in interpretation[0])
        ]:
            if 255 in valid_interpretations[0][0] and all(entry.id != 255 for entry in classes.entries):
                position = valid_interpretations[0][0].index(255)
                for keys, index in valid_interpretations[1:]:
                    if isinstance(keys[position], tuple) and (other := index[keys[position]]) != VOID:
                        raise DataError(
                            f"{self.path} contains the value 255, which may be void or the colour of "
                            f"'{classes.names[other]}'. Add a row for id 255 to classes.csv, with that name or 'void'."
                        )
            return valid_interpretations[0]

        keys, index = min(
            interpretations,
            key=lambda interpretation: sum(item not in interpretation[1] for item in interpretation[0]),
        )
        unknown = [(count, item) for count, item in zip(self.counts, keys, strict=True) if item not in index]
        description = ", ".join(
            f"{'colour ' + format_hex_color(item) if isinstance(item, tuple) else f'id {item}'} ({count:,} pixels)"
            for count, item in sorted(unknown, reverse=True)[:5]
        )
        suffix = f" and {len(unknown) - 5} more" if len(unknown) > 5 else ""
        raise DataError(
            f"{self.path} contains {description}{suffix}, which the class list does not assign to exactly one class. "
            "Add each to the list, named 'void' to ignore it, or correct the mask."
        )


def read_mask(path: PathLike, classes: ClassSet) -> np.ndarray:
    """Read a greyscale, palette or colour mask file.

    Args:
        path: The file.
        classes: Defines the ids and colours.

    Returns:
        Class indices as uint8 of shape (H, W), with 255 for void and transparent pixels.

    Raises:
        DataError: If the file is corrupt or lossy, or contains a value that is unlisted or ambiguous.
    """
    return MaskFile.read(path).to_class_indices(classes)


def read_ids(path: PathLike, classes: ClassSet) -> np.ndarray:
    """Read a mask file as `read_mask` does, but return uint16 ids. A colour gives the id of its first entry."""
    return MaskFile.read(path).to_class_ids(classes)


def check_mask_ids(path: PathLike, values: np.ndarray) -> None:
    """Raise `DataError` unless all `values` of the mask `path` are valid class ids."""
    if (invalid := values[(values < 0) | (values > MAX_ID) | (values != values.round())]).size:
        raise DataError(
            f"{path} contains {invalid[0]}, but ids must be integers from 0 to {MAX_ID}. "
            "Declare it as the file's nodata value, or correct the mask."
        )


def count_values(codes: np.ndarray) -> np.ndarray:
    """Return the histogram of the integer array `codes`, with at least 256 bins."""
    starts, lengths = find_runs(codes)
    return np.bincount(codes.take(starts), lengths, minlength=256).astype(np.int64)


def apply_lookup_table(table: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return `table[codes]`, with a fast path for uint8."""
    if codes.dtype != np.uint8 or table.dtype != np.uint8 or not codes.size:
        return table.take(codes)
    # NumPy would first widen each index to eight bytes.
    padded_table = np.frombuffer(table[:256].tobytes().ljust(256), np.uint8)
    return cv2.LUT(codes.reshape(1, -1), padded_table).reshape(codes.shape)


def _read_palette(image: Image.Image) -> list[Color]:
    channel_values = (image.getpalette() if image.mode == "P" else None) or []
    return list(zip(channel_values[::3], channel_values[1::3], channel_values[2::3], strict=False))


def _get_lossy_format(path: PathLike, image: Image.Image) -> str | None:
    """Return the name of the file's format if it is lossy, or else None."""
    if image.format == "WEBP":
        # The image chunk is "VP8 " if lossy. Each RIFF chunk has a name and a size, and is padded to an even size.
        content, start = Path(path).read_bytes(), 12
        while (name := content[start : start + 4]) and name not in (b"VP8 ", b"VP8L"):
            start += 8 + (int.from_bytes(content[start + 4 : start + 8], "little") + 1) // 2 * 2
        return None if name == b"VP8L" else "lossy WebP"
    if image.format == "TIFF":
        method = str(image.info.get("compression"))
        return "lossy TIFF" if "jpeg" in method or "webp" in method else None
    return None if image.format in ("PNG", "BMP", "GIF", "PPM") else str(image.format).replace("MPO", "JPEG")


def _encode_pixel_values(image: Image.Image) -> tuple[np.ndarray, Sequence[Any]]:
    """Return a small integer code for each pixel, and the number or colour of each code."""
    if image.mode in ("P", "L", "1", "I;16"):
        codes = np.asarray(image)
        return (codes.astype(np.uint8) if image.mode == "1" else codes), range(1 << 16)
    if image.mode in ("I", "I;16B", "F"):
        numbers, codes = np.unique(np.asarray(image), return_inverse=True)
        return codes, numbers.tolist()
    packed = np.asarray(image.convert("RGB").convert("RGBX")).view("<u4")[..., 0] & 0xFFFFFF
    starts, lengths = find_runs(packed)
    colors, run_codes = np.unique(packed.take(starts), return_inverse=True)
    codes = np.repeat(run_codes.astype(np.min_scalar_type(len(colors))), lengths)
    return codes.reshape(packed.shape), [tuple(color.to_bytes(3, "little")) for color in colors.tolist()]


def _list_interpretations(mask: MaskFile, classes: ClassSet) -> list[_Interpretation]:
    """Return the possible interpretations, most likely first. Editors and optimizers often change a PNG's mode."""
    ids, colors, values, palette = classes.index_by_id, classes.index_by_color, mask.values, mask.palette
    if mask.mode == "1":
        white = 255 if ids[255] != VOID else 1
        return [
            ([white * value for value in values], ids),
            ([(255 * value,) * 3 for value in values], colors),
        ]
    if mask.mode != "P" and not isinstance(values[0], tuple):
        return [(values, ids), ([(value,) * 3 for value in values], colors)]

    displayed = (
        [palette[value] if value < len(palette) else (0, 0, 0) for value in values] if palette else values
    )
    by_color: list[_Interpretation] = [(displayed, colors)]
    by_grey: list[_Interpretation] = (
        [([color[0] for color in displayed], ids)] if all(map(_is_grey, displayed)) else []
    )
    if not palette:
        return by_color + by_grey
    # A palette from quantization contains only the image's colours or greys, in any order. Any other palette only
    # visualizes the ids.
    entries = set(palette) - {(0, 0, 0)}
    if entries <= set(displayed) and any(
        _contradicts_palette_indices(interpretation, values, ids) for interpretation in by_color + by_grey
    ):
        return by_color + by_grey
    if entries and entries <= colors.keys():
        return [*by_color, (values, ids)]
    if all(_is_grey(entry) and entry[0] in ids for entry in entries) and entries - {(255, 255, 255)}:
        return [*by_grey, (values, ids)]
    return [(values, ids), *by_color, *by_grey]


def _contradicts_palette_indices(
    interpretation: _Interpretation, values: list[int], ids: Mapping[int, int]
) -> bool:
    """Return whether most palette colours match classes, and some match another class than their index does."""
    keys, index = interpretation
    # Black and white occur in most palettes, so they are no evidence.
    informative_pairs = [pair for pair in zip(keys, values, strict=True) if pair[0] not in _BLACK_AND_WHITE]
    known_pairs = [(key, value) for key, value in informative_pairs if key in index]
    return 2 * len(known_pairs) >= len(informative_pairs) and any(
        index[key] != ids.get(value) for key, value in known_pairs
    )


def _is_grey(color: tuple[int, ...]) -> bool:
    return color[0] == color[1] == color[2]


def write_mask(path: PathLike, labels: np.ndarray, classes: ClassSet, *, durable: bool = True) -> None:
    """Write class indices atomically as a PNG of ids: with the classes' colours as palette, or 16-bit for large ids.

    Args:
        path: The file.
        labels: Class indices of shape (H, W), with 255 for void.
        classes: Defines the ids and colours.
        durable: Whether to flush the file to the disk before it is renamed.
    """
    content = encode_mask(labels, classes)
    with write_atomically(path, durable=durable) as temporary_path:
        temporary_path.write_bytes(content)


def encode_mask(labels: np.ndarray, classes: ClassSet) -> bytes:
    """Return the PNG file that `write_mask` writes for the class indices `labels`."""
    ids = np.zeros(256, np.uint16)
    ids[: len(classes)] = classes.ids
    if labels.max() == VOID:
        ids[VOID] = classes.void_id
    return _encode_ids(apply_lookup_table(ids.astype(np.min_scalar_type(ids.max())), labels), classes)


def write_ids(
    path: PathLike,
    ids: np.ndarray,
    classes: ClassSet,
    *,
    durable: bool = True,
    chunks: Mapping[bytes, bytes] | None = None,
) -> None:
    """Write a mask as `write_mask` does, but from `ids`. `chunks` are private PNG chunks to include, by name."""
    content = _encode_ids(ids, classes, chunks)
    with write_atomically(path, durable=durable) as temporary_path:
        temporary_path.write_bytes(content)


def _encode_ids(ids: np.ndarray, classes: ClassSet, chunks: Mapping[bytes, bytes] | None = None) -> bytes:
    if max(*classes.ids, ids.max()) > 255:
        image = Image.fromarray(ids.astype(np.uint16, copy=False))
    else:
        image = Image.fromarray(ids.astype(np.uint8, copy=False))
        image.putpalette(_build_palette(classes))
    png_info, file = PngImagePlugin.PngInfo(), BytesIO()
    for name, content in (chunks or {}).items():
        png_info.add(name, content)
    image.save(file, "PNG", compress_level=3, pnginfo=png_info)
    return file.getvalue()


@lru_cache(8)
def _build_palette(classes: ClassSet) -> bytes:
    # No class has this near-black, so the palette reads as ids even after the class list is recoloured.
    palette = np.full((256, 3), (1, 0, 2), np.uint8)
    for entry in classes.entries:
        if entry.id < 256:
            palette[entry.id] = entry.color
    return palette.tobytes()
