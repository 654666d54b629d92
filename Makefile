# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check
INSTALL := $(BIN)/python $(PIP_INSTALL) -c constraints.txt torch==2.13.0
PYTEST := $(BIN)/python -m pytest
PARALLEL := -n auto --maxprocesses 8 --dist worksteal
STANDIN := tests/cuda-standin/run
QUICK := -m 'not slow'
# Ray gets a network with nothing but loopback in it.
NO_NETWORK ?= unshare --net --map-root-user sh -c 'ip link set lo up && exec "$$@"' sh

NEWEST_TORCH ?= 2.16.0
# Those that the stand-in can run, beside the newest and the pinned one. The first has the oldest graphs.
OTHER_TORCHES := 2.11.0 2.12.1 2.14.1 2.15.0
# The remaining versions of Python and of torch, in pairs.
PAIRS := 3.12-2.8 3.13-2.9 3.14-2.10

# The tests start hundreds of processes, which would each compile the package again.
unexport PYTHONDONTWRITEBYTECODE

# What the tests need beside torch and NumPy.
TEST_PACKAGES := -c constraints.txt anyio cloudpickle hypothesis msgspec pytest pytest-timeout pytest-xdist rich xxhash
# openpi's client asks for NumPy 1, though it works with 2. So what it imports is installed apart.
OPENPI_CLIENT := $(PIP_INSTALL) -c constraints.txt --no-deps openpi-client
# The machine that `gpu-wheels` are for.
GPU_PYTHON ?= 3.12
GPU_ARCH ?= x86_64

.PHONY: demo test test-slow test-cuda test-cuda-long test-ray test-install test-release
.PHONY: test-torch-2.7 test-oldest-engine test-torch-newest test-free-threaded test-lerobot
.PHONY: lint bench gpu-wheels gpu-report

demo: .venv/base
	$(BIN)/prefetch demo

# Where a recipe has TESTS, it gives pytest further arguments.
test: .venv/dev
	$(PYTEST) $(PARALLEL) $(QUICK) $(TESTS)

test-slow: .venv/dev .venv/vision
	$(PYTEST) $(PARALLEL) -m slow $(TESTS)

