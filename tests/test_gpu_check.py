"""The harness of `make gpu-check`."""

import json
import time

from benchmarks.gpu_check.parts import FACT, READY, Part, run_in_waves
from benchmarks.gpu_check.report import RoundReport


def saying(**facts):
    return f"print({FACT + json.dumps(facts)!r})"


def test_no_part_hides_another_and_each_result_is_written_as_it_comes(tmp_path):
    report = RoundReport(tmp_path, "round-1", "a card")
    timed = f"{saying(parity='MISSED')}; print({READY!r}); open(0).read(); {saying(step=0.5)}"
    scripts = {"a: crashes": f"{saying(first_step=2.0)}; raise ValueError('why')", "a: is timed": timed}
    report.races = [Part(label, ["-S", "-c", x], report.folder, report.write) for label, x in scripts.items()]
    run_in_waves(report.races, time.monotonic() + 120, tmp_path)
    assert json.loads((report.folder / "results.json").read_text()) == {
        "a: crashes": {"first_step": 2.0, "problem": "failed", "has_ended": True},
        "a: is timed": {"parity": "MISSED", "step": 0.5, "has_ended": True},
    }
    assert "ValueError: why" in report.races[0].log.read_text()
    assert "500000.0" in (report.folder / "summary.txt").read_text()
    assert RoundReport(tmp_path, "round-1", "a card").folder != report.folder


def test_a_part_that_hangs_is_stopped(tmp_path):
    hung = Part("hung", ["-S", "-c", "open(0).read()"], tmp_path)
    hung.prepare(time.monotonic() + 0.5, tmp_path)
    assert hung.facts["problem"] == "timed out"
