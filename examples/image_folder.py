"""Finds and opens images as people have them, for sweep.py."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

SUFFIXES = {".avif", ".bmp", ".gif", ".heic", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pgm"}
SUFFIXES |= {".png", ".ppm", ".tif", ".tiff", ".webp"}


def images_in(folder: Path) -> tuple[list[Path], int]:
    """With the count of other files. Hidden ones, such as macOS's `._a.jpg`, are among those."""
    files = sorted(_files_in(folder, set()))
    images = [
        path
        for path in files
        if path.suffix.lower() in SUFFIXES
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    return images, len(files) - len(images)


def _files_in(folder: Path, seen: set[str]) -> Iterator[Path]:
    """Through links too, and each folder once."""
    if (real := os.path.realpath(folder)) not in seen:
        seen.add(real)
        for path in sorted(folder.iterdir()):
            yield from _files_in(path, seen) if path.is_dir() else [path]


def opened(path: Path) -> Image.Image:
    """In RGB as a viewer shows it: upright, and on white where it is transparent."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I;16"):  # Pillow would clip it to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no fixed range")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
