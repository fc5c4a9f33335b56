"""Fails unless firenb/ is exactly what the notebooks export. Exporting afresh also finds orphaned modules."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def modules(root):
    return {file.relative_to(root): file.read_bytes() for file in (root / "firenb").rglob("*.py")}


with tempfile.TemporaryDirectory() as folder:
    fresh = Path(folder)
    shutil.copytree(ROOT / "nbs", fresh / "nbs")
    (fresh / "firenb").mkdir()
    for name in ("pyproject.toml", "firenb/__init__.py"):
        shutil.copy(ROOT / name, fresh / name)
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=fresh, check=True)
    stale = sorted({str(path) for path, _ in modules(ROOT).items() ^ modules(fresh).items()})

if stale:
    sys.exit(f"Out of step with nbs/: {', '.join(stale)}. Run `make export`, and delete modules with no notebook.")
print("firenb/ is in step with nbs/")
