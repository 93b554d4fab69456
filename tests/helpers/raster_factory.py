"""GeoTIFF files that GDAL writes, and a NumPy network with the interface of `inference.tiling.TileNetwork`."""

import numpy as np
import rasterio

#: 1 cm pixels in UTM zone 32 north.
TRANSFORM = rasterio.Affine(0.01, 0, 500_000, 0, -0.01, 5_000_000)
CRS = "EPSG:32632"


def write_geotiff(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    planes = np.atleast_3d(pixels).transpose(2, 0, 1)
    options = {"crs": CRS, "transform": TRANSFORM, "dtype": planes.dtype} | options
    with rasterio.open(path, "w", "GTiff", *planes.shape[::-1], **options) as dataset:
        dataset.write(planes)
    return path


class BrightestBandNetwork:
    """Labels each pixel with its brightest band, so tiling must not change the result."""

    def __init__(self, tile_size=(56, 64), cell_size=4):
        self.tile_size, self.cell_size, self.term_bytes = tile_size, cell_size, 12 * np.prod(tile_size)
        self.tiles, self.solved_terms = [], []

    def compute_terms(self, tile):
        assert tile.shape[:2] == self.tile_size
        self.tiles.append(tile)
        return {"unary": -tile.astype(np.float32), "weights": np.ones((*self.tile_size, 2, 1), np.float32)}

    def solve_labels(self, terms, size):
        assert terms["unary"].shape[:2] == size
        self.solved_terms.append(terms)
        return terms["unary"].argmin(-1).astype(np.uint8)
