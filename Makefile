# Needs only Python 3.11+ and make: uv is installed into .tools, and all else into .venv.
PYTHON ?= python3
UV := .tools/bin/uv
BIN := .venv/bin
PARALLEL := --numprocesses=auto --dist=worksteal
FUZZERS := fuzz-streams fuzz-traces fuzz-journals fuzz-partial
FUZZ_SECONDS ?= 600
export UV_PYTHON_DOWNLOADS := never

.PHONY: mutants fuzz $(FUZZERS) test-lowest test-install bench bench-wide demo test test-all test-live test-deep check format diagrams docs

demo: | $(UV)
	$(UV) sync --quiet --frozen --no-dev --inexact --python $(PYTHON)
	$(BIN)/covo-fsm demo $(ARGS)

# Many tests start a new Python, which would else compile all that it imports each time.
test test-all test-live test-deep test-lowest: export PYTHONDONTWRITEBYTECODE :=

test: .venv/.synced
	$(BIN)/pytest $(PARALLEL) $(ARGS)

# The same with more examples, and the tests marked `deep`: whole searches, sweeps and long waits.
test-all: .venv/.synced
	$(BIN)/pytest $(PARALLEL) --hypothesis-profile=full -m 'not live' $(ARGS)

test-live: .venv/.synced tests/live/node_modules/.package-lock.json
	$(BIN)/pytest --hypothesis-profile=full -m live tests/live $(ARGS)

test-deep: .venv/.synced
	$(BIN)/pytest $(PARALLEL) --hypothesis-profile=deep --timeout=0 \
		-m '(hypothesis or deep) and not live' $(ARGS)

test-lowest: | $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON) .lowest
	$(UV) pip install --quiet --python .lowest --resolution lowest-direct --all-extras \
		-r pyproject.toml --group dev -e .
	.lowest/bin/pytest $(PARALLEL) --hypothesis-profile=full -m 'not live' $(ARGS)

test-install: | $(UV)
	tests/install.sh $(UV) $(PYTHON)

# Each takes FUZZ_SECONDS; -j4 runs them side by side. An input that fails is left in .fuzz.
fuzz: $(FUZZERS)

$(FUZZERS): fuzz-%: .venv/.synced .fuzz/.gitignore
	PYTHONPATH=.fuzz/tools $(BIN)/python -m tests.fuzz $* .fuzz -max_total_time=$(FUZZ_SECONDS) -seed=1 $(ARGS)

.fuzz/.gitignore: | .venv/.synced
	$(UV) pip install --quiet --python .venv --target .fuzz/tools "atheris>=3"
	@echo '*' > $@

check: .venv/.synced
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(MAKE) --no-print-directory diagrams ARGS=--check

# The peers have an environment of their own. This takes about ten minutes.
bench: | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .bench
	$(UV) pip install --quiet --python .bench -e . matplotlib -r tests/benchmarks/peers.txt
	.bench/bin/python tests/benchmarks/run.py --json .bench/results.json $(ARGS)
	.bench/bin/python tests/benchmarks/report.py .bench/results.json .bench/performance.png

bench-wide: .venv/.synced
	$(BIN)/python tests/benchmarks/wide.py $(ARGS)

# Mutation testing of HEAD, on a seeded sample: about a second a mutant. The first run makes them all.
SAMPLE ?= 800
SEED ?= 1
MUTMUT := nice -n 10 ../$(UV) run --quiet --project .. --no-sync --with mutmut==3.10.0 mutmut
DRAW := import random, sys; names = sorted(line.split(":")[0].strip() for line in sys.stdin); \
	random.Random($(SEED)).shuffle(names); print(*names[:$(SAMPLE)])
mutants: .venv/.synced
	rm -rf .mutants && mkdir .mutants && git archive HEAD | tar -x -C .mutants
	cd .mutants && $(MUTMUT) run --max-children 1 '*.x_is_async__mutmut_1'
	cd .mutants && $(MUTMUT) run --max-children 1 \
		$$($(MUTMUT) results --all true | ../$(BIN)/python -c '$(DRAW)')

format: .venv/.synced
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

diagrams: .venv/.synced
	$(BIN)/covo-fsm diagram --agent examples/shop.py:agent --inject README.md $(ARGS)
	$(BIN)/covo-fsm diagram --inject docs/machine.md --view full $(ARGS)
	for view in compact full; do for suffix in mmd dot svg; do \
		$(BIN)/covo-fsm diagram --view $$view --output diagrams/$$view.$$suffix $(ARGS) || exit; \
	done; done

# The site, in build/site. A broken link or anchor fails it.
docs: .venv/.synced
	$(UV) sync --quiet --frozen --inexact --all-extras --group docs --python $(PYTHON)
	$(BIN)/python -m tests.manual.stage
	$(BIN)/python -m zensical build --strict --clean --config-file build/mkdocs.yml

# Puppeteer is to use the system's Chromium, not download its own.
tests/live/node_modules/.package-lock.json: tests/live/package-lock.json
	npm ci --prefix tests/live --ignore-scripts --no-audit --no-fund

.venv/.synced: pyproject.toml uv.lock | $(UV)
	$(UV) sync --quiet --frozen --all-extras --python $(PYTHON)
	@touch $@

# Debian's Python can make an environment without python3-venv, but cannot put pip in it.
$(UV):
	$(PYTHON) -m venv .tools || $(PYTHON) -m venv --without-pip .tools
	.tools/bin/python -m pip install --quiet --disable-pip-version-check uv || \
		$(PYTHON) -m pip --python .tools/bin/python install --quiet uv
