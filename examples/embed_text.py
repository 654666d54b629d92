"""Finds paragraphs that say nearly the same thing, in any text file. Needs the `text` extra.

The engine gets plain strings. Its thread tokenizes each batch and embeds it with MiniLM, while this
thread compares each embedding with the earlier ones. A paragraph's first 256 tokens count.
"""

import argparse
import itertools
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer
import numpy as np
import torch
import transformers

import prefetch

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class Paragraph(NamedTuple):
    line: int
    text: str


def paragraphs(text: str, one_per_line: bool) -> Iterator[Paragraph]:
    def block(numbered: tuple[int, str]) -> int:
        return 0 if not numbered[1].strip() else numbered[0] if one_per_line else -1

    for has_text, group in itertools.groupby(enumerate(text.splitlines(), 1), block):
        if has_text:
            numbers, lines = zip(*group, strict=True)
            yield Paragraph(numbers[0], " ".join(" ".join(lines).split()))


def embed(model: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """The mean of the tokens that aren't padding, at unit length."""
    tokens = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
    return torch.nn.functional.normalize(tokens.sum(1))


class Embedder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        self.model = transformers.AutoModel.from_pretrained(MODEL)

    def forward(self, texts: list[str]) -> torch.Tensor:
        batch = self.tokenizer(
            texts, padding=True, truncation=True, max_length=256, return_tensors="pt"
        )
        return embed(self.model, batch.to(self.model.device))


def report(stream: prefetch.Stream, threshold: float) -> None:
    seen: list[Paragraph] = []
    vectors = np.zeros((256, 384), np.float32)
    found = 0
    for item in stream.items():
        if item.error:
            raise item.error
        similarity = vectors[: len(seen)] @ item.output
        if seen and similarity.max() >= threshold:
            found += 1
            print(f"similarity {similarity.max():.2f}")
            for paragraph in seen[similarity.argmax()], item.input:
                print(f"  line {paragraph.line}: {textwrap.shorten(paragraph.text, 88)}")
        if len(seen) == len(vectors):
            vectors = np.concatenate([vectors, vectors])
        vectors[len(seen)] = item.output
        seen.append(item.input)
    print(f"{found} near-duplicates among {len(seen)} paragraphs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="paragraphs, with blank lines between them")
    parser.add_argument("--lines", action="store_true", help="each line is a paragraph")
    parser.add_argument("--threshold", type=float, default=0.85, help="a cosine (default: 0.85)")
    arguments = parser.parse_args()
    try:
        text = charset_normalizer.from_path(arguments.file).best()
    except OSError as error:
        sys.exit(f"can't read {arguments.file}: {error.strerror}")
    if text is None:
        sys.exit(f"{arguments.file} is not a text file")

    transformers.logging.disable_progress_bar()
    with prefetch.Engine(Embedder(), max_batch=32) as engine:
        source = paragraphs(str(text), arguments.lines)
        report(engine.stream(source, prepare=lambda paragraph: paragraph.text), arguments.threshold)


if __name__ == "__main__":
    main()
