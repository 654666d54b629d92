"""examples/sweep.py on a folder of images."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.product.support import run
from tests.support import ROOT, until

Image = pytest.importorskip("PIL.Image")
GREY = np.random.default_rng(0).integers(0, 255, (24, 40), np.uint8)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    transformers, folder = pytest.importorskip("transformers"), tmp_path_factory.mktemp("model")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    settings = {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 32}}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def test_every_form_of_a_picture_opens_as_the_same(tmp_path, tmp_path_factory):
    from examples.image_folder import images_in, opened

    upright = Image.fromarray(GREY)
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    upright.convert("RGB").save(tmp_path / "plain.png")
    upright.save(tmp_path / "GREY.BMP")
    upright.convert("P").save(tmp_path / "palette.gif")
    upright.convert("CMYK").save(tmp_path / "print.Tif")
    upright.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(GREY.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    ink = np.stack([GREY * 0] * 3 + [255 - GREY], -1)
    (tmp_path / "a folder.jpg").mkdir()
    Image.fromarray(ink).save(tmp_path / "a folder.jpg" / "é ink.png")
    for other in "notes.txt", "._plain.png", "Thumbs.db":
        (tmp_path / other).write_bytes(b"none")
    (elsewhere := tmp_path_factory.mktemp("elsewhere")).joinpath("loop").symlink_to(tmp_path)
    (tmp_path / "linked").symlink_to(elsewhere)
    upright.save(elsewhere / "raw.pgm")
    images, others = images_in(tmp_path)
    assert (len(images), others) == (8, 3)
    for path in images:
        np.testing.assert_array_equal(opened(path), np.stack([GREY] * 3, -1), path.name)


@pytest.mark.slow
def test_a_killed_sweep_resumes_with_nothing_lost_or_repeated(tmp_path, model):
    folder, out = tmp_path / "images", tmp_path / "out.jsonl"
    folder.mkdir()
    for number in range(40):
        Image.fromarray(GREY + number).save(folder / f"{number:02}.JPG")
    (folder / "05.JPG").write_bytes((folder / "05.JPG").read_bytes()[:400])
    os.mkfifo(folder / "20a.png")  # on which the first run hangs
    command = ["examples/sweep.py", folder, "--model", model, "--out", out]
    with subprocess.Popen([sys.executable, *command], cwd=ROOT, stderr=subprocess.PIPE) as first:
        try:
            until(lambda: out.exists() and out.read_text().count("\n") == 21, 100)
        finally:
            first.kill()
        assert f"can't read {folder / '05.JPG'}" in first.stderr.read().decode()
    out.write_bytes(out.read_bytes()[:-9])
    (folder / "20a.png").unlink()
    Image.fromarray(GREY).save(folder / "00 new.jpeg")

    second = run(*command)
    assert "21 labelled, 1 unreadable, 19 done earlier" in second.stdout
    assert "41/41" in second.stderr
    results = list(map(json.loads, out.read_text().splitlines()))
    assert sorted(x["file"] for x in results) == sorted(map(str, folder.iterdir()))
    scores = {x["file"]: x.get("score") for x in results}
    assert scores[str(folder / "00 new.jpeg")] == pytest.approx(scores[str(folder / "00.JPG")])


@pytest.mark.parametrize(
    ("content", "outcome"),
    [
        (b'\xef\xbb\xbf{"file": "a", "model": "m"}\r\n\r\n{"file": "b", "model": "m"}', {"a", "b"}),
        (b'{"file": "a", "model": "m"}\n{"fi', {"a"}),
        (b'{"file": "a", "model": "other"}\n', "results of other"),
        (b'{"file": "b", "model": "m", "error": "unreadable"}\n', set()),
        (b"my notes", "line 1"),
    ],
)
def test_an_earlier_results_file_is_continued_or_left_alone(tmp_path, content, outcome):
    from examples.results_file import finished, line_for

    (path := tmp_path / "out").write_bytes(content)
    if isinstance(outcome, str):
        with pytest.raises(SystemExit, match=outcome):
            finished(path, "m", {"b"})
        assert path.read_bytes() == content
    else:
        assert finished(path, "m", {"b"}) == outcome
        path.write_bytes(path.read_bytes() + line_for("c", "m").encode())
        assert finished(path, "m", set()) == outcome | {"c"}
