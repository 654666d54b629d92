"""Results as JSON lines, which a killed sweep leaves whole but for the last. For sweep.py."""

import json
from pathlib import Path
from typing import Any

_START = b'{"file"'


def finished(path: Path, model: str, wanted: set[str]) -> set[str]:
    """The files that have a result. It takes out a torn line, and the errors of `wanted` files."""
    content = path.read_bytes() if path.exists() else b""
    done, kept = set(), []
    for number, line in enumerate(content.splitlines(keepends=True), 1):
        if not line.strip():
            continue
        try:
            result = json.loads(line)
            if result["model"] != model:
                raise SystemExit(f"{path} has results of {result['model']}; give another --out")
            if not ("error" in result and result["file"] in wanted):
                done.add(result["file"])
                kept.append(line.rstrip() + b"\n")
        except (ValueError, KeyError, TypeError):
            if line.endswith(b"\n") or not _START.startswith(line[: len(_START)]):
                raise SystemExit(
                    f"line {number} of {path} is no result; give another --out"
                ) from None
    if (whole := b"".join(kept)) != content:
        (draft := path.with_name(f"{path.name}.new")).write_bytes(whole)
        draft.replace(path)
    path.touch()
    return done


def line_for(file: Path, model: str, **outcome: Any) -> str:
    return json.dumps({"file": str(file), "model": model, **outcome}) + "\n"
