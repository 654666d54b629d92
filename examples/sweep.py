"""Labels a folder of images, or compares pre-processing settings over a memory-mapped data set.

With a folder it needs the `images` extra, and writes a JSON line for each image as it goes. Run it
again after a kill, and it does the rest. It holds four batches at most, however large the data.
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import prefetch

CLASSES, SIDE, BATCH = 10, 16, 256

SETTINGS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "as stored": lambda x: x,
    "centred": lambda x: x - x.mean((2, 3), keepdim=True),
    "clipped": lambda x: x.clamp(-4, 4),
    "clipped, centred": lambda x: SETTINGS["centred"](x.clamp(-4, 4)),
}


class Images(Dataset[tuple[np.ndarray, int]]):
    def __init__(self, folder: Path) -> None:
        self.images = np.load(folder / "images.npy", mmap_mode="r")
        self.labels = np.load(folder / "labels.npy", mmap_mode="r")

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return np.array(self.images[index]), int(self.labels[index])


def make_data(folder: Path, count: int) -> nn.Module:
    """Writes patterns under uneven light and with hot pixels. Returns a matcher for clean ones."""
    random = np.random.default_rng(0)
    patterns = random.normal(random.uniform(-0.3, 0.3, (CLASSES, 1)), 0.3, (CLASSES, SIDE**2))
    create = np.lib.format.open_memmap
    images = create(folder / "images.npy", "w+", np.float32, (count, 1, SIDE, SIDE))
    labels = create(folder / "labels.npy", "w+", np.int64, (count,))
    for start in range(0, count, BATCH):
        chosen = random.integers(CLASSES, size=min(BATCH, count - start))
        noisy = random.normal(patterns[chosen] + random.normal(0, 1, (len(chosen), 1)))
        noisy[random.random(noisy.shape) < 0.01] = 40
        images[start : start + BATCH] = noisy.reshape(-1, 1, SIDE, SIDE)
        labels[start : start + BATCH] = chosen
    matcher = nn.Linear(SIDE**2, CLASSES)
    state = {"weight": patterns, "bias": -(patterns**2).sum(1) / 2}
    matcher.load_state_dict({name: torch.from_numpy(value) for name, value in state.items()})
    return nn.Sequential(nn.Flatten(), matcher)


def accuracy(
    engine: prefetch.Engine, data: Images, setting: Callable[[torch.Tensor], torch.Tensor]
) -> float:
    right = 0
    stream = engine.stream(
        DataLoader(data, BATCH), batched=True, prepare=lambda pair: setting(pair[0])
    )
    for item in stream.items():
        if item.error:
            raise item.error
        _, labels = item.input
        right += int((item.output.argmax(1) == labels).sum())
    return right / len(data)


def compare_settings(count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = make_data(Path(folder), count)
        with prefetch.Engine(model, max_batch=BATCH) as engine:
            for name, setting in SETTINGS.items():
                print(f"{name:17} accuracy {accuracy(engine, Images(Path(folder)), setting):.3f}")
            print(f"{engine.stats().rows:,} images in {engine.stats().batches:,} batches")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="of images, with its subfolders")
    parser.add_argument("--out", type=Path, default=Path("sweep.jsonl"))
    parser.add_argument("--model", default="microsoft/resnet-50", help="a hub's name, or a folder")
    parser.add_argument("--workers", type=int, default=min(8, os.cpu_count() or 1))
    parser.add_argument("--images", type=int, default=100_000, help="to make up, without a folder")
    given = parser.parse_args()
    if given.workers < 1:
        parser.error("--workers must be at least 1")
    if given.folder is None:
        return compare_settings(given.images)
    from classify_folder import classify

    try:
        classify(given.folder, given.model, given.out, given.workers)
    except KeyboardInterrupt:
        parser.exit(130, "interrupted; run it again for the rest\n")


if __name__ == "__main__":
    main()
