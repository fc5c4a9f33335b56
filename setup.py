"""A build step; pyproject.toml describes the package."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithStudy(build_py):
    """Adds the study notebooks and corpus lists, so that they work outside a checkout."""

    def run(self) -> None:
        super().run()
        for file in [*Path("nbs/study").glob("*.ipynb"), *Path("data").glob("*.csv")]:
            target = Path(self.build_lib, "firenb", "bundled", file)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)


setup(cmdclass={"build_py": BuildWithStudy})
