"""Analyse a run folder and tell the user what it shows."""

from pathlib import Path

from analysis.findings import analyse
from analysis.report.headline import VIRTUAL_NOTICE, headline
from analysis.report.summary import summary
from analysis.report.tables import main_tables
from analysis.run.reader import load_run
from harness.cli.output import print_json, print_line, print_table
from harness.experiments.progress import say

_OUTCOMES = {
    "pass": (0, "green"),
    "done": (0, "green"),
    "fail": (1, "red"),
    "inconclusive": (3, "yellow"),
}


def conclude(folder: Path, report_in: Path | None, as_json: bool) -> int:
    """Returns the exit code that the outcome calls for."""
    findings = analyse(load_run(folder))
    record, result = {**summary(findings), "folder": str(folder)}, headline(findings)
    if report_in:
        from analysis.report.write import write_report

        record["report"] = str(write_report(findings, report_in))
    code, colour = _OUTCOMES[result.outcome]
    for warning in record["warnings"]:
        say(f"Warning: {warning}")
    if as_json:
        print_json(record)
        return code
    print_line("")
    print_line(f"{result.outcome.capitalize()}. {result.sentence}", f"bold {colour}")
    if record["virtual"]:
        print_line(VIRTUAL_NOTICE, "magenta")
    print_line(
        f"Report: {record['report']}" if report_in else f"For a report: kvgauge report {folder}"
    )
    for table in main_tables(findings):
        title = table.title + (" (virtual GPU)" if record["virtual"] else "")
        print_table(title, table.headers, table.rows)
    return code
