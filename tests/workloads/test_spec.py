import pytest

from tests.fitting import load_workload
from workloads.errors import InputError
from workloads.presets import PRESETS

TOML = """
name = "mixed"
[[phase]]
share = 1
prompt = "10..30"
output = 8
[[phase]]
share = 3
[[phase.class]]
weight = 1
prompt = 100
output = 4
[[phase.class]]
weight = 1
prompt = 300
output = 4
"""


def means(text):
    mix = load_workload(text).blended()
    return pytest.approx((mix.moment(prompt=1), mix.moment(output=1)), rel=1e-3)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("pd-1:1", (805, 805)),
        ("PD-2:1", (1071.5, 538)),
        ("pd-8:1", (1427, 182.5)),
        ("pd-mixed", (804.75, 804.75)),
        ("prompt=10..1600,output=128", (805, 128)),
        (" Output = 128 , Prompt = 10 .. 1_600, ", (805, 128)),
        ("weight=3,prompt=100,output=10;weight=1,prompt=500,output=50", (200, 20)),
        ("prompt=lognormal(median=500, sigma=0.5, max=100000),output=1", (500 * 1.13315, 1)),
    ],
)
def test_a_workload_has_the_lengths_that_it_names(text, expected):
    assert means(text) == expected


def test_every_preset_loads():
    assert [load_workload(name).name for name in PRESETS] == list(PRESETS)


def test_a_lognormal_without_a_maximum_stops_at_its_999th_permille():
    assert load_workload("prompt=lognormal(median=100,sigma=1),output=1").longest == 2198 + 1


@pytest.mark.parametrize("saved", [TOML, "\ufeff" + TOML.replace("\n", "\r\n"), TOML.upper()])
def test_toml_phases_and_classes_read_the_same_however_saved(tmp_path, saved):
    (path := tmp_path / "w.toml").write_bytes(saved.encode())
    assert [phase.share for phase in load_workload(str(path)).phases] == [0.25, 0.75]
    assert means(str(path)) == (155, 5)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("pd-3:1", "no workload"),
        ("prompt=10", "output length is missing"),
        ("prompt=10,outptu=5", "outptu"),
        ("prompt=10,prompt=20,output=5", "twice"),
        ("prompt=1,600,output=5", "Unexpected key '600'"),
        ("prompt=20..10,output=5", "smallest first"),
        ("prompt=0,output=5", "out of range"),
        ("prompt=1..99999999999,output=5", "out of range"),
        ("prompt=1.5,output=5", "Cannot read"),
        ("prompt=lognormal(500,1),output=5", "median="),
        ("prompt=lognormal(median=nan,sigma=1),output=5", "out of range"),
        ("prompt=lognormal(median=5,sigma=0),output=5", "sigma"),
        ("weight=-1,prompt=1,output=1", "above 0"),
        ("weight=2,prompt=1,output=1;prompt=2,output=2", "weight is missing"),
        ("missing.toml", "Cannot read"),
    ],
)
def test_a_bad_workload_is_refused_with_its_cause(text, named):
    with pytest.raises(InputError, match=named):
        load_workload(text)


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"prompt = 10..20\noutput = 1", "need quotes"),
        (b"[phase]\nprompt = 1\noutput = 1", r"\[\[phase\]\]"),
        (b"prompt = 1\n[[class]]\nprompt = 1\noutput = 1", "Unexpected key 'prompt'"),
        ("prompt = 1".encode("utf-16"), "UTF-8"),
        (b"#" * 2**21, "1 MiB"),
        (b"[[class]]\nprompt = 1\noutput = 1\n" * 101, "over 100"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, named):
    (path := tmp_path / "w.toml").write_bytes(content)
    with pytest.raises(InputError, match=named):
        load_workload(str(path))
