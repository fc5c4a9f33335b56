"""Runs the notebooks, and fails unless each still gives the outputs that it stores. `--store` stores the new ones.

Numbers and figures are compared with a tolerance, since processors round differently. A cell tagged `varies`, such as a
timing or the score of a live training, need only give the same kinds of output.
"""

import argparse
import base64
import contextlib
import difflib
import io
import math
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image, ImageOps

NOTEBOOKS = Path(__file__).parents[1] / "nbs"
KINDS = ("image/png", "image/jpeg", "text/html", "text/markdown", "text/plain")  # in the order of a viewer's choice
DECIMAL = re.compile(r"(-?\d+\.\d*(?:e[-+]?\d+)?)")
EMBEDDED = re.compile(r"data:image/\w+;base64,([\w+/=]+)")


def same_number(stored, fresh):
    """Within 0.02, 2%, or one in the last digit shown."""
    last_digit = 10.0 ** -max(len(each.partition(".")[2]) for each in (stored, fresh))
    return math.isclose(float(stored), float(fresh), rel_tol=0.02, abs_tol=max(0.02, 1.01 * last_digit))


def same_text(stored, fresh):
    """Words and whole numbers are equal, and decimals are close."""
    old, new = (DECIMAL.split(re.sub(r" at 0x[0-9a-f]+", "", text)) for text in (stored, fresh))
    old_words, new_words = (["".join(part.split()) for part in parts[::2]] for parts in (old, new))
    return old_words == new_words and all(map(same_number, old[1::2], new[1::2], strict=True))


def same_picture(stored, fresh):
    """Inside their white margins they have about one shape, and no patch of a 32×32 grid differs much."""
    images = (Image.open(io.BytesIO(base64.b64decode(data))).convert("RGB") for data in (stored, fresh))
    old, new = (image.crop(ImageOps.invert(image).getbbox()) for image in images)
    patches = np.array([image.resize((32, 32), Image.Resampling.BILINEAR) for image in (old, new)], int)
    same_shape = math.isclose(old.width / old.height, new.width / new.height, rel_tol=0.05)
    return same_shape and np.ptp(patches, axis=0).max() <= 32


def shown(outputs):
    """What a reader sees of a cell's outputs: pairs of a kind and its content, sorted by kind."""
    pairs = [("printed", "".join("".join(output["text"]) for output in outputs if "text" in output))]
    for data in (output["data"] for output in outputs if "data" in output):
        kind = next(kind for kind in KINDS if kind in data)
        content = "".join(data[kind])
        pairs += [(kind, EMBEDDED.sub("", content)), *(("image/html", each) for each in EMBEDDED.findall(content))]
    return sorted((pair for pair in pairs if pair[1]), key=lambda pair: pair[0])


def difference(stored, fresh, varies=False):
    """How a cell's fresh outputs differ from its stored ones, if they do."""
    old, new = shown(stored), shown(fresh)
    if (old_kinds := [kind for kind, _ in old]) != (new_kinds := [kind for kind, _ in new]):
        return f"stores {old_kinds}, and gives {new_kinds}"
    if varies:
        return None
    for (kind, before), (_, after) in zip(old, new, strict=True):
        if kind.startswith("image/") and not same_picture(before, after):
            return "gives another picture"
        if not kind.startswith("image/") and not same_text(before, after):
            changes = difflib.unified_diff(before.splitlines(), after.splitlines(), "stored", "fresh", n=0, lineterm="")
            return "gives other text:\n" + "\n".join(list(changes)[:12])
    return None


def worth_storing(output):
    """Warnings and progress bars are not, and a widget shows nothing without its kernel."""
    return output.get("name") != "stderr" and "application/vnd.jupyter.widget-view+json" not in output.get("data", {})


def run(path, store=False):
    """Run one notebook, and say what is wrong with it."""
    from execnb.shell import CaptureShell
    from fastcore.nbio import read_nb, write_nb
    from nbdev.clean import clean_nb

    notebook, problems = read_nb(path), []
    with contextlib.chdir(path.parent), mock.patch.dict(os.environ), contextlib.ExitStack() as stack:
        stack.callback(sys.modules.update, __main__=sys.modules["__main__"])  # IPython replaces it
        shell = stack.enter_context(contextlib.closing(CaptureShell(path, mpl_format="png", timeout=600)))
        for number, cell in enumerate(notebook.cells, 1):
            if cell.cell_type != "code" or "#| notest" in cell.source:
                continue
            fresh = list(filter(worth_storing, shell.run(cell.source)))
            if shell.exc:
                return [f"{path}, cell {number}, failed:\n{cell.source}\n{shell.prettytb()}"]
            if store:
                cell.outputs = fresh
            elif how := difference(cell.outputs, fresh, "varies" in cell.metadata.get("tags", ())):
                problems.append(f"{path}, cell {number}, is stale: it {how}")
    if store:
        clean_nb(notebook, allowed_cell_metadata_keys=["tags"], allowed_out_metadata_keys=["image/png"])
        write_nb(notebook, path)
    return problems


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, help="by default all, except in folders with a .notest")
    parser.add_argument("--store", action="store_true")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    paths = [path.resolve() for path in options.notebooks] or [
        path
        for path in sorted(NOTEBOOKS.resolve().rglob("*.ipynb"))
        if ".ipynb_checkpoints" not in path.parts and not path.with_name(".notest").exists()
    ]
    failed = 0
    with ProcessPoolExecutor(options.workers) as pool:
        for problems in pool.map(run, paths, [options.store] * len(paths)):
            failed += bool(problems)
            for problem in problems:
                print(problem, flush=True)
    if failed:
        sys.exit(f"{failed} of {len(paths)} notebooks failed or are stale. `make refresh` stores new outputs.")
    print(f"{len(paths)} notebooks ran, and their stored outputs are current")
