import shutil
from pathlib import Path

import pytest

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"


def test_a_run_of_format_1_gives_the_figures_that_it_gave_and_is_left_as_it_was(kvgauge, tmp_path):
    shutil.copytree(FORMAT_1, tmp_path / "old")
    (row,) = kvgauge("report old --json").json["rows"]
    figures = row["mu_measured"], *row["mu_interval"], row["mu_predicted"]
    assert figures == pytest.approx((26.9021, 26.5133, 27.2910, 26.8136), abs=1e-4)
    assert (row["limit"], row["verdict"]) == ("kv_cache", "pass")
    for path in FORMAT_1.iterdir():
        assert (tmp_path / "old" / path.name).read_bytes() == path.read_bytes()
