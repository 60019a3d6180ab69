PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
TORCH ?= torch==2.13.0
OLDEST_PYTHON ?= python3.12
OLDEST_TORCH := torch==2.11.0 torchvision==0.26.0
BUNDLE := build/gpu-bundle
REHEARSAL_MINUTES ?= 9

# The development tools are compiled when first imported, which saves minutes of installing.
unexport PYTHONDONTWRITEBYTECODE

# $(call on_gpu,PYTHON,CARDS,MARKS): on the real GPU, or else on each of these simulated cards.
define on_gpu
	if $(1) -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then \
	  $(1) -m pytest -q -n 2 -m '$(3)'; \
	else for card in $(2); do \
	  echo "On a simulated $$card:"; \
	  SIMULATED_GPU=$$card PYTHONPATH="$(CURDIR)/tests/simulation" $(1) -m pytest -q -n 2 -m '$(3)' || exit; \
	done; fi
endef

define quick_tests
	CUDA_VISIBLE_DEVICES= $(1) -m pytest -q -n 2 -m 'not gpu and not families and not slow'
	$(call on_gpu,$(1),t4 a100,gpu and not unsloth and not slow)
endef

.PHONY: run test test-families test-gpu test-latest test-oldest test-slow test-unsloth test-vision gpu-bundle rehearse-gpu-bundle lint docs

run: $(VENV)/.installed
	$(BIN)/python -m runner recipe=snip_lora

test: lint
	$(call quick_tests,$(BIN)/python)

# Every chat template of trl and every model family. Transformers 4 reads each export too.
test-families: $(VENV)/.installed-dev $(VENV)/transformers-4
	TRANSFORMERS_4="$(abspath $(VENV))/transformers-4" CUDA_VISIBLE_DEVICES= \
	  $(BIN)/python -m pytest -q -n 2 -m '' tests/data/test_templates.py tests/model/test_families.py tests/export/test_exported_tokenizers.py \
	  tests/generation/test_generator.py tests/distributed/test_sharded_training.py

# The long tests, and the cases that `make test` leaves out of those marked `sampled`.
test-slow: $(VENV)/.installed-dev
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest -q -n 2 -m 'slow and not gpu'

test-gpu: $(VENV)/.installed-dev
	$(call on_gpu,$(BIN)/python,t4 a100,gpu and not unsloth)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The tests on the newest transformers, trl and datasets, in an environment of their own.
test-latest:
	grep -vE '^(transformers|trl|datasets|unsloth)==' constraints.txt > .constraints-latest.txt
	$(PYTHON) -m venv .venv-latest
	.venv-latest/bin/python -m pip install --quiet -c .constraints-latest.txt --upgrade -e ".[dev]" $(TORCH) transformers trl datasets
	rm .constraints-latest.txt
	$(call quick_tests,.venv-latest/bin/python)

# The tests beside a torch that was there first, which installing must leave alone.
test-oldest:
	$(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet $(OLDEST_TORCH)
	.venv-oldest/bin/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	.venv-oldest/bin/python -m pip freeze | grep -x $(firstword $(OLDEST_TORCH))
	$(call quick_tests,.venv-oldest/bin/python)

# Without a GPU, Unsloth's kernels run in Triton's interpreter.
test-unsloth: .venv-unsloth/.installed-unsloth
	$(call on_gpu,.venv-unsloth/bin/python,t4,unsloth)

# The tests of images beside torchvision, which a plain pipeline needs to read the exports.
test-vision:
	$(PYTHON) -m venv .venv-vision
	.venv-vision/bin/python -m pip install --quiet -c constraints.txt torch==2.14.1 torchvision==0.29.1 \
	  -e ".[openai,vision]" hypothesis pytest pytest-xdist
	CUDA_VISIBLE_DEVICES= .venv-vision/bin/python -m pytest -q -n 2 -m '' tests/model/test_vision.py tests/api/test_commands_with_images.py

gpu-bundle: $(VENV)/.installed-dev
	$(BIN)/python tools/make_gpu_bundle.py $(BUNDLE)

# In an environment that has no more than the GPU machine, and nothing of this project.
# Triton 3.6's interpreter, which stands in for the GPU, fails on NumPy 2.4.
rehearse-gpu-bundle: gpu-bundle
	$(OLDEST_PYTHON) -m venv .venv-rehearsal
	.venv-rehearsal/bin/python -m pip install --quiet -c constraints.txt $(OLDEST_TORCH) transformers pandas pyarrow scipy pytest 'numpy<2.4'
	rm -rf build/rehearsal
	cp -R $(BUNDLE) build/rehearsal
	.venv-rehearsal/bin/python build/rehearsal/run.py --rehearse --minutes $(REHEARSAL_MINUTES) --out build/rehearsal/results

docs: $(VENV)/.installed
	$(BIN)/python -m runner recipes --keys > docs/keys.md

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	@echo "Installing into $(VENV); this takes a few minutes."
	$(INSTALL) -c constraints.txt $(TORCH) -e .
	@# On every core, where pip takes one. Some packages ship files for a newer Python, which fail.
	@$(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests/' $(VENV)/lib runner hydra_plugins || true
	touch $@

# Put before the environment on the path, these stand in for their newer releases.
$(VENV)/transformers-4: $(VENV)/.installed
	$(INSTALL) --no-deps --upgrade --target $@ 'transformers==4.57.*' 'tokenizers==0.22.*' 'huggingface-hub<1'

# Unsloth needs torchvision, which works only beside a CUDA build of torch.
.venv-unsloth/.installed-unsloth: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-unsloth
	.venv-unsloth/bin/python -m pip install --quiet -c constraints.txt torch==2.14.1 torchvision==0.29.1 \
	  -e ".[unsloth]" gguf hypothesis jsonschema pytest pytest-xdist
	touch $@

# Unsloth's source is only read, to check our calls against it, so it goes in without dependencies.
# The metrics' references stay off the path, where they would slow every import of transformers.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) -c constraints.txt -e ".[dev]"
	$(INSTALL) -c constraints.txt --no-deps --upgrade --target $(VENV)/unsloth-source unsloth
	$(INSTALL) --upgrade --target $(VENV)/references scikit-learn rouge-score
	touch $@
