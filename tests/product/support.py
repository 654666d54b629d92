import os
import subprocess
import sys

from tests.support import ROOT


def run(*arguments, code=0, cwd=ROOT, timeout=110, **environment):
    """Run Python with these arguments, as a user would from a shell."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command,
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done
