"""Reading windows of a raster, with the pixels that hold data."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Self

import cv2
import numpy as np
import rasterio
import rasterio.warp
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.vrt import WarpedVRT
from rasterio.windows import Window

from agriseg_tf.errors import DataError
from agriseg_tf.media.images import MAX_PIXELS, convert_to_uint8

#: (rows, columns), as slices with a start and a stop.
type Region = tuple[slice, slice]

# GDAL's default is 5% of the machine's memory.
_BLOCK_CACHE_BYTES = 128 << 20
_BIT_DEPTH_SAMPLE_LENGTH = 1024
_COLOR_NAMES = "red", "green", "blue"

# Masks and tiles need no georeferencing. They are opened in threads, where `catch_warnings` is not safe.
warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)


class RasterReader:
    """An open TIFF file. Band numbers start at 1, as in GDAL.

    Args:
        path: The file. It may also be a PNG mask.
        grid: Another raster, onto whose pixels this one is resampled by nearest neighbor.

    Attributes:
        dataset: rasterio's dataset.
        size: The (height, width).
        dtype: The type of the samples.
        data_bands: The numbers of all bands except alpha.

    Raises:
        DataError: If the file cannot be opened.
    """

    def __init__(self, path: Path, grid: RasterReader | None = None) -> None:
        self.path = path
        with ExitStack() as stack, self._translate_errors():
            stack.enter_context(rasterio.Env(GDAL_CACHEMAX=_BLOCK_CACHE_BYTES))
            # Other drivers, such as VRT, would follow the paths and URLs in a file.
            self.dataset = stack.enter_context(
                rasterio.open(path.absolute(), driver="PNG" if path.suffix.lower() == ".png" else "GTiff")
            )
            self._structure = self.dataset.tags(ns="IMAGE_STRUCTURE")
            if grid:
                self._warp_to_grid(grid, stack)
            if "complex" in self.dataset.dtypes[0]:
                raise DataError(f"{path} has complex samples. Save it with integers or floats.")
            self._stack = stack.pop_all()
        self.size: tuple[int, int] = self.dataset.shape
        self.dtype = np.dtype(self.dataset.dtypes[0])
        self._interpretations = dict(enumerate(self.dataset.colorinterp, 1))
        self._alpha_bands = [
            band for band, kind in self._interpretations.items() if kind == ColorInterp.alpha
        ]
        self.data_bands = [band for band in self._interpretations if band not in self._alpha_bands]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def band_names(self) -> list[str | None]:
        """For each of `data_bands`, its description or declared colour in lower case, or None if it has neither."""
        names = []
        for band in self.data_bands:
            kind = self._interpretations[band].name
            name = self.dataset.descriptions[band - 1] or (None if kind in ("undefined", "gray") else kind)
            names.append(name and name.strip().lower())
        return names

    @property
    def palette(self) -> np.ndarray | None:
        """The colour table as uint8 (n, 3), or None if there is none."""
        if self._interpretations[1] != ColorInterp.palette:
            return None
        return np.array([color[:3] for color in self.dataset.colormap(1).values()], np.uint8)

    @cached_property
    def color_bands(self) -> list[int]:
        """The numbers of the red, green and blue bands, or of the only band.

        Raises:
            DataError: If the file does not identify them.
        """
        for names in (self.band_names, [self._interpretations[band].name for band in self.data_bands]):
            if set(_COLOR_NAMES) <= set(names):
                return [self.data_bands[names.index(name)] for name in _COLOR_NAMES]
        if len(self.data_bands) == 1 or (len(self.data_bands) == 3 and not any(self.band_names)):
            return self.data_bands
        raise DataError(
            f"{self.path} has {len(self.data_bands)} bands, and does not declare which are red, green and blue. "
            "Save those three as RGB, or use a model that was trained on these bands."
        )

    @cached_property
    def ground_resolution(self) -> float | None:
        """The side in metres of a square with the central pixel's ground area, or None without a CRS."""
        crs, transform = self.dataset.crs, self.dataset.transform
        if not crs or not transform.determinant:
            return None
        if not crs.is_projected and not crs.is_geographic:
            return math.sqrt(abs(transform.determinant)) * crs.units_factor[1]
        # Geocentric coordinates are true metres for any CRS, including degrees and Web Mercator.
        row, column = self.size[0] / 2, self.size[1] / 2
        xs, ys = rasterio.transform.xy(transform, [row, row + 1, row], [column, column, column + 1])
        with self._translate_errors():
            points = np.transpose(rasterio.warp.transform(crs, "EPSG:4978", xs, ys, [0, 0, 0]))
        area = np.linalg.norm(np.cross(points[1] - points[0], points[2] - points[0]))
        return float(f"{math.sqrt(area):.4g}") if 0 < area < math.inf else None

    def read_bands(
        self, bands: Sequence[int], region: Region | None = None, size: tuple[int, int] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Read samples in their stored type.

        Args:
            bands: The band numbers.
            region: The part to read. By default, the entire raster, up to `MAX_PIXELS`.
            size: Subsamples that part to this (height, width).

        Returns:
            The samples (H, W, C), and a bool array (H, W) that is False for nodata, NaN, masked and transparent
            pixels. The samples of those pixels are unspecified.

        Raises:
            DataError: If the file is corrupt.
        """
        rows, columns = region or (slice(0, self.size[0]), slice(0, self.size[1]))
        size = size or (rows.stop - rows.start, columns.stop - columns.start)
        if region is None and math.prod(size) > MAX_PIXELS:
            raise DataError(
                f"{self.path} exceeds the limit of {MAX_PIXELS // 10**6} megapixels for one frame. "
                "`agriseg import` cuts it into tiles."
            )
        window, samples = Window.from_slices(rows, columns), np.zeros((*size, len(bands)), self.dtype)
        with self._translate_errors():
            # A fourth band that is requested holds data, although GDAL declares it as alpha by default.
            if self._alpha_bands and self._alpha_bands[0] not in bands:
                is_valid = self.dataset.read(self._alpha_bands[0], window=window, out_shape=size) > 0
            else:
                is_valid = np.ones(size, bool)
            if self.dataset.mask_flag_enums[0] == [MaskFlags.per_dataset]:
                is_valid &= self.dataset.read_masks(1, window=window, out_shape=size) > 0
            if not is_valid.any():
                return samples, is_valid
            self.dataset.read(list(bands), window=window, out=samples.transpose(2, 0, 1))
        planes, nodata = samples.transpose(2, 0, 1), self.dataset.nodata
        if self.dtype.kind == "f":
            for plane in planes:
                is_valid &= np.isfinite(plane) & (plane != (np.nan if nodata is None else nodata))
        elif nodata is not None:
            # A dark or saturated pixel can equal an integer nodata value in some of its bands.
            has_data = np.zeros(size, bool)
            for plane in planes:
                has_data |= plane != int(nodata)
            is_valid &= has_data
        return samples, is_valid

    def read_rgb(
        self, region: Region | None = None, size: tuple[int, int] | None = None, bit_depth: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Read uint8 RGB as `read_bands` reads samples. `bit_depth` is as for `read_image`.

        Raises:
            DataError: If the file is corrupt, has no RGB or grey bands, or their range is unknown.
        """
        if self.dtype.kind == "f":
            raise DataError(
                f"{self.path} has floating-point pixels of unknown range. Save it with 8 or 16 bits, or use a model "
                "that was trained on these bands."
            )
        samples, is_valid = self.read_bands(self.color_bands, region, size)
        if (palette := self.palette) is not None:
            return palette.take(samples[..., 0], 0, mode="clip"), is_valid
        if self.dtype != np.uint8:
            samples[~is_valid] = 0
            samples = convert_to_uint8(samples, self.path, bit_depth, bit_depth or self._bit_depth)
        return cv2.cvtColor(samples, cv2.COLOR_GRAY2RGB) if samples.shape[2] == 1 else samples, is_valid

    def report_unused_bands(self, skip: Callable[[str, str], None]) -> None:
        """Call `skip` with a reason and a description if `read_rgb` drops any band."""
        if unused_bands := [str(band) for band in self.data_bands if band not in self.color_bands]:
            skip("bands other than red, green and blue", f"band {', '.join(unused_bands)} of {self.path}")

    def check_lossless(self) -> None:
        """Raise `DataError` if the compression may have changed the ids of a mask."""
        structure = self._structure
        is_lossy = any(codec in structure.get("COMPRESSION", "") for codec in ("JPEG", "WEBP", "JXL"))
        if is_lossy and structure.get("COMPRESSION_REVERSIBILITY") != "LOSSLESS":
            raise DataError(
                f"{self.path} is a lossy TIFF, whose compression changes ids. Export the mask again."
            )

    def get_reduced_size(self, max_length: int) -> tuple[int, int]:
        """Return the raster's (height, width), scaled down so that neither exceeds `max_length`."""
        scale = min(1, max_length / max(self.size))
        return max(1, round(self.size[0] * scale)), max(1, round(self.size[1] * scale))

    @cached_property
    def _bit_depth(self) -> int:
        """The declared depth, or else 16. It is checked once for the entire raster, as a dark window would fail."""
        if (declared := int(self.dataset.tags(1, "IMAGE_STRUCTURE").get("NBITS", 0))) >= 8:
            return declared
        size = self.get_reduced_size(_BIT_DEPTH_SAMPLE_LENGTH)
        samples, is_valid = self.read_bands(self.color_bands, size=size)
        if is_valid.any():
            convert_to_uint8(samples[is_valid], self.path)
        return 16

    def _warp_to_grid(self, grid: RasterReader, stack: ExitStack) -> None:
        source, target = self.dataset, grid.dataset
        is_same_grid = source.transform.is_identity or (source.transform, source.crs) == (
            target.transform,
            target.crs,
        )
        if source.shape == target.shape and is_same_grid:
            return
        if not source.crs or not target.crs:
            raise DataError(
                f"{self.path} ({source.height}x{source.width}) is not on the grid of {grid.path} "
                f"({target.height}x{target.width}), and one of them has no CRS. Export it on the same grid."
            )
        # The alpha band marks the pixels outside the source.
        needs_alpha = source.nodata is None and ColorInterp.alpha not in source.colorinterp
        options = {name: getattr(target, name) for name in ("crs", "transform", "height", "width")}
        self.dataset = stack.enter_context(WarpedVRT(source, add_alpha=needs_alpha, **options))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (RasterioError, rasterio._err.CPLE_BaseError) as error:
            raise DataError(
                f"{self.path} cannot be read: it is corrupt or truncated ({error.__cause__ or error}). Copy it again."
            ) from error
