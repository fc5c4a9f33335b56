"""The commands and snippets that the docs show."""

import re

from conftest import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "data/README.md", *ROOT.glob("reports/**/README.md")]


def blocks(language, pages=PAGES):
    text = "\n".join(page.read_text(encoding="utf-8") for page in sorted(pages))
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


# Each kind of command has a test that runs it, and `test_docs.py` checks that there is no other kind.
KINDS = {
    "quick": r"firenb (detect|export|watch) ",
    "own data": r"firenb (data split|data check|train|evaluate) ",
    "bench": r"firenb bench ",
    "fetch": r"firenb data fetch",
    "corpus": r"firenb study .*--profile standard",
    "study": r"(\.venv/bin/)?(firenb study|papermill)",
    "make": r"make ",
    "install": r"pip install ",
    "small device": r"python3 -m venv small|small/bin/",
}


def commands(kind, pages=PAGES):
    """The lines of that kind, without comments, in their order. `None` gives the lines of no kind."""
    lines = dict.fromkeys(line.partition(" #")[0].strip() for each in blocks("sh", pages) for line in each.splitlines())
    return [line for line in lines if kind == next((name for name in KINDS if re.match(KINDS[name], line)), None)]