# On a GPU where there is one; else on the stand-in runtime, with each test under some schedules.
test-cuda: .venv/dev
	if $(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then \
		$(PYTEST) $(PARALLEL) --only cuda $(TESTS); \
	else \
		$(STANDIN) --gpus 2 -- $(PYTEST) $(PARALLEL) --only cuda $(TESTS); \
	fi

# Every schedule, on each torch that has graphs.
test-cuda-long: .venv/dev
	for torch in $(sort $(OTHER_TORCHES) 2.13.0 $(NEWEST_TORCH)); do \
		SCHEDULES=20 $(STANDIN) --torch $$torch --gpus 2 -- $(PYTEST) $(PARALLEL) --only cuda $(TESTS) || exit; \
	done

# The second run is for the replicas' choice of a GPU. Its torch is fetched while there is a network.
test-ray: .venv/dev
	$(NO_NETWORK) $(PYTEST) --only ray -m 'not cuda and not slow' $(TESTS)
	$(STANDIN) --gpus 2 -- $(BIN)/python -c ''
	$(NO_NETWORK) $(STANDIN) --gpus 2 -- $(PYTEST) --only ray -m cuda

test-install: .venv/dev
	$(PYTEST) --only install $(QUICK) tests/product/test_install.py

# All that there is: every test on the pinned, the oldest and the newest torch, and the quick ones on the rest.
test-release: lint test test-slow test-ray test-install
	$(NO_NETWORK) $(PYTEST) --only ray -m slow
	$(PYTEST) --only install -m slow tests/product/test_install.py
	$(MAKE) test-torch-newest test-torch-2.7 test-free-threaded test-lerobot test-cuda-long $(PAIRS:%=test-pair-%)
	$(MAKE) $(OTHER_TORCHES:%=test-torch-%) TESTS="$(QUICK)"

test-torch-newest: test-torch-$(NEWEST_TORCH)

# With no GPU, the stand-in lets PyPI's torch run on the CPU without gigabytes of CUDA.
test-torch-%: .venv/dev .venv/vision
	$(STANDIN) --torch $* --gpus 0 -- $(PYTEST) $(PARALLEL) $(TESTS)

# The examples, Ray and the real architectures need packages that have no such build.
# With its default warnings, `pytest.warns` would not see those of the library's threads.
test-free-threaded: TESTS ?= tests/logic tests/behaviour tests/processes tests/serving
test-free-threaded: .venv/free-threaded/made
	PYTHON_CONTEXT_AWARE_WARNINGS=0 $(STANDIN) --torch $(NEWEST_TORCH) --gpus 0 -- \
		.venv/free-threaded/bin/python -m pytest $(PARALLEL) $(TESTS)

# The oldest torch. This, the pairs and LeRobot need micromamba, whose torch compiles only with that prefix.
test-torch-2.7: .venv/torch-2.7/ready
	CONDA_PREFIX=$(CURDIR)/.venv/conda .venv/torch-2.7/bin/python -m pytest $(PARALLEL) $(TESTS)

# The part of that which every change must pass.
test-oldest-engine: TESTS = $(QUICK) tests/engine tests/product/test_docs.py
test-oldest-engine: test-torch-2.7

$(PAIRS:%=test-pair-%): test-pair-%: .venv/pair-%/made
	CONDA_PREFIX=$(CURDIR)/$(<D) $(<D)/bin/python -m pytest $(PARALLEL) $(QUICK) $(TESTS)

test-lerobot: .venv/lerobot/ready
	.venv/lerobot/bin/python -m pytest --only lerobot tests/robots

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/bench .venv/vision
	$(BIN)/python benchmarks/run.py

gpu-wheels:
	$(PYTHON) -m pip download --quiet --disable-pip-version-check --dest build/wheels --only-binary :all: \
		--python-version $(GPU_PYTHON) $(foreach glibc,2014 _2_28,--platform manylinux$(glibc)_$(GPU_ARCH)) $(TEST_PACKAGES)

# With the machine's own torch and no network. It changes nothing outside build/.
gpu-report:
	@test -d build/wheels || { echo 'build/wheels is missing: run `make gpu-wheels` where there is a network'; exit 2; }
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --no-index --find-links build/wheels \
		--no-warn-conflicts --upgrade --target build/site $(TEST_PACKAGES)
	PYTHONPATH="$(CURDIR):$(CURDIR)/build/site$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) benchmarks/run.py --gpu-report

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e .
	touch $@

# Apart, since its operators don't load beside torch's CPU build, and transformers would import it.
.venv/vision: constraints.txt | $(BIN)/python
	$(BIN)/python $(PIP_INSTALL) -c constraints.txt --no-deps --upgrade --target $@ torchvision
	touch $@

.venv/dev .venv/bench: .venv/%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e '.[$*]'
	$(BIN)/python $(OPENPI_CLIENT)
	touch $@

.venv/free-threaded/made: constraints.txt | $(BIN)/python
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge python-freethreading=3.14 pip
	$(@D)/bin/python $(PIP_INSTALL) $(TEST_PACKAGES) prometheus-client starlette trio trustme uvicorn \
		filelock fsspec jinja2 networkx numpy sympy typing-extensions msgpack websockets
	$(@D)/bin/python $(OPENPI_CLIENT)
	touch $@

.venv/pair-%/made: constraints.txt | $(BIN)/python
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge pip \
		python=$(subst -, pytorch-cpu=,$*)
	$(@D)/bin/python $(PIP_INSTALL) $(TEST_PACKAGES) msgpack pillow prometheus-client trio trustme websockets
	$(@D)/bin/python $(OPENPI_CLIENT)
	$(@D)/bin/python $(PIP_INSTALL) 'torch==$(lastword $(subst -, ,$*)).*' tensordict==0.11.0
	touch $@

# PyPI's torch 2.7 brings gigabytes of CUDA. LeRobot's requirements clash with the other tests'.
.venv/conda: | $(BIN)/python
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge \
		python=3.11 pytorch-cpu=2.7.1 'torchvision=0.22=cpu*'

.venv/torch-2.7/ready: PACKAGES = -c $(@D)/pins -e '.[dev]' stable-baselines3==2.7.1 tensordict==0.9.1
.venv/lerobot/ready: PACKAGES = -e '.[lerobot]' lerobot==0.4.4 hypothesis pytest pytest-timeout
.venv/%/ready: pyproject.toml constraints.txt | .venv/conda
	.venv/conda/bin/python -m venv --system-site-packages $(@D)
	grep -Ev '^(gymnasium|stable-baselines3|tensordict|torchvision)=' constraints.txt > $(@D)/pins
	$(@D)/bin/python $(PIP_INSTALL) torch==2.7.1 $(PACKAGES)
	$(@D)/bin/python $(OPENPI_CLIENT)
	touch $@
