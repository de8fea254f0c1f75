PYTHON ?= python3
VENV := .venv
CPU_VENV := .venv-cpu
OLDEST_VENV := .venv-oldest
MODELOPT_VENV := .venv-modelopt
# Options of pip that lead it to torch's CPU-only build, such as an --index-url.
CPU_TORCH_FLAGS ?=
BUILD_INPUTS := pyproject.toml setup.py build_toolchain.py shims $(shell find csrc -type f)
# One thread for each of pytest's workers, and bytecode for the many processes that the tests start.
PYTEST_ENV := env -u PYTHONDONTWRITEBYTECODE OMP_NUM_THREADS=1
PYTEST_FLAGS ?= -q -n auto --maxprocesses 4 --dist loadfile
# WebGPU without a GPU, on Mesa's software Vulkan. Debian's Mesa is too old, so it comes from conda-forge.
VULKAN := $(CURDIR)/$(VENV)/vulkan
WEBGPU_ENV = LD_LIBRARY_PATH="$(VULKAN)/lib" XDG_RUNTIME_DIR="$(VULKAN)" ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1 \
	VK_DRIVER_FILES="$(VULKAN)/share/vulkan/icd.d/lvp_icd.$(shell uname -m).json"

.PHONY: demo test test-pretrained lint test-cpu-torch test-sim test-oldest-torch gpu-report sweep-casting sweep-export \
	test-webgpu bench-webgpu bench-tasks bench-int8 dist

demo: $(VENV)/demo.stamp
	$(VENV)/bin/python examples/digits.py

test: $(VENV)/test.stamp
	$(VENV)/bin/python -m apex
	$(PYTEST_ENV) $(VENV)/bin/pytest $(PYTEST_FLAGS) -m "not download" tests/L0

test-pretrained: $(VENV)/test.stamp
	$(PYTEST_ENV) $(VENV)/bin/pytest $(PYTEST_FLAGS) -m download tests/L0

lint: $(VENV)/test.stamp
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

# The wheel that was built against the newest torch, on an older one and beside the libraries that use it.
test-cpu-torch: $(CPU_VENV)/test.stamp
	$(PYTEST_ENV) APEX_CUDA_EXT= $(CPU_VENV)/bin/pytest $(PYTEST_FLAGS) -m "not torchvision" tests/clients \
		tests/L0/amp_export tests/L0/run_kernels tests/L0/run_optimizers tests/L0/run_fused_layer_norm \
		tests/L0/run_package/test_torch_private.py --ignore tests/L0/run_kernels/test_cuda_on_host.py
	$(PYTEST_ENV) $(CPU_VENV)/bin/python tests/cuda_sim -m pytest $(PYTEST_FLAGS) -m cuda tests/clients

# The same wheel on the oldest torch that apex supports. Not in CI, since it is another download of several GB.
test-oldest-torch: $(OLDEST_VENV)/test.stamp
	$(PYTEST_ENV) $(OLDEST_VENV)/bin/pytest $(PYTEST_FLAGS) tests/L0/amp_export tests/L0/amp_onnx tests/L0/run_amp \
		tests/L0/run_parallel tests/L0/run_package/test_torch_private.py

# torch's OpInfo database, of which `make test` runs a sample. ARGS="cumsum sort" runs only those ops.
sweep-casting: $(VENV)/test.stamp
	$(PYTEST_ENV) $(VENV)/bin/python tests/sweeps/casting.py $(ARGS)

sweep-export: $(VENV)/test.stamp
	$(if $(ARGS),,$(PYTEST_ENV) $(VENV)/bin/pytest -q tests/sweeps/test_architectures.py)
	$(PYTEST_ENV) PYTHONPATH=tests $(VENV)/bin/python tests/sweeps/export.py $(ARGS)

# See docs/gpu-testing.md. PARTS="build tests" runs only those.
gpu-report: $(VENV)/report.stamp
	$(VENV)/bin/python tests/gpu_report.py $(PARTS)

# That report, and so every CUDA test, on two simulated devices.
test-sim: $(CPU_VENV)/test.stamp
	$(PYTEST_ENV) $(CPU_VENV)/bin/python tests/cuda_sim tests/gpu_report.py --output build/gpu-report.md $(PARTS)

