PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BENCH := .venv-bench
LOWEST := .venv-lowest
export ORT_DISABLE_TELEMETRY ?= 1

.PHONY: demo test test-all test-exports test-lowest lint fuzz bench bench-runtime bench-scaling bench-promotion \
	bench-float16 bench-weights bench-decoders bench-diff \
	bench-opsets bench-sizes bench-training bench-recipes bench-verification bench-backends bench-portability docs samples clean

demo: $(VENV)/installed
	$(BIN)/tracefold optimize sample_models/shared_bias.onnx --train -o build/demo/shared_bias.onnx

# Tests start the command hundreds of times, and PYTHONDONTWRITEBYTECODE would have each compile it anew.
test: $(VENV)/installed-dev
	$(BIN)/python -m compileall -q optimizer cli
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

# Adds every operator test of the onnx package, and many more random graphs.
test-all: $(VENV)/installed-dev
	$(BIN)/python -m pytest -n auto --maxprocesses 4 -m ''

# Exports twelve model families with PyTorch, and checks folding and gradients against them.
test-exports: $(BENCH)/installed
	$(BENCH)/bin/python -m pytest tests/exports/test_families.py tests/exports/test_openvino.py tests/exports/test_ties.py \
		tests/exports/test_peft.py

# Runs the tests with each dependency at the lowest version that pyproject.toml allows.
test-lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python -c "import re, tomllib; \
		project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
		wanted = project['dependencies'] + project['optional-dependencies']['data']; \
		print(*(re.sub(r'>=([^,]*).*', r'==\1', entry) for entry in wanted), sep='\n')" > $(LOWEST)/lowest.txt
	$(LOWEST)/bin/python -m pip install --quiet --constraint $(LOWEST)/lowest.txt --editable '.[test]'
	$(LOWEST)/bin/python -m pytest -n auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

fuzz: $(VENV)/installed-dev
	$(BIN)/python -m pip install --quiet atheris
	mkdir -p build
	$(BIN)/python tests/tables/wire_fuzz.py -max_total_time=120 -timeout=10 -artifact_prefix=build/

bench: build/corpus/complete build/families/complete
	$(BENCH)/bin/python benchmarks/peers.py build/corpus
	$(BENCH)/bin/python benchmarks/cleanup.py build/families

bench-sizes bench-portability: bench-%: build/corpus/complete build/families/complete
	$(BENCH)/bin/python benchmarks/$*.py build/corpus build/families

bench-float16 bench-runtime bench-promotion bench-training bench-recipes bench-backends bench-weights bench-diff: bench-%: build/corpus/complete
	$(BENCH)/bin/python benchmarks/$*.py build/corpus

bench-decoders: build/corpus/complete build/decoders/smollm2.onnx
	$(BENCH)/bin/python benchmarks/decoders.py build/decoders build/corpus

bench-opsets: build/families/complete
	$(BENCH)/bin/python benchmarks/opsets.py build/families

bench-scaling: $(VENV)/installed
	$(BIN)/python benchmarks/scaling.py

bench-verification: $(VENV)/installed
	$(BIN)/python benchmarks/verification.py

docs: $(VENV)/installed
	$(BIN)/python docs/generate.py

samples: $(VENV)/installed
	$(BIN)/python sample_models/build.py

clean:
	rm -rf build dist $(VENV) $(BENCH) $(LOWEST)

build/corpus/complete: | $(BENCH)/installed
	$(BENCH)/bin/python benchmarks/corpus.py build/corpus
	touch $@

build/decoders/smollm2.onnx: | $(BENCH)/installed
	$(BENCH)/bin/python benchmarks/decoder_exports.py build/decoders smollm2

build/families/complete: | $(BENCH)/installed
	$(BENCH)/bin/python benchmarks/exports.py build/families
	touch $@

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --editable '.[test,lint]'
	touch $@

$(BENCH)/installed: pyproject.toml
	$(PYTHON) -m venv $(BENCH)
	$(BENCH)/bin/python -m pip install --quiet --editable '.[test,bench]'
	touch $@
