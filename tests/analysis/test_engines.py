import pytest
from msgspec.structs import replace

from analysis.findings import analyse
from analysis.run.reader import load_run
from analysis.run.schema import Capacity, ServerRow
from tests.analysis.synthetic import MU, TOKENS, new_run, saturated


def eight(folder, speed, router="round-robin"):
    """Eight replicas, of which number 5 runs at `speed`."""
    writer = saturated(new_run(folder, Capacity(engines=8, kv_tokens=100_000, token_budget=512)))
    run = writer.run
    run.server = replace(run.server, more_urls=tuple(f"http://h{i}" for i in range(1, 8)))
    run.settings = replace(run.settings, router=router)
    writer.save_manifest()
    table = folder / "server.csv"
    table.write_text(table.read_text().partition("\n")[0] + "\n")
    paces = [speed if engine == 5 else 1 for engine in range(8)]
    rows = [
        ServerRow(
            *(t, engine, 4, 5, 0.06),
            steps=int(50 * t * pace + engine / 8),
            output_tokens=MU * TOKENS * t * pace / sum(paces),
        )
        for t in range(31)
        for engine, pace in enumerate(paces)
    ]
    writer.append("server", 0, rows)
    return analyse(load_run(folder))


def test_like_engines_share_the_rate_and_none_is_named(tmp_path):
    found = eight(tmp_path, 1)
    assert [each.requests_per_s for each in found.stages[0].engines] == pytest.approx([MU / 8] * 8)
    assert found.verdict == "pass"


@pytest.mark.parametrize(
    ("router", "verdict"), [("round-robin", "inconclusive"), ("least-outstanding", "pass")]
)
def test_a_slow_replica_is_named_and_spoils_round_robin(tmp_path, router, verdict):
    found = eight(tmp_path, 0.9, router)
    ((_, doubt),) = found.doubts
    assert "replica 5 at http://h5 steps 10% slower" in doubt.message
    assert found.verdict == verdict
