# Every target sets up .venv first, if it has to.
PYTHON ?= python3
PROFILE ?= demo
export PATH := $(CURDIR)/.venv/bin:$(PATH)
BIN := .venv/bin
READY := .venv/.installed
SITE := import sysconfig; print(sysconfig.get_path("purelib"))

.PHONY: study redraw peers lab docs export refresh lint test test-slow

study: $(READY)
	$(BIN)/firenb study --profile $(PROFILE)

redraw: $(READY)
	$(BIN)/firenb study --redraw

# Other people's runtimes, for benchmarks only.
peers: .peers/.installed

lab: $(READY)
	$(BIN)/jupyter lab nbs/index.ipynb --ServerApp.root_dir=. \
		--LabApp.news_url=None --LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate

# The notebooks as a site, in _docs/. Quarto links jQuery for any table, which would tell its host of each visit.
docs: $(READY) .quarto-env/.installed
	micromamba run --prefix $(CURDIR)/.quarto-env $(CURDIR)/$(BIN)/nbdev-docs --n-workers 2
	find _docs -name '*.html' -exec perl -ni -e 'print unless /^<script.*(cdn.jsdelivr|define\(.jquery)/' {} +

# After editing a notebook: tidy it, and write the package from it.
export: $(READY)
	$(BIN)/ruff format --quiet
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

# Run the notebooks, or those in NOTEBOOKS, and store their outputs.
refresh: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python tests/run_notebooks.py --store $(NOTEBOOKS)

lint: $(READY)
	$(BIN)/python tests/check_export.py
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

test: lint
	OMP_NUM_THREADS=1 $(BIN)/python tests/run_notebooks.py
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# The long suites share two cores. The others wait on cameras, browsers and clusters, so they get the machine to themselves.
LONG := $(addprefix tests/test_,study.py install.py docs.py peers.py)
test-slow: $(READY) peers .tools/.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slow --numprocesses 2 --dist loadfile --no-loadscope-reorder $(LONG)
	$(BIN)/pytest -m slow $(addprefix --ignore=,$(LONG))

$(READY): pyproject.toml setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[study,dev]'
	touch $@

# The peers see .venv's packages, and so run on the very same torch and ONNX Runtime. .venv does not see theirs.
.peers/.installed: requirements-peers.txt $(READY)
	test -x .peers/bin/python || $(BIN)/python -m venv .peers
	$(BIN)/python -c '$(SITE)' > "$$(.peers/bin/python -c '$(SITE)')/shared.pth"
	.peers/bin/python -m pip install --quiet --requirement $<
	touch $@

# An RTSP server, an MQTT broker and a browser with H.264, for the slow tests.
.tools/.installed:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools --channel conda-forge mediamtx mosquitto firefox geckodriver ffmpeg gtk3 alsa-lib
	touch $@

.quarto-env/.installed:
	micromamba create --yes --quiet --prefix $(CURDIR)/.quarto-env --channel conda-forge quarto
	touch $@
