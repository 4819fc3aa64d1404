import subprocess
import sys

import pytest

from ..support import ROOT


@pytest.mark.slow
@pytest.mark.parametrize(("group", "fewest"), [("ops", 5000), ("replays", 3000), ("modules", 100), ("optimizer", 80)])
def test_torchs_own_samples(group, fewest):
    command = [sys.executable, "-m", "tests.external.torch_samples", group]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout.split()[0]) >= fewest
