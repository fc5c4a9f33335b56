import re
import shlex
import shutil

import pytest
from conftest import ROOT, run_firenb, write_video
from PIL import Image

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "data/README.md", ROOT / "reports/README.md"]
TEXT = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)


@pytest.fixture
def users_folder(tmp_path, monkeypatch, pixels, corpus):
    """The files that the examples mention."""
    monkeypatch.chdir(tmp_path)
    for name in ("yard.jpg", "cameras/a.jpg", "archive/2026/a.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(name)
    write_video("clip.mp4", [pixels] * 40)
    (config,) = re.findall(r"```toml\n(.*?)```", TEXT, re.DOTALL)
    (tmp_path / "cameras.toml").write_text(config)
    for split in ("train", "val"):
        shutil.copytree(corpus.folder / "boxes/val", f"mine/{split}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / link).exists(), link


@pytest.mark.slow
@pytest.mark.parametrize("number", range(TEXT.count("```python")))
def test_python_examples_run(number, users_folder):
    exec(re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL)[number], names := {})
    assert names["change"].event == "alarm" if "alarms" in names else names["detect"]("yard.jpg").width == 240


@pytest.mark.parametrize(
    "command", sorted(set(re.findall(r"^firenb ((?:detect|export|watch) .*)", TEXT, re.MULTILINE)))
)
def test_commands_run(command, users_folder):
    ran = run_firenb(*shlex.split(command, comments=True))
    assert (ran.returncode, ran.stderr) == (0, "")


@pytest.mark.slow
def test_the_commands_for_your_own_data_run_in_turn(users_folder):
    shutil.rmtree("mine/val")
    for command in re.findall(r"^firenb (.*)", (ROOT / "docs/own-data.md").read_text(encoding="utf-8"), re.MULTILINE):
        ran = run_firenb(*shlex.split(command))
        assert ran.returncode == 0, ran.stderr
    assert "boxes/mAP" in ran.stdout
