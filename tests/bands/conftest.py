import cv2
import numpy as np
import pytest

from agriseg_tf import data, models
from agriseg_tf.classes import ClassSet

SIZE = 64, 96


@pytest.fixture(scope="session")
def classes():
    return ClassSet.from_names(["soil", "plant"])


@pytest.fixture(scope="session")
def create_frame():
    """Returns 12-bit red, green, blue and near-infrared with a mask. Only near-infrared shows the plants."""

    def create(seed):
        rng = np.random.default_rng(seed)
        mask = np.kron(rng.random((2, 3)) < 0.5, np.ones((32, 32))).astype(np.uint8)
        mask[:32, :32], mask[32:, 64:] = seed % 2, 1 - seed % 2
        image = rng.integers(900, 1500, (*SIZE, 4))
        image[..., 3] += 2000 * mask.astype(int)
        return image.astype(np.uint16), mask

    return create


@pytest.fixture(scope="session")
def write_dataset(classes, create_frame):
    """Writes those frames with a color file and a near-infrared file each."""

    def write(root):
        for split, seeds in {"train": range(6), "val": (6, 7), "test": (8, 9)}.items():
            for name in ("images", "masks"):
                (root / split / name).mkdir(parents=True)
            for seed in seeds:
                image, mask = create_frame(seed)
                cv2.imwrite(root / split / f"images/f{seed}_rgb.png", image[..., 2::-1])
                cv2.imwrite(root / split / f"images/f{seed}_nir.png", image[..., 3])
                cv2.imwrite(root / split / f"masks/f{seed}.png", mask)
        classes.write(root / "classes.csv")
        (root / "bands.csv").write_text(
            "name,pattern\nred,*_rgb.png\ngreen,*_rgb.png\nblue,*_rgb.png\nNIR,*_nir.png\n"
        )
        return root

    return write


@pytest.fixture
def root(write_dataset, tmp_path):
    return write_dataset(tmp_path / "data")


@pytest.fixture(scope="session")
def dataset(write_dataset, tmp_path_factory):
    return data.load(write_dataset(tmp_path_factory.mktemp("bands")))


@pytest.fixture(scope="session")
def run_directory(dataset, tmp_path_factory):
    from agriseg_tf import training

    settings = training.Settings(backbone="fast", weights="none", image_size=SIZE, epochs=25)
    return training.train(dataset, tmp_path_factory.mktemp("run"), settings).path


@pytest.fixture(scope="session")
def model(run_directory):
    return models.load(run_directory)


@pytest.fixture(scope="session")
def write_geotiff():
    rasterio = pytest.importorskip("rasterio")

    def write(path, image, descriptions=(), west=500_000, **options):
        height, width, count = image.shape
        grid = {"crs": "EPSG:32631", "transform": rasterio.Affine(0.01, 0, west, 0, -0.01, 5_600_000)}
        with rasterio.open(
            path, "w", "GTiff", width, height, count, dtype=image.dtype, **grid, **options
        ) as file:
            file.write(image.transpose(2, 0, 1))
            for number, description in enumerate(descriptions, 1):
                file.set_band_description(number, description)
        return path

    return write
