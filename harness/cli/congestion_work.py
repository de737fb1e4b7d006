"""`kvgauge congestion`: from its options to findings, with or without a server, and a report."""

from pathlib import Path

from analysis.congestion_findings import SATURATED, Congestion, Terms, expected, observed
from analysis.report import congestion as report
from analysis.report.congestion_figures import congestion_plots
from analysis.report.page import write_single
from analysis.run.manifest import save_json
from analysis.run.profile import read_profile
from analysis.run.schema import MANIFEST, Capacity
from analysis.run.writer import claimed
from harness.cli import folders, kinds, recording, settings
from harness.cli.options import Given
from harness.cli.output import announce
from harness.cli.sources import check_fits, fitted, refuse_unused, source
from harness.experiments.congestion import ColdSaturation, conduct_congestion
from harness.experiments.interrupts import Interrupts
from workloads.errors import InputError
from workloads.restore import Restore

_LIVE_ONLY = (
    *("dry_run", "gpu_memory_utilization", "tensor_parallel_size", "speed", "vllm_bin"),
    *("vllm_args", "port", "gpus", "allow_busy"),
)


def run_congestion(given: Given) -> int:
    terms = Terms(given["lifetimes"], given["cap"], given["seed"])
    folder = folders.folder("congestion", given)
    if given["url"] or given["model"] or given["virtual_gpu"]:
        return _live(given, terms, folder)
    refuse_unused(given, _LIVE_ONLY, "a server: --url, --model or --virtual-gpu")
    if given["profile"]:
        option = kinds.from_profile(given["profile"], given)
        profile, capacity, longest = option.setup.profile, option.setup.capacity, option.longest
    elif given["kv_tokens"]:
        profile, capacity = None, _stated(given)
        longest = min(given["kv_tokens"], given["max_model_len"] or given["kv_tokens"])
    else:
        raise InputError(
            "The cache's size is needed. Give --kv-tokens or --profile, or a server with --url, "
            "--model or --virtual-gpu."
        )
    workload = fitted(given["workload"], given, longest, timed=False).workload
    check_fits(workload, longest)
    with claimed(folder):
        return _conclude(expected(workload, capacity, profile, terms), folder, given)


def _stated(given: Given) -> Capacity:
    return Capacity(
        kv_tokens=given["kv_tokens"],
        block_size=given["block_size"] or Capacity().block_size,
        max_num_seqs=given["max_num_seqs"],
        token_budget=given["max_num_batched_tokens"],
        watermark=given["watermark"] or 0.0,
        prefix_caching=given["prefix_caching"] is not False,
    )


def _live(given: Given, terms: Terms, folder: Path) -> int:
    if given["prefix_caching"] is not None:
        raise InputError(
            "A server's prefix caching is its own setting. Leave the option out, or for a launch "
            "put it in --vllm-args."
        )
    if isinstance(chosen := source(given["workload"], given), Restore):
        raise InputError("A restore cannot saturate a server. Choose another workload.")
    profile = read_profile(given["profile"]) if given["profile"] else None
    session = settings.session("run", {**given, "out": folder}, [chosen], ColdSaturation(terms))
    recording.check({"congestion": session}, given)

    async def work() -> None:
        with Interrupts() as interrupts:
            await conduct_congestion(session, folder, terms, interrupts)

    with claimed(folder):
        recording.run_until_stopped(work(), folder / SATURATED / MANIFEST)
        return _conclude(observed(folder, profile, terms), folder, given)


def _conclude(found: Congestion, folder: Path, given: Given) -> int:
    record, result = report.congestion_record(found), report.congestion_headline(found)
    tables = report.congestion_tables(found)
    page = {"title": "Congestion", "subtitle": found.workload.describe(), "headline": result}
    plots, details = congestion_plots(found), report.congestion_details(found)
    write_single(folder, page, tables, plots, details, folders.command_to_repeat(), record)
    save_json(folder / "congestion.json", record)
    return announce(result, tables, record, given["as_json"], with_points=True)
