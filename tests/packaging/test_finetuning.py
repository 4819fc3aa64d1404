"""examples/finetune_lm.py, as a user runs it."""

import re
import runpy
import subprocess
import sys

import pytest

from ..support import ROOT

SCRIPT = ROOT / "examples/finetune_lm.py"
TEXT = "Café “au lait”,\nnaïve.\n"


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(SCRIPT)


@pytest.mark.parametrize(
    ("saved", "newline", "named"),
    [("utf-8", "\n", None), ("utf-8-sig", "\r\n", None), ("cp1252", "\r\n", "cp1252"), ("utf-16", "\r\n", "utf-16")],
)
def test_text_as_editors_save_it(script, tmp_path, saved, newline, named):
    (path := tmp_path / "notes.txt").write_text(TEXT, saved, newline=newline)
    assert script["read"](path, named or "utf-8-sig") == TEXT


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "No such file"),
        (b" \n", [], "has no text"),
        (TEXT.encode("cp1252"), [], "--encoding cp1252"),
        ("plain".encode("utf-16-le"), [], "zero bytes"),
        (b"text", ["--encoding", "utf-9"], "unknown encoding"),
        (b"text", ["--output", "."], "exists already"),
        (b"text", ["--budget", "6G"], "GB.*GiB"),
        (b"text", ["--steps", "0"], "1 or more"),
        (b"text", ["--state-bits", "4"], "choose from 8"),
        (b"text", ["--state-bits", "8", "--plain"], "not allowed with"),
    ],
)
def test_bad_input_stops_it_before_the_download(script, tmp_path, monkeypatch, capsys, content, options, message):
    monkeypatch.chdir(tmp_path)
    if content is not None:
        (tmp_path / "notes.txt").write_bytes(content)
    monkeypatch.setattr(sys, "argv", ["finetune_lm.py", "notes.txt", "--model", "./none", *options])
    with pytest.raises(SystemExit) as stop:
        script["main"]()
    assert re.search(message, f"{stop.value} {capsys.readouterr().err}") and not (tmp_path / "finetuned").exists()


@pytest.mark.slow
def test_the_loss_follows_plain_torchs_in_less_memory(tmp_path):
    import transformers

    (tmp_path / "notes.txt").write_text((ROOT / "docs/how-it-works.md").read_text()[:2000])

    def run(name, *options):
        command = [sys.executable, SCRIPT, "notes.txt", "--steps", "4", "--length", "384", "--output", name, *options]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert result.returncode == 0 and "4/4" in result.stderr, result.stderr
        losses = [float(line) for line in (tmp_path / name / "losses.txt").read_text().split()]
        return losses, int(re.search(r"peak: (\d+) MiB", result.stdout)[1])

    (losses, peak), (expected, torchs_peak) = run("accel"), run("torch", "--plain")
    assert losses == pytest.approx(expected, rel=1e-4) and losses[-1] < 0.9 * losses[0]
    assert peak < 0.85 * torchs_peak
    packed_losses, packed_peak = run("packed", "--state-bits", "8")
    assert packed_losses == pytest.approx(expected, rel=1e-2) and packed_peak < peak - 600
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "accel").num_parameters() > 130e6
