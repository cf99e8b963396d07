PYTHON ?= python3
VENV ?= .venv
CELLS ?= .venv-cells
BIN = $(abspath $(VENV))/bin
INSTALL = "$(BIN)/pip" install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: demo test test-cells peer

demo: $(VENV)/.installed
	@"$(BIN)/autoseg" demo

# mypy reads an installed copy, since the stage folders are subpackages only there. That checks the packaging too.
test: $(VENV)/.installed-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	rm -rf build
	$(INSTALL) --no-deps --target build/installed .
	cd build/installed && "$(BIN)/mypy" --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p autoseg
	OMP_NUM_THREADS=1 "$(BIN)/pytest" -q --numprocesses 2

# torchvision needs another build of torch than the pinned one, so the classifiers are tested apart.
test-cells: $(CELLS)/.installed
	"$(CELLS)/bin/pytest" -q tests/cells

$(CELLS)/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv "$(CELLS)"
	grep -v '^torch==' constraints.txt > "$(CELLS)/constraints.txt"
	"$(CELLS)/bin/pip" install --quiet --disable-pip-version-check --no-compile -c "$(CELLS)/constraints.txt" \
		torch==2.14.1 torchvision==0.29.1 pytest -e '.[cells]'
	@touch $@

$(VENV)/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -e .
	@touch $@

# nnU-Net's networks are the reference for ours. Their U-Nets need torch alone.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) -e '.[dev]'
	$(INSTALL) --no-deps dynamic-network-architectures
	@touch $@

# nnU-Net itself, for the benchmarks and the tests that compare with it. Its own requirements would pull in torchvision and another torch.
peer:
	$(PYTHON) -m venv .peer
	.peer/bin/pip install --quiet -c constraints.txt torch acvl-utils batchgenerators batchgeneratorsv2 blosc2 einops \
		graphviz imagecodecs matplotlib nibabel pandas requests scikit-image scikit-learn seaborn SimpleITK tqdm yacs
	.peer/bin/pip install --quiet -c constraints.txt --no-deps nnunetv2==2.8.1 dynamic-network-architectures 'timm<1.0.23'