# apex.onnx on a provider that computes in real fp16, and on ONNX's operator tests. It needs micromamba.
test-webgpu: $(VENV)/webgpu.stamp
	$(PYTEST_ENV) $(WEBGPU_ENV) $(VENV)/bin/pytest $(PYTEST_FLAGS) --dist worksteal tests/webgpu

bench-webgpu: $(VENV)/webgpu.stamp $(MODELOPT_VENV)/stamp
	$(VENV)/bin/pip install scikit-image
	$(WEBGPU_ENV) $(VENV)/bin/python benchmarks/onnx_webgpu.py --modelopt $(MODELOPT_VENV)/bin/python

# Published files, each judged by its own application. It needs npm, for Kokoro's voices.
bench-tasks: $(VENV)/webgpu.stamp
	$(VENV)/bin/pip install scikit-image
	$(WEBGPU_ENV) $(VENV)/bin/python benchmarks/onnx_tasks.py

# int8 files beside onnxruntime's quantisers. It takes about 10 minutes, and draws the manual's plot again.
bench-int8: $(VENV)/test.stamp
	$(VENV)/bin/pip install scikit-image
	OMP_NUM_THREADS=1 $(VENV)/bin/python benchmarks/onnx_int8.py --plot docs/plots/int8.png $(ARGS)

# The wheel is built from the sdist, which shows that the sdist is complete.
dist: $(VENV)/test.stamp
	$(VENV)/bin/pip install build
	rm -rf dist
	PATH="$(CURDIR)/$(VENV)/bin:$$PATH" $(VENV)/bin/python -m build --no-isolation

$(VENV)/webgpu.stamp: $(VENV)/test.stamp
	$(VENV)/bin/pip install onnxruntime-ep-webgpu
	micromamba create -q -y -p "$(VULKAN)" -c conda-forge mesa-lavapipe libvulkan-loader
	touch $@

# ModelOpt pins its own onnx and onnxruntime.
$(MODELOPT_VENV)/stamp:
	$(PYTHON) -m venv $(MODELOPT_VENV)
	$(MODELOPT_VENV)/bin/pip install "nvidia-modelopt[onnx]"
	touch $@

$(VENV)/torch.stamp:
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --upgrade pip setuptools wheel
	$(VENV)/bin/pip install ninja numpy "torch>=2.10"
	touch $@

$(VENV)/demo.stamp $(VENV)/test.stamp: $(VENV)/%.stamp: $(VENV)/torch.stamp $(BUILD_INPUTS)
	PATH="$(CURDIR)/$(VENV)/bin:$$PATH" $(VENV)/bin/pip install --no-build-isolation -e ".[$*]"
	touch $@

# Without the kernels, whose build is a part of the report and may fail.
$(VENV)/report.stamp: $(VENV)/torch.stamp pyproject.toml
	APEX_CPP_EXT=0 APEX_CUDA_EXT=0 $(VENV)/bin/pip install --no-build-isolation -e ".[test]"
	touch $@

dist/wheel.stamp: $(VENV)/test.stamp $(shell find apex shims -name '*.py')
	rm -rf dist
	PATH="$(CURDIR)/$(VENV)/bin:$$PATH" $(VENV)/bin/pip wheel --no-build-isolation --no-deps -w dist .
	touch $@

$(OLDEST_VENV)/test.stamp: dist/wheel.stamp
	$(PYTHON) -m venv $(OLDEST_VENV)
	$(OLDEST_VENV)/bin/pip install torch==2.10.0 torchvision==0.25.0 "$$(echo dist/*.whl)[test]"
	$(OLDEST_VENV)/bin/pip install --no-deps --force-reinstall dist/*.whl
	touch $@

$(CPU_VENV)/test.stamp: dist/wheel.stamp $(wildcard tests/clients/*.txt)
	$(PYTHON) -m venv $(CPU_VENV)
	$(CPU_VENV)/bin/pip install torch==2.13.0 $(CPU_TORCH_FLAGS)
	$(CPU_VENV)/bin/pip install -r tests/clients/requirements.txt \
		"$$(echo dist/*.whl)[demo]" expecttest hypothesis pytest pytest-xdist pyro-ppl tensorboard
	$(CPU_VENV)/bin/pip install --no-deps --upgrade --target $(CPU_VENV)/clients -r tests/clients/old_clients.txt \
		--python-version 3.8 --platform manylinux1_x86_64 --ignore-requires-python
	$(CPU_VENV)/bin/pip install --no-deps --force-reinstall dist/*.whl
	touch $@
