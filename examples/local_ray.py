"""Settings that keep a throw-away Ray cluster on this machine. Call `confine` before importing Ray.

By default a local Ray asks cloud metadata addresses where it runs, even with usage statistics off,
and finds its own address through a public DNS server.
"""

import atexit
import os
import shutil
import tempfile
from pathlib import Path


def confine() -> None:
    home = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")  # Ray reads this instead of asking
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(HOME=home, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
