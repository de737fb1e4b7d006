import json

import pandas as pd
import pytest

from analysis.findings import analyse
from analysis.report.write import write_report
from analysis.run.reader import load_run
from analysis.run.schema import Gpu, GpuRow
from tests.analysis.synthetic import STEP_S, new_run, saturated, swept
from workloads.errors import InputError


def report(writer):
    return write_report(analyse(load_run(writer.folder)), writer.folder).read_text()


def test_a_report_leads_with_the_verdict_and_needs_no_other_file(tmp_path):
    gpus = (Gpu("GPU-1", "NVIDIA A100", 40 << 30, "580"),)
    writer = swept(swept(saturated(new_run(tmp_path, gpus=gpus)), 10, 0), 40, 20)
    writer.append(
        "gpu", 0, [GpuRow(t, "GPU-1", 0.9, 1e9, 300, 300 * t, 1410, None, 60, 4) for t in range(11)]
    )
    page = report(writer)
    assert page.index("<strong>pass") < page.index("<table") < page.index("<img")
    figures = {path.stem for path in (tmp_path / "figures").iterdir()}
    assert figures == {
        "service-rate",
        "queue-1",
        "waiting-1",
        "latency-1",
        "saturated",
        "distributions",
        "gpus",
    }
    assert page.count("src=") == page.count('src="data:') == len(figures)
    assert "3.00 kJ" in page
    assert "power cap (100% of the time)" in page
    assert pd.read_csv(tmp_path / "results.csv").mu_measured.tolist() == [20]
    assert pd.read_csv(tmp_path / "sweep.csv").trend.tolist() == ["bounded", "growing"]


def test_names_stay_text_in_every_format(tmp_path):
    writer = new_run(tmp_path, model="<script>x</script>")
    (workload,) = writer.run.workloads
    writer.run.workloads = (type(workload)("=1+$\\frac$|<b>", workload.phases),)
    page = report(saturated(writer))
    assert "<script>" not in page
    assert "<b>" not in page
    assert r"\|\<b\>" in (tmp_path / "report.md").read_text()
    assert pd.read_csv(tmp_path / "results.csv").workload[0].startswith("'=")


def test_a_run_with_no_stage_still_has_a_report(tmp_path):
    assert "<strong>inconclusive" in report(new_run(tmp_path))


def test_token_times_survive_the_folder_and_a_torn_line(tmp_path):
    saturated(new_run(tmp_path))
    with (tmp_path / "requests.csv").open("a") as file:
        file.write("0,600,ok,12.")
    (data,) = load_run(tmp_path).stages
    assert len(data.requests) == 600
    assert data.token_gaps() == pytest.approx(STEP_S, rel=1e-5)
    assert data.chunk_times(data.requests)[-1][-1] == pytest.approx(
        data.requests.last_token_s.max()
    )


def test_a_newer_or_damaged_folder_is_refused(tmp_path):
    saturated(new_run(tmp_path))
    (tmp_path / "token_gaps.f32").write_bytes(b"")
    with pytest.raises(InputError, match="damaged"):
        load_run(tmp_path)
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="newer"):
        load_run(tmp_path)
