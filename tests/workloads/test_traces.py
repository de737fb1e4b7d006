import gzip
import json
from itertools import islice
from pathlib import Path

import pytest

from tests.fitting import Words, fitted
from workloads.errors import InputError
from workloads.prompts import Sent
from workloads.spec import open_source

SHARED = Path(__file__).parents[3] / "shared/data/traces"
PROMPTS, OUTPUTS, TIMES_S = [1200, 30, 4500], [10, 2000, 7], [0, 1.5, 62.25]


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def table(header, *times, row="{t},{p},{o}"):
    cells = zip(times, PROMPTS, OUTPUTS, strict=True)
    return "\n".join([header, *(row.format(t=t, p=p, o=o) for t, p, o in cells)]) + "\n"


def objects(shape, *times):
    return lines(*(shape(*cells) for cells in zip(times, PROMPTS, OUTPUTS, strict=True)))


def hashed(size, **more):
    return lambda t, p, o: {
        **more,
        "timestamp": t,
        "input_length": p,
        "output_length": o,
        "hash_ids": list(range(-(-p // size))),
    }


def usage(t, p, o):
    return {"created": t, "usage": {"prompt_tokens": p, "completion_tokens": o, "total_tokens": 1}}


AZURE, OWN = "TIMESTAMP,ContextTokens,GeneratedTokens", "time_s,prompt_tokens,output_tokens"
CLEAN = table(OWN, *TIMES_S)
FILES = {
    "Azure 2023": table(
        AZURE, *(f"2023-11-16 18:{t}00000" for t in ("17:03.00", "17:04.50", "18:05.25"))
    ),
    "Azure 2024, with and without a fraction": table(
        AZURE, *(f"2024-05-10 00:{t}+00:00" for t in ("00:00", "00:01.500000", "01:02.25"))
    ),
    "BurstGPT": table(
        "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,"
        "Log Type",
        *TIMES_S,
        row="{t},a,3,GPT-4,{p},{o},9,API log",
    ),
    "Mooncake, in milliseconds": objects(hashed(512), 0, 1500, 62250),
    "Bailian, in seconds": objects(hashed(16, chat_id=1, turn=1), *TIMES_S),
    "OpenAI usage": objects(usage, *(1.7e9 + t for t in TIMES_S)),
    "a JSON array": "[" + objects(usage, *TIMES_S).strip().replace("\n", ",") + "]",
    "a unit in the header": table("Arrival (ms),ISL,OSL", 0, 1500, 62250),
    "a title, empty rows and CRLF": "\ufeffOur traffic\r\n\r\n" + CLEAN.replace("\n", "\r\n,,\r\n"),
    "a row of units": CLEAN.replace("\n", "\ns,tokens,tokens\n", 1),
    "a total": CLEAN + "Total,5730,2017\n",
    "two files joined": CLEAN.replace("\n1.5", f"\n{OWN}\n1.5"),
    "out of order": f"{OWN}\n62.25,4500,7\n0,1200,10\n1.5,30,2000\n",
    "a German spreadsheet": "Time_s;Prompt Tokens;Output Tokens\n0;1.200;10\n1,5;30;2.000\n"
    "62,25;4.500;7\n",
    "quoted thousands": f'{OWN}\n0,"1,200",10\n1.5,30,"2,000"\n62.25,"4,500",7\n',
    "tabs": CLEAN.replace(",", "\t"),
    "days first": table(OWN, *(f"25/12/2024 10:{t}" for t in ("00:00", "00:01.5", "01:02.25"))),
}


@pytest.fixture
def write(tmp_path):
    def write(text, name="trace.txt"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return str(tmp_path / name)

    return write


def assert_is_the_trace(rows):
    assert (rows.prompts.tolist(), rows.outputs.tolist()) == (PROMPTS, OUTPUTS)
    assert rows.times_s == pytest.approx(TIMES_S, abs=1e-5)


@pytest.mark.parametrize("form", FILES)
def test_every_form_gives_the_same_requests(write, form):
    traffic = fitted(write(FILES[form]))
    assert_is_the_trace(traffic.rows)
    assert traffic.workload.origin.rows == 3


def test_a_compressed_file(write):
    assert_is_the_trace(fitted(write(gzip.compress(CLEAN.encode()), "t.csv.gz")).rows)


@pytest.mark.parametrize(
    ("text", "question", "answer"),
    [
        (table("time,isl,osl", 0, 1500, 62250), "what unit", "time_unit=ms"),
        (table("time_s,a,osl", *TIMES_S), "which column is the prompt", "prompt_column=a"),
        (
            table("ts,time_s,isl,osl", *TIMES_S, row="1,{t},{p},{o}"),
            "could be",
            "time_column=time_s",
        ),
        ("time_ms;isl;osl\n0;1200;10\n1.500;30;2000\n62.250;4500;7", "'1.500'", "decimal=comma"),
        ("time_s;isl;osl\n0;1200;10\n1.500;30;2000\n62.250;4500;7", "thousands", "decimal=point"),
    ],
)
def test_what_is_unclear_is_asked_and_the_answer_is_used(write, text, question, answer):
    with pytest.raises(InputError, match=question):
        open_source(write(text)).need_times("--replay")
    assert_is_the_trace(fitted(f"{write(text)},{answer}").rows)


def test_day_or_month_is_asked_only_when_it_changes_the_times(write):
    path = write(table(OWN, "01/02/2024 10:00", "01/02/2024 11:00", "02/02/2024 10:00"))
    with pytest.raises(InputError, match="day or the month"):
        open_source(path).need_times("--replay")
    assert fitted(f"{path},date_order=dmy").workload.origin.duration_s == 86_400
    assert fitted(path).workload.origin.used == 3  # Its lengths need no answer.


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "empty"),
        (OWN + "\n", "no rows"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN + "70,many,3\n", "'many'"),
        (CLEAN + "70,2.5,3\n", "'2.5'"),
        (CLEAN + "70,3\n", "70,3"),
        (CLEAN + "soon,3,3\n", "'soon'"),
        (objects(usage, *TIMES_S) + '\n{"created": 1, "usa', "line 5 "),
        ("# exported\n" + objects(usage, *TIMES_S), "line 1 "),
        (objects(hashed(64), 0, 1, 2), "hash_tokens=N"),
    ],
)
def test_a_bad_file_is_refused_by_its_cause(write, text, named):
    with pytest.raises(InputError, match=named):
        open_source(write(text)).need_times("--replay")


def test_rows_that_failed_do_not_fit_or_lie_outside_the_window_are_counted(write):
    rows = "0,9,9,200\n1,9,0,200\n2,9,9,503\n3,9,,200\n4,90,20,200\n5,8,8,200\n6,7,7,200\n"
    traffic = fitted(write(f"{OWN},status\n{rows}") + ",window=..6", tokens=100)
    origin = traffic.workload.origin
    assert (origin.rows, origin.used, origin.failed, origin.unfit) == (7, 2, 3, 1)
    assert traffic.rows.times_s.tolist() == [0, 5]


def test_prompts_and_outputs_stay_paired(write):
    mix = fitted(write("isl,osl\n" + "1000,1\n1,1000\n" * 20_000)).workload.phases[0]
    assert (mix.moment(1, 0), mix.moment(0, 1), mix.moment(1, 1)) == (500.5, 500.5, 1000)


@pytest.mark.parametrize("name", [int, float, str])
def test_only_hashes_that_follow_the_same_hashes_are_shared(write, name):
    requests = [(1100, [1, 2, 3]), (1200, [1, 2, 4]), (1024, [5, 2]), (1100, [1, 2, 3])]
    records = (
        {"timestamp": 0, "input_length": n, "output_length": 1, "hash_ids": [*map(name, ids)]}
        for n, ids in requests
    )
    traffic, sent = fitted(write(lines(*records))), Sent()
    repeated = [sent.add(each.shared) for each in islice(traffic.rows.draws(), 5)]
    assert repeated == [0, 1024, 0, 1100, 0]  # The fifth begins another lap.
    assert traffic.workload.phases[0].reusable_tokens == (1024 + 1100) / 4


def test_sharegpt_is_measured_with_the_tokenizer(write):
    turns = [("system", "x"), ("human", "one two three"), ("gpt", "four five"), ("human", "six")]
    said = [{"from": who, "value": text} for who, text in turns]
    path = write(json.dumps([{"conversations": said}, {"conversations": said[:2]}]), "s.json")
    traffic = fitted(path, Words())
    assert (traffic.rows.prompts.tolist(), traffic.rows.outputs.tolist()) == ([3], [2])
    assert traffic.workload.origin.failed == 1


@pytest.mark.skipif(not SHARED.exists(), reason="the public traces are not part of the project")
@pytest.mark.parametrize(
    ("name", "count", "means"),
    [
        ("AzureLLMInferenceTrace_code.csv", 8819, (2047.85, 27.88)),
        ("mooncake_conversation_trace.jsonl", 12_031, (12_035.06, 342.62)),
    ],
)
def test_the_public_traces(kvgauge, name, count, means):
    record = kvgauge(f"workload {SHARED / name} --json").json
    assert record["count"] == count
    found = record["prompt_tokens"]["mean"], record["output_tokens"]["mean"]
    assert found == pytest.approx(means, abs=0.005)
