"""Older GPUs and the allocator's settings, with the device's answers faked."""

import os

import pytest
import torch
from transformers import Qwen3Config

from swift.config.errors import UsageError
from swift.config.model import ModelFlags
from swift.llm.model.config import default_dtype
from swift.llm.model.gpu import has_kernels
from swift.llm.model.loading.load import loading_options
from swift.llm.parallel.context import ParallelContext

BUILT_FOR = ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120", "compute_120"]
GPUS = {"Tesla V100": (7, 0), "Tesla T4": (7, 5), "A100": (8, 0)}
VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


@pytest.fixture
def fake_gpu(monkeypatch):
    """Returns the list of the settings that reach the allocator."""

    def install(name, allocate=lambda *_, **__: None):
        answers = {"is_available": True, "get_arch_list": BUILT_FOR, "set_device": None}
        for function, answer in (answers | {"get_device_name": name, "get_device_capability": GPUS[name]}).items():
            monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer: answer)
        monkeypatch.setattr(torch, "empty", allocate)
        monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", (settings := []).append)
        return settings

    monkeypatch.setattr(os, "environ", {name: text for name, text in os.environ.items() if name not in VARIABLES})
    return install


@pytest.mark.parametrize(
    ("capability", "built_for", "runs"),
    [
        ((7, 0), BUILT_FOR, False),
        ((8, 9), BUILT_FOR, True),
        ((13, 0), BUILT_FOR, True),
        ((12, 0), ["sm_80", "sm_90"], False),
        ((12, 0), ["compute_90"], True),
        ((8, 0), ["sm_86"], False),
        ((10, 3), ["sm_100a"], False),
        ((9, 4), ["gfx942"], True),
    ],
)
def test_a_build_runs_on_its_own_generations_and_through_ptx_on_later_ones(capability, built_for, runs):
    assert has_kernels(capability, built_for) == runs


def test_a_gpu_without_kernels_is_named_in_training_and_in_inference(fake_gpu):
    fake_gpu("Tesla V100")
    with pytest.raises(UsageError, match=r"no kernels for the Tesla V100.*sm_70"):
        ParallelContext.join(1, on_gpu=True, needs_group=False)
    with pytest.raises(UsageError, match="no kernels for the Tesla V100"):
        loading_options(ModelFlags(model="m"), Qwen3Config(), torch.device("cuda", 0))


@pytest.mark.parametrize(("gpu", "dtype"), [("Tesla T4", "float16"), ("A100", "bfloat16")])
def test_bfloat16_is_not_the_default_where_it_is_emulated_and_is_warned_of_if_given(fake_gpu, caplog, gpu, dtype):
    fake_gpu(gpu)
    config = Qwen3Config(dtype="bfloat16")
    assert (default_dtype(config, on_gpu=True), default_dtype(config, on_gpu=False)) == (dtype, "float32")
    loading_options(ModelFlags(model="m", torch_dtype="bfloat16"), config, torch.device("cuda", 0))
    assert [words in caplog.text for words in ("float16 is used", "quadratic")] == [dtype == "float16"] * 2


def test_a_rank_on_a_gpu_gets_expandable_segments(fake_gpu):
    settings = fake_gpu("A100")
    ParallelContext.join(1, on_gpu=False, needs_group=False)
    assert not settings
    ParallelContext.join(1, on_gpu=True, needs_group=False)
    assert settings == [os.environ["PYTORCH_CUDA_ALLOC_CONF"]] == ["expandable_segments:True"]


@pytest.mark.parametrize("name", VARIABLES)
def test_the_users_allocator_setting_is_left_alone(fake_gpu, name):
    settings, os.environ[name] = fake_gpu("A100"), "max_split_size_mb:128"
    ParallelContext.join(1, on_gpu=True, needs_group=False)
    assert not settings
    assert [os.environ[own] for own in VARIABLES if own in os.environ] == ["max_split_size_mb:128"]


def test_a_driver_without_expandable_segments_does_without(fake_gpu, caplog):
    def refuse(*_, **__):
        raise RuntimeError("CUDA driver error: operation not supported")

    settings = fake_gpu("A100", refuse)
    ParallelContext.join(1, on_gpu=True, needs_group=False)
    assert settings[-1] == "expandable_segments:False"
    assert "operation not supported" in caplog.text
