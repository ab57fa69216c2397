PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
QUANTIZE := .venv/quantize
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
# Tests also start Ray clusters as users do, and by default those look for cloud metadata.
ISOLATED := scripts/loopback-only
# Each pytest worker has its own network namespace, so their ports cannot collide. A file's tests share ranks.
WORKERS ?= 2
PYTEST := $(BIN)/pytest --dist loadfile --no-loadscope-reorder --tx '$(WORKERS)*popen//python=$(ISOLATED) $(BIN)/python'

.PHONY: setup demo test test-quick test-full test-gpu lint docs

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	DS_BUILD_OPS=0 $(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -c 'from swift.llm.model.loading.source import find_model; find_model("$(MODEL)")'
	touch $@

demo: setup
	$(BIN)/swift sft --model $(MODEL) --dataset examples/data/chat.jsonl \
		--use_ray --nproc_per_node 2 --deepspeed zero3 --train_type lora --max_steps 10 --output_dir output

test-quick: setup
	$(BIN)/pytest -n $(WORKERS) -m 'not slow and not full'

test: setup
	$(PYTEST) -m 'not full'

test-full: setup $(QUANTIZE)/.ready
	$(PYTEST)
	$(ISOLATED) $(QUANTIZE)/bin/python -m pytest tests/pipelines/export/test_quantized.py

# llm-compressor needs an older transformers, so it gets an environment in front of the main one.
$(QUANTIZE)/.ready: $(READY)
	$(BIN)/python -m venv $(QUANTIZE)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$($(QUANTIZE)/bin/python -c 'import site; print(site.getsitepackages()[0])')/main.pth"
	$(QUANTIZE)/bin/pip install llmcompressor==0.15.0
	touch $@

test-gpu: setup
	$(ISOLATED) $(BIN)/python scripts/gpu_report.py

docs: setup
	$(BIN)/python scripts/flag_reference.py > docs/flags.md

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
