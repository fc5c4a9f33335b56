"""Packages firenb from settings.ini."""

import shutil
from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

parser = ConfigParser()
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]


class BuildWithStudy(build_py):
    """Adds the study notebooks and corpus lists, so that they work outside a checkout."""

    def run(self) -> None:
        super().run()
        for file in [*Path("nbs/study").glob("*.ipynb"), *Path("data").glob("*.csv")]:
            target = Path(self.build_lib, "firenb", "bundled", file)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)


setup(
    name=settings["lib_name"],
    version=settings["version"],
    description=settings["description"],
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    author=settings["author"],
    license="Apache-2.0",
    python_requires=f">={settings['min_python']}",
    packages=find_packages(include=["firenb", "firenb.*"]),
    package_data={"firenb": ["py.typed", "weights/*"]},
    include_package_data=False,
    install_requires=settings["requirements"].split(),
    extras_require={extra: settings[f"{extra}_requirements"].split() for extra in ("study", "cluster", "dev")},
    entry_points={"console_scripts": ["firenb=firenb.cli:app"]},
    cmdclass={"build_py": BuildWithStudy},
)
