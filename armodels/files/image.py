"""Image files and arrays. In memory an image is uint8 (rows, columns, channels), with 1 or 3 channels."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from einops import rearrange
from PIL import ExifTags, Image, ImageOps

from armodels.core.errors import UserError

ARRAYS = {".npy", ".npz"}


def suffixes() -> set[str]:
    """Pillow also lists formats that it only recognises, or needs Ghostscript for."""
    Image.init()
    readable = set(Image.OPEN) - {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
    return {suffix for suffix, name in Image.registered_extensions().items() if name in readable}


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as file:
            yield file
    except Image.UnidentifiedImageError:
        raise UserError(f"{path} is not an image that Pillow reads.") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} can't be read as an image: {getattr(error, 'strerror', None) or error}") from None


def image_shape(path: Path) -> tuple[int, int, int]:
    """Rows and columns once upright, and whether it is stored with 1 channel or can have 3."""
    with _opened(path) as file:
        sideways = file.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        rows, columns = file.size if sideways else file.size[::-1]
        return rows, columns, 1 if Image.getmodebase(file.mode) == "L" else 3


def read_image(path: Path) -> np.ndarray:
    """Upright, opaque and 8-bit. Transparent parts are white."""
    with _opened(path) as file:
        return from_pillow(file)


def from_pillow(image: Image.Image) -> np.ndarray:
    plain_numbers = image.mode == "F" or (image.mode == "I" and image.format != "PPM")  # of no stated depth
    image = ImageOps.exif_transpose(image)
    if plain_numbers:
        return as_pixels(np.asarray(image))
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's convert would clip
        deep = np.asarray(image)
        clear = deep == image.info.get("transparency", -1)
        return np.atleast_3d(np.where(clear, 255, deep / 257).round().astype(np.uint8))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.atleast_3d(np.asarray(image.convert(mode)))


def as_pixels(array: np.ndarray, batch: bool = False) -> np.ndarray:
    """An array with channels first, last or absent, as an image. With `batch`, the first axis counts images."""
    images = array if batch else array[None]
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and images.shape[1] in (1, 3) and images.shape[3] not in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] not in (1, 3, 4) or not images.size or images.dtype.kind not in "biuf":
        raise UserError(
            f"an array of {array.dtype} with shape {array.shape} doesn't hold {'images' if batch else 'an image'}"
        )
    if images.dtype != np.uint8 or (batch and images.max() == 1):
        images = _eight_bits(images)
    if images.shape[3] == 4:
        images = np.stack([from_pillow(Image.fromarray(image)) for image in images])
    return images if batch else images[0]


def _eight_bits(array: np.ndarray) -> np.ndarray:
    low, high = array.min(), array.max()
    if low >= 0 and high <= 1:
        return (array * np.float32(255)).round().astype(np.uint8)
    if low >= 0 and high <= 255 and (array == array.round()).all():
        return array.astype(np.uint8)
    if low >= 0 and high <= 65535 and array.dtype.kind in "iu":
        return (array / 257).round().astype(np.uint8)
    raise UserError(f"its values run from {low} to {high}, but pixels are 0 to 1, or whole numbers of 8 or 16 bits")


def _stack_of(array: np.ndarray) -> np.ndarray:
    if array.ndim == 3 and array.shape[2] in (1, 3, 4):  # one image with its channels, not many slivers
        array = array[None]
    elif array.ndim == 3 and len(array) == 3:
        raise UserError(f"shape {array.shape} is three grey images or one in colour; save it with a fourth axis")
    return as_pixels(array, batch=True)


def read_arrays(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """The images of a `.npy` file, or the images and labels of a `.npz` file."""
    try:
        if path.suffix.lower() == ".npy":
            return _stack_of(np.load(path, mmap_mode="r")), None
        with np.load(path) as archive:
            names = [name for name in archive.files if name != "labels"]
            if "images" not in names and len(names) != 1:
                raise UserError(f"it has arrays named {', '.join(archive.files)}; name them images and labels")
            array = archive["images" if "images" in names else names[0]]
            images = as_pixels(array, batch=True) if "labels" in archive.files else _stack_of(array)
            labels = archive["labels"].reshape(-1) if "labels" in archive.files else None
        if labels is not None and len(labels) != len(images):
            raise UserError(f"it has {len(images):,} images and {len(labels):,} labels")
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} can't be read as images: {error}.") from None
    return images, labels


def fit_image(pixels: np.ndarray, rows: int, columns: int, channels: int) -> np.ndarray:
    """Scale to cover (rows, columns), crop the middle, and convert between grey and colour."""
    if pixels.shape == (rows, columns, channels):
        return pixels
    image = to_pillow(pixels).convert("L" if channels == 1 else "RGB")
    return np.atleast_3d(np.asarray(ImageOps.fit(image, (columns, rows), Image.Resampling.LANCZOS)))


def to_pillow(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def grid(images: np.ndarray, columns: int | None = None) -> Image.Image:
    """(count, rows, columns, channels) as one sheet, with small images enlarged by a whole factor."""
    columns = columns or math.ceil(math.sqrt(len(images)))
    padded = np.pad(images, ((0, -len(images) % columns), (1, 1), (1, 1), (0, 0)), constant_values=128)
    sheet = to_pillow(rearrange(padded, "(i j) h w c -> (i h) (j w) c", j=columns))
    zoom = max(1, 96 // max(images.shape[1:3]))
    return sheet.resize((sheet.width * zoom, sheet.height * zoom), Image.Resampling.NEAREST)
