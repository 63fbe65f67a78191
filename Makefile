PYTHON ?= python3
VENV ?= .venv
PROCESSES ?= 2
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
PINS := pyproject.toml constraints.txt
# Tests and benchmarks start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
# The tests that need no server or driver.
CORE := tests/batcher --ignore=tests/batcher/with_libraries tests/channels tests/process/core \
	tests/storage/test_batcher_on_disk.py tests/batched/test_kinds.py tests/batched/test_load.py
# The tests that lean most on forebay's dependencies.
ON_DEPENDENCIES := $(filter-out %/test_opensearch.py,$(wildcard tests/sinks/test_*.py)) \
	$(addprefix tests/sinks/sql/test_,faults.py mysql.py mysql_login.py postgres.py) \
	$(addprefix tests/cli/test_,dead.py docs.py lines.py mistakes.py pipe.py pipe_files.py spool.py top.py) \
	$(addprefix tests/sources/test_,kafka.py nats.py redis.py) \
	$(addprefix tests/integrations/test_,otel.py prometheus.py) \
	tests/orm tests/recognition tests/rows tests/values

.PHONY: demo test test-slow test-core test-mysql test-oldest lint docs site bench heavy pins

demo: $(VENV)/.base
	rm -rf build/demo && mkdir -p build/demo
	$(BIN)/forebay pipe examples/sample.jsonl sqlite:///build/demo/events.db --table events \
		--dir build/demo/spool; test $$? -eq 3  # 3: finished, with a dead letter
	$(BIN)/forebay dead list build/demo/spool

test: $(VENV)/.group-test
	$(BIN)/pytest --quiet --numprocesses 6 --dist loadfile -m "not slow"

test-slow: $(VENV)/.group-test
	$(BIN)/pytest --quiet --numprocesses 3 --dist loadfile -m slow

test-core: $(VENV)/.core
	$(BIN)/pytest --quiet --numprocesses $(PROCESSES) --dist loadfile -m "not slow" $(CORE)

# MariaDB's tests again, on Oracle's MySQL.
test-mysql: $(VENV)/.group-test .tools/mysql
	$(BIN)/pytest --quiet --mysql -m "not slow"

# The oldest releases hide the pinned ones. platformdirs' pytest plugin is only in the pinned one.
test-oldest: $(VENV)/.group-test $(VENV)/.oldest
	PYTHONPATH=$(abspath $(VENV))/oldest $(BIN)/pytest --quiet --numprocesses 4 --dist loadfile -m "not slow" \
		-p no:platformdirs $(ON_DEPENDENCIES)

lint: $(VENV)/.group-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYRIGHT_PYTHON_IGNORE_WARNINGS=1 $(BIN)/pyright --pythonpath $(BIN)/python tests/batched/typed.py
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.base
	$(BIN)/python scripts/update_docs.py
	$(BIN)/python scripts/draw_top.py

# Any warning fails it, such as a broken link or anchor. A cached page would not be checked again.
site: $(VENV)/.group-site
	rm -rf build/site
	$(BIN)/python -m sphinx --quiet --fail-on-warning --conf-dir docs/site . build/site

bench: $(VENV)/.group-bench
	$(BIN)/python -m benchmarks $(TOPICS)

# ClickHouse and uWSGI, for the tests that `make test` otherwise skips.
heavy: $(VENV)/.group-heavy-test

pins:
	rm -rf build/pins && $(PYTHON) -m venv build/pins && build/pins/bin/pip install --quiet 'pip>=25.1'
	build/pins/bin/pip install --quiet -e '.[all]' $(addprefix --group ,test heavy-test lint site bench)
	build/pins/bin/pip freeze --exclude-editable > constraints.txt

# conda-forge builds it only for x86-64. The sysroot holds the C library for an emulator.
.tools/mysql:
	CONDA_OVERRIDE_GLIBC=2.28 micromamba create -qy -p $(CURDIR)/$@ -c conda-forge --platform linux-64 \
		mysql-server=8.4 sysroot_linux-64=2.28

# By its URL, which leaves out its dependency on another Java. Debian's runs it.
.tools/opensearch:
	micromamba create -qy -p $(CURDIR)/$@ "$$(micromamba search -c conda-forge opensearch=2.19.1 --json | \
		$(PYTHON) -c 'import json, sys; print(json.load(sys.stdin)["result"]["pkgs"][0]["url"])')"

$(VENV)/.base: $(PINS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'pip>=25.1'
	$(INSTALL) -e .
	touch $@

$(VENV)/.core: $(VENV)/.base
	$(INSTALL) --group core-test
	touch $@

$(VENV)/.oldest: $(VENV)/.base scripts/oldest_requirements.py
	$(BIN)/python scripts/oldest_requirements.py > $(VENV)/oldest.txt
	rm -rf $(VENV)/oldest
	$(BIN)/pip install --quiet --no-compile --no-warn-conflicts --target $(VENV)/oldest -r $(VENV)/oldest.txt
	touch $@

$(VENV)/.group-%: $(VENV)/.base
	$(INSTALL) -e '.[all]' --group $*
	touch $@
