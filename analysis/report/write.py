"""Write a report: one self-contained HTML file, with Markdown, CSV and the figures beside it."""

import base64
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.style
import pandas as pd

from analysis.findings import Findings
from analysis.report.figures import STYLE, Plot, plots
from analysis.report.headline import VIRTUAL_NOTICE, headline
from analysis.report.suite import suite_headline, suite_summary, suite_tables
from analysis.report.summary import summary
from analysis.report.tables import detail_tables, main_tables
from analysis.report.wording import printable
from analysis.run.schema import Run
from analysis.run.writer import as_cell
from analysis.suite_findings import SuiteFindings

Record = dict[str, Any]


def write_report(findings: Findings, folder: Path) -> Path:
    """Returns the HTML file."""
    run, record = findings.run, summary(findings)
    page = {
        "title": f"vLLM {'capacity validation' if run.verb == 'validate' else 'load test'}",
        "subtitle": _subtitle([run], run.started),
        "headline": headline(findings),
        "tables": [],
        "parts": [_part(findings, folder, "")],
    }
    return _write(folder, page, run.command, record | {"rows": record.get("rows", [record])})


def write_suite_report(found: SuiteFindings, folder: Path) -> Path:
    suite, record = found.suite, suite_summary(found)
    page = {
        "title": f"vLLM capacity validation: {suite.name}",
        "subtitle": _subtitle([findings.run for _, findings in found.runs], suite.started),
        "headline": suite_headline(found),
        "tables": suite_tables(record)[::-1],
        "parts": [_part(findings, folder, run.name) for run, findings in found.runs],
    }
    return _write(folder, page, suite.command, record)


def _subtitle(runs: Sequence[Run], started: str) -> str:
    models = " and ".join(dict.fromkeys(run.server.model for run in runs))
    gpus = {gpu for run in runs for gpu in run.gpus}
    cards = f" on {len(gpus)} × {' / '.join(sorted({gpu.name for gpu in gpus}))}" if gpus else ""
    return f"{models or 'Nothing measured'}{cards}, {started[:16].replace('T', ' ')} UTC"


def _part(findings: Findings, folder: Path, name: str) -> Record:
    """One run's share of the page. `name` tells it from the others of a suite."""
    server = findings.run.server
    (folder / "figures").mkdir(parents=True, exist_ok=True)
    with matplotlib.style.context(["default", STYLE]):
        figures = [_save(plot, folder, name, virtual=server.virtual) for plot in plots(findings)]
    return {
        "name": name,
        "main_tables": main_tables(findings)[::-1],
        "figures": figures,
        "detail_tables": detail_tables(findings),
    }


def _save(plot: Plot, folder: Path, part: str, *, virtual: bool) -> Record:
    if virtual:  # A figure may be pasted somewhere without its page.
        plot.figure.text(0.998, 0.995, "virtual GPU", ha="right", va="top", color="#40308c")
    path = f"figures/{part}{'-' * bool(part)}{plot.name}.svg"
    plot.figure.savefig(folder / path, metadata={"Date": None})
    image = base64.b64encode((folder / path).read_bytes()).decode()
    return {"title": plot.title, "caption": plot.caption, "path": path, "image": image}


def _write(folder: Path, page: Record, command: Sequence[str], record: Record) -> Path:
    page |= {
        "virtual_notice": VIRTUAL_NOTICE if record["virtual"] else "",
        "warnings": record["warnings"],
        "command": printable(shlex.join(command)),
    }
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("analysis.report"),
        autoescape=jinja2.select_autoescape(),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["md"] = _markdown_text
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("report.html", "report.md"):
        (folder / name).write_text(templates.get_template(name).render(page), encoding="utf-8")
    sheets = {
        "results": record["rows"],
        "sweep": record.get("sweep"),
        "loads": record.get("loads"),
        "engines": [
            {key: row[key] for key in ("server", "workload") if key in row} | engine
            for row in record["rows"]
            for engine in row["engines"]
        ],
    }
    for name, records in sheets.items():
        if records:
            rows = (_flat(each) | {"virtual_gpu": record["virtual"]} for each in records)
            pd.DataFrame(rows).to_csv(folder / f"{name}.csv", index=False, float_format="%.6g")
    return folder / "report.html"


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)|^#|^[+-](?= ))", r"\\\1", printable(text))


def _flat(record: Record) -> Record:
    cells: Record = {}
    for key, value in record.items():
        if key.endswith("_interval"):
            stem = key.removesuffix("interval")
            cells[f"{stem}low"], cells[f"{stem}high"] = value or (None, None)
        elif isinstance(value, dict):
            cells |= {f"{key}_{inner}": each for inner, each in _flat(value).items()}
        elif not isinstance(value, list):
            cells[key] = as_cell(value) if isinstance(value, str) else value
    return cells
