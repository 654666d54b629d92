"""A folder of JPEGs through a model: a stream beside a DataLoader, each at its best settings."""

import itertools
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import harness
import numpy as np
import torch
from harness import Contest
from models import import_torchvision
from PIL import Image
from torch.utils.data import DataLoader

import prefetch

FILES, BATCH = 64, 16
vision = import_torchvision()
TRANSFORM = vision.transforms.Compose(
    [
        vision.transforms.Resize(256),
        vision.transforms.CenterCrop(224),
        vision.transforms.ToTensor(),
        vision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
)
Model = Callable[[torch.Tensor], torch.Tensor]


def load(path: Path) -> torch.Tensor:
    with Image.open(path) as image:
        return TRANSFORM(image.convert("RGB"))


class Files(list[Path]):
    def __getitem__(self, index: Any) -> Any:
        return load(super().__getitem__(index))


def photos(folder: Path, size: tuple[int, int]) -> list[Path]:
    """Smooth colours with grain, which compress about as photographs do."""
    random = np.random.default_rng(0)
    for number in range(FILES):
        coarse = Image.fromarray(random.integers(20, 236, (24, 32, 3), np.uint8))
        pixels = np.asarray(coarse.resize(size)) + random.integers(
            0, 20, (*size[::-1], 1), np.uint8
        )
        Image.fromarray(pixels).save(folder / f"{size[0]}-{number}.jpg", quality=90)
    return sorted(folder.glob(f"{size[0]}-*"))


def like_a_gpu(x: torch.Tensor) -> torch.Tensor:
    time.sleep(0.01 + 0.001 * len(x))
    return x[:, :, 100, 100].clone()


def checked(model: Model, paths: list[Path], outputs: list[torch.Tensor]) -> None:
    if len(outputs) != len(paths):
        raise AssertionError("results are missing")
    with torch.no_grad():
        for index in 0, len(paths) // 2, -1:
            expected = model(load(paths[index])[None])[0]
            torch.testing.assert_close(outputs[index], expected, atol=1e-3, rtol=1e-3)


def by_a_stream(model: Model, paths: list[Path], workers: int, threads: int) -> harness.Outcome:
    torch.set_num_threads(1)  # for `load`, as in a DataLoader's workers
    example = load(paths[0])
    with prefetch.Engine(model, example=example, max_batch=BATCH, threads=threads) as engine:
        start = time.perf_counter()
        outputs = list(engine.stream(paths, prepare=load, workers=workers))
        took, stats = time.perf_counter() - start, engine.stats()
    checked(model, paths, outputs)
    return len(paths) / took, {"rows a batch": stats.rows / stats.batches}


def by_a_loader(model: Model, paths: list[Path], workers: int, threads: int) -> float:
    torch.set_num_threads(threads)
    with torch.no_grad():
        model(torch.stack([load(paths[0])] * BATCH))
        start = time.perf_counter()
        loader = DataLoader(Files(paths), BATCH, num_workers=workers)
        outputs = [row for batch in loader for row in model(batch)]
    took = time.perf_counter() - start
    checked(model, paths, outputs)
    return len(paths) / took


def contest(name: str, model: Model, files: list[Path], pace: int, threads: list[int]) -> Contest:
    """`pace` is the images for each second of a turn."""

    def measure(way: Any, workers: int, threads: int, seconds: float) -> Any:
        paths = list(itertools.islice(itertools.cycle(files), max(3, round(pace * seconds))))
        return way(model, paths, workers, threads)

    def settings(way: Any, workers: list[int]) -> dict[str, harness.Measure]:
        pairs = itertools.product(workers, threads)
        return {f"{w} workers, {t} threads": partial(measure, way, w, t) for w, t in pairs}

    ours, theirs = settings(by_a_stream, [1, 2, 3, 4]), settings(by_a_loader, [0, 1, 2, 3, 4])
    return harness.pair(name, "images/s", ours, "DataLoader", theirs, 1)


def contests() -> Iterator[Contest]:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    with tempfile.TemporaryDirectory() as folder:
        small, large = (photos(Path(folder), size) for size in [(500, 375), (1600, 1200)])
        yield contest("ResNet-18, 500x375", vision.models.resnet18().eval(), small, 48, [1, 2])
        yield contest("a model that waits, 500x375", like_a_gpu, small, 400, [1])
        yield contest("a model that waits, 1600x1200", like_a_gpu, large, 80, [1])


if __name__ == "__main__":
    harness.main(__doc__, contests, rounds=5, seconds=4)
