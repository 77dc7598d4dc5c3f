"""What earlier releases stored still opens, and what they offered is still there."""

import subprocess
import sys


def test_released_runs_sweeps_flags_and_keys_still_work(stoker, shared):
    command = [sys.executable, shared / "released" / "check.py", stoker.binary]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
