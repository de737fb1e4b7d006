"""Write a report: one self-contained HTML file, with Markdown, CSV and the figures beside it."""

import base64
import re
import shlex
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.style
import pandas as pd

from analysis.findings import Findings
from analysis.report.figures import STYLE, Plot, plots
from analysis.report.headline import VIRTUAL_NOTICE, headline
from analysis.report.summary import summary
from analysis.report.tables import detail_tables, main_tables
from analysis.report.wording import printable
from analysis.run.writer import as_cell


def write_report(findings: Findings, folder: Path) -> Path:
    """Returns the HTML file."""
    run, figures = findings.run, summary(findings)
    (folder / "figures").mkdir(parents=True, exist_ok=True)
    with matplotlib.style.context(["default", STYLE]):
        drawn = list(plots(findings))
        images = {plot.name: _save(plot, folder, virtual=run.server.virtual) for plot in drawn}
    cards = sorted({gpu.name for gpu in run.gpus})
    hardware = f" on {len(run.gpus)} × {' / '.join(cards)}" if cards else ""
    context = {
        "title": f"vLLM {'capacity validation' if run.verb == 'validate' else 'load test'}",
        "subtitle": f"{run.server.model}{hardware}, {run.started[:16].replace('T', ' ')} UTC",
        "virtual_notice": VIRTUAL_NOTICE if run.server.virtual else "",
        "headline": headline(findings),
        "warnings": figures["warnings"],
        "main_tables": main_tables(findings)[::-1],
        "plots": drawn,
        "images": images,
        "detail_tables": detail_tables(findings),
        "command": printable(shlex.join(run.command)),
        "launch_command": printable(shlex.join(run.server.launch_command)),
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
    for name in ("report.html", "report.md"):
        (folder / name).write_text(templates.get_template(name).render(context), encoding="utf-8")
    _write_csv(folder / "results.csv", figures.get("rows", [figures]), figures)
    if figures.get("sweep"):
        _write_csv(folder / "sweep.csv", figures["sweep"], figures)
    return folder / "report.html"


def _save(plot: Plot, folder: Path, *, virtual: bool) -> str:
    if virtual:  # A figure may be pasted somewhere without its page.
        plot.figure.text(0.998, 0.995, "virtual GPU", ha="right", va="top", color="#40308c")
    path = folder / "figures" / f"{plot.name}.svg"
    plot.figure.savefig(path, metadata={"Date": None})
    return base64.b64encode(path.read_bytes()).decode()


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)|^#|^[+-](?= ))", r"\\\1", printable(text))


def _write_csv(path: Path, records: list[dict[str, Any]], figures: dict[str, Any]) -> None:
    def flat(record: dict[str, Any]) -> dict[str, Any]:
        cells: dict[str, Any] = {}
        for key, value in record.items():
            if key.endswith("_interval"):
                stem = key.removesuffix("interval")
                cells[f"{stem}low"], cells[f"{stem}high"] = value or (None, None)
            elif isinstance(value, dict):
                cells |= {f"{key}_{inner}": each for inner, each in value.items()}
            elif not isinstance(value, list):
                cells[key] = as_cell(value) if isinstance(value, str) else value
        return cells | {"virtual_gpu": figures["virtual"]}

    pd.DataFrame(map(flat, records)).to_csv(path, index=False, float_format="%.6g")
