# The entry point for all tasks. `make help` lists the targets.

# Take each user-supplied value literally, so that Make does not expand a `$` in it. Recipes read
# the values from the environment, so the shell does not interpret spaces or quotes either.
COMMAND_LINE_NAMES := $(foreach name,$(.VARIABLES),$(if $(filter command,$(origin $(name))),$(name)))
$(foreach name,$(COMMAND_LINE_NAMES) PYTHON VENV CLUSTER_VENV IMAGES FLAVOURS, \
	$(if $(value $(name)),$(eval override export $(name) := $$(value $(name)))))

export PYTHON ?= $(shell command -v "python$$(cat .python-version)" || echo python3)
export VENV ?= .venv
SPACE := $(subst ,, )
VENV_TARGET := $(subst $(SPACE),\ ,$(VENV))
BIN = "$$VENV"/bin
INSTALL = $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
PINS := pyproject.toml constraints.txt

format_option = $(if $(value $(1)),--$(2) "$$$(1)")
AUGMENT = $(BIN)/udgraft augment $(call format_option,LANGS,langs) \
	$(call format_option,MODEL,teacher) $(call format_option,DATA,data) \
	$(call format_option,OUT,out) $(call format_option,METHOD,method) \
	$(call format_option,SENTENCES,sentences) $(call format_option,RANKS,ranks) \
	$(call format_option,RECIPE,recipe)

.PHONY: help augment parser experiment data test test-gpu lint reference bench bench-accuracy setup languages

help:
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-17s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)
	@echo
	@echo 'augment and parser also take DATA, OUT, MODEL, METHOD, SENTENCES, RANKS and RECIPE.'
	@echo 'experiment also takes LANGS, DATA, OUT and MODEL, and data takes DATA and RECIPE.'

augment: languages setup ## LANGS=br,tl,yo: generate a synthetic treebank for each language
	@$(AUGMENT)

parser: languages setup ## LANGS=br,tl,yo: the same, then train a parser for them
	@$(AUGMENT) --student

experiment: setup ## RECIPE=laptop: train and compare every arm, and write a report
	@$(BIN)/udgraft experiment $(if $(value RECIPE),"$$RECIPE") $(call format_option,LANGS,langs) \
		$(call format_option,MODEL,teacher) $(call format_option,DATA,data) $(call format_option,OUT,out)

data: languages setup ## LANGS=br,tl,yo: download UD, their text and the encoder
	@$(BIN)/udgraft fetch $(call format_option,LANGS,langs) $(call format_option,DATA,data) \
		$(call format_option,RECIPE,recipe)

test: $(VENV_TARGET)/.dev ## run the tests
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile --ignore tests/cluster

test-gpu: $(VENV_TARGET)/.dev ## test a GPU against the CPU
	UDGRAFT_TEST_GPU=1 $(BIN)/pytest -q -rs tests/gpu

lint: $(VENV_TARGET)/.dev ## check style, types and the order of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: setup ## write docs/reference.md from the commands and settings
	@$(BIN)/python docs/write_reference.py

bench: $(VENV_TARGET)/.dev ## DATA=directory: measure speed beside other libraries, for two hours
	$(INSTALL) --no-deps -r benchmarks/requirements.txt
	for name in em_iteration alignment scoring significance; do \
		$(BIN)/python benchmarks/$$name.py "$${DATA:-data}" || exit; done
	$(BIN)/python benchmarks/peers/parsers.py "$${DATA:-data}" "$${OUT:-out}/bench"

bench-accuracy: setup ## DATA=directory: score the default recipe on eight low-resource languages
	$(BIN)/python benchmarks/accuracy.py "$${DATA:-data}" "$${OUT:-out/suite}"

setup: $(VENV_TARGET)/.installed ## create the environment; the other targets do so automatically

languages:
	@$(if $(value LANGS),:,$(error LANGS is required, as in LANGS=br,tl,yo))

$(VENV_TARGET)/.installed: $(PINS)
	@"$$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 14) and \
		"udgraft requires Python 3.14 or later. Select one with PYTHON=.")'
	@[ ! -e $(BIN)/python ] || [ "$$($(BIN)/python -V)" = "$$("$$PYTHON" -V)" ] || \
		{ echo "VENV=$$VENV was created by another Python version; delete it." >&2; exit 1; }
	@echo "Setting up $$VENV. This takes a few minutes, once." >&2
	@"$$PYTHON" -m venv "$$VENV"
	@$(INSTALL) -e '.[import,laptop,pipelines,typology]'
	@touch "$$VENV/.installed"

$(VENV_TARGET)/.dev: $(VENV_TARGET)/.installed
	@$(INSTALL) -e '.[dev]'
	@touch "$$VENV/.dev"

include cluster.mk
