"""Every command that the docs or a verb's help show is one that kvgauge accepts."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from harness.cli.main import app
from tests.command_line import finish, start

ROOT = Path(__file__).parents[1]
VERBS = typer.main.get_command(app).commands
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def assert_parses(line):
    verb, *words = shlex.split(line.partition(" > ")[0], comments=True)
    if not verb.startswith("--"):
        assert VERBS[verb].make_context(verb, words).params


@pytest.mark.parametrize("verb", VERBS)
def test_each_verbs_help_has_an_example_of_itself(verb):
    examples = re.findall(r"Example: kvgauge (.*(?:\n.+)*)", VERBS[verb].help)
    assert {each.split()[0] for each in examples} == {verb}
    for each in examples:
        assert_parses(each)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_parse_and_its_links_lead_somewhere(page):
    text = page.read_text().replace("\\\n", " ")
    for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL):
        for line in re.findall(r"^(?:\.venv/bin/)?kvgauge (.*)", block, re.MULTILINE):
            assert_parses(line)
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / link if link else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], link


@pytest.mark.parametrize(("typed", "offered"), [("val", "validate"), ("run --satu", "--saturate")])
def test_the_shell_completes_verbs_and_options(tmp_path, typed, offered):
    words = {"COMP_WORDS": f"kvgauge {typed}", "COMP_CWORD": str(len(typed.split()))}
    result = finish(start("", tmp_path, words | {"_KVGAUGE_COMPLETE": "complete_bash"}))
    assert result.out.split() == [offered]
