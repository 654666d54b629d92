"""The folder mode of sweep.py: a label for each image, written as it comes."""

import sys
from pathlib import Path
from typing import Any

import image_folder
import results_file
import torch
import transformers
from tqdm import tqdm

import prefetch

BATCH = 16  # a kill loses the work on four of these at most


def best_class(model: Any, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return tuple(model(pixels).logits.softmax(1).max(1))


def classify(folder: Path, name: str, out: Path, workers: int) -> None:
    if not folder.is_dir():
        sys.exit(f"{folder} is not a folder")
    transformers.logging.disable_progress_bar()
    try:
        images, others = image_folder.images_in(folder.resolve())
        if not images:
            sys.exit(f"no images among the {others} files in {folder}")
        done = results_file.finished(out, name, set(map(str, images)))
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        model = transformers.AutoModelForImageClassification.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    # By name, and not with `start=`, since files may have come or gone since the last run.
    paths = [path for path in images if str(path) not in done]

    def load(path: Path) -> Any:
        return processor(image_folder.opened(path))["pixel_values"][0]

    failed, earlier = 0, len(images) - len(paths)
    with (
        prefetch.Engine(model, forward=best_class, max_batch=BATCH) as engine,
        out.open("a", buffering=1) as file,
    ):
        items = engine.stream(paths, prepare=load, workers=workers).items()
        for item in tqdm(items, initial=earlier, total=len(images), unit=" images"):
            if isinstance(item.error, prefetch.Error):  # which is not the file's fault
                sys.exit(f"at {item.input}: {item.error}")
            if item.error:
                failed += 1
                outcome: dict[str, Any] = {"error": str(item.error)}
                tqdm.write(f"can't read {item.input}: {item.error}", sys.stderr)
            else:
                score, index = item.output
                outcome = {"label": model.config.id2label[int(index)], "score": float(score)}
            file.write(results_file.line_for(item.input, name, **outcome))
    print(
        f"{len(paths) - failed:,} labelled, {failed:,} unreadable, {earlier:,} done earlier, "
        f"{others:,} other files; results are in {out}"
    )
