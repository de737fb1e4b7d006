import shutil
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("format-1", (26.9021, 26.5133, 27.2910, 26.8136)),
        ("format-2", (27.4377, 26.8981, 27.9772, 28.7624)),
    ],
)
def test_an_older_run_gives_the_figures_that_it_gave_and_is_left_as_it_was(
    kvgauge, tmp_path, name, expected
):
    shutil.copytree(FIXTURES / name, tmp_path / "old")
    (row,) = kvgauge("report old --json").json["rows"]
    figures = row["mu_measured"], *row["mu_interval"], row["mu_predicted"]
    assert figures == pytest.approx(expected, abs=1e-4)
    assert (row["limit"], row["verdict"]) == ("kv_cache", "pass")
    assert "of a pilot" in (tmp_path / "old/report.html").read_text()
    for path in (FIXTURES / name).iterdir():
        assert (tmp_path / "old" / path.name).read_bytes() == path.read_bytes()


def test_a_run_of_format_3_has_no_histograms_and_gives_the_figures_that_it_gave(inline):
    found = inline(f"report {FIXTURES / 'format-3'} --out new --json").json
    assert (found["mu_measured"], *found["mu_interval"]) == pytest.approx(
        (30.37, 30.07, 30.67), abs=0.005
    )


@pytest.mark.parametrize(("name", "ttft_s"), [("format-4", 0.07684938), ("format-5", 0.06653566)])
def test_a_run_of_format_4_or_5_gives_the_figures_that_it_gave(inline, name, ttft_s):
    found = inline(f"report {FIXTURES / name} --out new --json").json
    assert (found["valid"], found["requests_ok"], found["output_tokens"]) == (True, 135, 5013)
    assert found["ttft_s"]["p99"] == pytest.approx(ttft_s)


def test_a_soak_of_version_1_gives_the_verdicts_that_it_gave(inline):
    found = inline(f"report {FIXTURES / 'soak-1'} --out new --json").json
    assert [each["verdict"] for each in found["criteria"]] == [
        *["pass"] * 3,
        "inconclusive",
        *["pass"] * 4,
    ]


def test_a_probe_of_version_1_opens(inline):
    found = inline(f"report {FIXTURES / 'probe-1'} --out new --json").json
    assert (len(found["gpus"]), found["card"]) == (2, "a100-40gb")


def test_a_gate_of_version_1_opens_even_if_it_was_killed_while_saving(inline, tmp_path):
    shutil.copytree(FIXTURES / "gate-1", tmp_path / "old")
    manifest = tmp_path / "old/gate.json"
    earlier = manifest.read_text().replace('"stage-1"\n', "")
    assert earlier != manifest.read_text()
    manifest.rename(tmp_path / "old/gate.json.next")
    manifest.write_text(earlier)
    ((criterion,),) = (each["criteria"] for each in inline("report old --json").json["stages"])
    assert (criterion["verdict"], criterion["value"]) == ("fail", pytest.approx(27.21952))


def test_a_profile_of_version_1_predicts_what_it_did(inline):
    profile = FIXTURES / "virtual-a100-twice-as-fast.json"
    found = inline(
        f"predict -w mini-8:1 --profile {profile} --max-num-seqs 24 --rate 20 --json"
    ).json
    figures = found["mu_predicted"], *found["mu_interval"], found["ttft_s"]["p99"]
    assert figures == pytest.approx((111.5866796, 110.2332602, 112.9567159, 0.03521388687))
