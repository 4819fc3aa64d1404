"""Installs into fresh environments, from the package index, as a user without nvcc would."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ..support import ROOT
from .test_commands import accel_command, assert_demo_succeeded

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run(["git", "clone", "-q", ROOT, folder / "clone"], check=True)
    subprocess.run([sys.executable, "-m", "build", "-o", folder, folder / "clone"], check=True)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return {"wheel": wheel.as_uri(), "sdist": sdist.as_uri(), "git": f"git+file://localhost{ROOT}"}


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_the_demo_runs_after_installing(kind, sources, tmp_path):
    folders = [each for each in os.environ["PATH"].split(os.pathsep) if not shutil.which("nvcc", path=each)]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    options = {"cwd": tmp_path, "env": environment | {"PATH": os.pathsep.join(folders)}}
    python = tmp_path / "env/bin/python"
    subprocess.run([sys.executable, "-m", "venv", "env"], check=True, **options)
    requirements = ["-c", ROOT / "requirements/demo.txt", f"accel-torch[demo] @ {sources[kind]}"]
    subprocess.run([python, "-m", "pip", "install", "-q", *requirements], check=True, **options)
    assert_demo_succeeded(accel_command("demo", python, **options))
    assert list(Path(tmp_path).glob("env/lib/*/site-packages/accel/py.typed"))
    shutil.rmtree(tmp_path / "env")
