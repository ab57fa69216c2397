"""The two backends. Each engine is a server in a child process, and its backend starts it and talks to it."""

import json
import os
import pickle
import shutil
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from swift.config.errors import UsageError
from swift.config.media import MediaLimits
from swift.llm.infer.engines.splits import EngineLayout
from swift.llm.infer.messages import EncodedMedia, Piece, Prompt, Request, RequestError, Sampling, Token, Weights
from swift.llm.infer.trained import Adapter
from swift.llm.model.loading.source import ModelSource
from swift.llm.model.settings import LoadSettings
from swift.system.resources import free_memory

KEY = "VLLM_API_KEY"
BASE = "base"
_EXTENSION = Path(__file__).with_name("vllm_extension")
# The prompt is rendered already, with its placeholders.
_VERBATIM = "{% for part in messages[0].content %}{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}"


@dataclass(frozen=True)
class EnginePlacement:
    """Where one node's part of a replica runs."""

    host: str
    port: int
    node: int = 0
    nodes: int = 1
    master: tuple[str, int] = ("127.0.0.1", 0)
    share: float = 1.0  # Each CPU rank may use this share of the node's memory.


@dataclass(frozen=True)
class Command:
    """A request that changes an engine's state. Sending it twice does no harm."""

    route: str
    body: Mapping[str, Any] | Path | None = None
    may_be_refused: bool = False


class Backend(Protocol):
    @property
    def capacity(self) -> int:
        """One engine takes this many requests at once."""

    def command(self, placement: EnginePlacement) -> tuple[list[str], dict[str, str]]:
        """Returns the command line and the environment that start an engine. This runs on the engine's node."""

    def ask(self, request: Request, streaming: bool) -> tuple[str, dict[str, Any]]:
        """Returns the route and the body of the HTTP request."""

    def read(self, event: Mapping[str, Any]) -> Piece: ...

    def update(self, weights: Weights, held: Weights | None) -> list[Command]:
        """Returns the commands that give an idle engine new weights, in place of those that it was given before."""

    def sleep(self) -> list[Command]:
        """Returns the commands that move an idle engine's memory off its GPUs."""

    def wake(self) -> list[Command]: ...


@dataclass(frozen=True)
class EngineModel:
    load: LoadSettings
    source: ModelSource
    adapters: tuple[Adapter, ...]
    limits: MediaLimits
    on_gpu: bool
    is_trained: bool = False  # A trainer will send it new weights.


class OwnProtocol:
    """How the transformers engine and `swift rollout` are asked."""

    def ask(self, request: Request, streaming: bool) -> tuple[str, dict[str, Any]]:
        prompt = vars(request.prompt) | {"media": list(map(asdict, request.prompt.media))}
        return "/generate", {"prompt": prompt, "sampling": vars(request.sampling), "adapter": request.adapter}

    def read(self, event: Mapping[str, Any]) -> Piece:
        tokens = tuple(Token(text, logprob, tuple(map(tuple, top))) for text, logprob, top in event["tokens"])
        return Piece(**{**event, "tokens": tokens, "ids": tuple(event["ids"])})

    def sleep(self) -> list[Command]:
        return [Command("/sleep")]

    def wake(self) -> list[Command]:
        return [Command("/wake_up")]


def request_from_body(body: Mapping[str, Any]) -> Request:
    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    prompt, sampling = ({name: frozen(value) for name, value in body[part].items()} for part in ("prompt", "sampling"))
    media = tuple(EncodedMedia(one["kind"], tuple(one["files"]), one["in_frames"]) for one in prompt.pop("media"))
    return Request("", Prompt(**prompt, media=media), Sampling(**sampling), body["adapter"])


def piece_as_event(piece: Piece) -> bytes:
    event = vars(piece) | {"tokens": [(token.text, token.logprob, token.top) for token in piece.tokens]}
    del event["values"]
    return f"data: {json.dumps(event)}\n\n".encode()


@dataclass(frozen=True)
class Transformers(OwnProtocol):
    weights: EngineModel
    capacity: int

    def command(self, placement: EnginePlacement) -> tuple[list[str], dict[str, str]]:
        with tempfile.NamedTemporaryFile(prefix="swift-engine-", delete=False) as file:  # The engine removes it.
            pickle.dump((replace(self.weights, source=self.weights.source.here()), placement), file)
        words = [sys.executable, "-P", "-m", "swift.llm.infer.engines.local.server", file.name]
        return words, {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

    def update(self, weights: Weights, held: Weights | None) -> list[Command]:
        return [Command("/weights", {"folder": str(weights.folder), "is_adapter": weights.is_adapter})]


@dataclass(frozen=True, kw_only=True)
class Vllm:
    """The fields that begin with `vllm_` are the flags of those names."""

    weights: EngineModel
    layout: EngineLayout
    executable: str
    capacity: int
    context: int
    options: Mapping[str, Any]  # These are the options of `vllm serve` that follow from the model.
    kv_bytes_per_token: int
    stall_timeout: float
    trust_remote_code: bool
    vllm_gpu_memory_utilization: float | None
    vllm_enable_prefix_caching: bool | None
    vllm_limit_mm_per_prompt: Mapping[str, Any] | None
    vllm_enforce_eager: bool
    vllm_disable_custom_all_reduce: bool
    vllm_engine_kwargs: Mapping[str, Any] | None
    python_path: str = field(default_factory=lambda: os.environ.get("PYTHONPATH", ""))
    """This is the driver's. A Ray rank's own lists our packages, which must not take the place of vLLM's."""
    takes_weights: bool = False
    adapter_rank: int | None = None  # It takes new adapters up to this rank.
    sleeps: bool = False

    def command(self, placement: EnginePlacement) -> tuple[list[str], dict[str, str]]:
        adapters = self.weights.adapters
        options: dict[str, Any] = {
            "served_model_name": BASE,
            "host": placement.host,
            "port": placement.port,
            "dtype": self.weights.load.torch_dtype,
            "tensor_parallel_size": self.layout.tensor,
            "pipeline_parallel_size": self.layout.pipeline,
            "max_model_len": self.context,
            "max_num_seqs": self.capacity,
            "gpu_memory_utilization": self.vllm_gpu_memory_utilization,
            "enable_prefix_caching": self.vllm_enable_prefix_caching,
            "limit_mm_per_prompt": _with_numbers(self.vllm_limit_mm_per_prompt),
            "enforce_eager": self.vllm_enforce_eager or None,
            "disable_custom_all_reduce": self.vllm_disable_custom_all_reduce or None,
            "trust_remote_code": self.trust_remote_code or None,
            "generation_config": "vllm",  # Each request carries its own sampling settings.
            # A request's grammar covers its reasoning too.
            "structured_outputs_config": {"backend": "guidance", "enable_in_reasoning": True},
            "quantization": "bitsandbytes" if self.weights.load.bits else None,
            "enable_sleep_mode": (self.sleeps and self.weights.on_gpu) or None,
            **self.options,
        }
        if adapters:
            options |= {"enable_lora": True, "max_lora_rank": max(adapter.rank_limit or 0 for adapter in adapters)}
            options |= {"max_loras": min(len(adapters), 8), "lora_modules": [f"{a.key}={a.folder}" for a in adapters]}
        if self.adapter_rank:
            options |= {"enable_lora": True, "max_lora_rank": self.adapter_rank}
        if placement.nodes > 1:
            options |= {"nnodes": placement.nodes, "node_rank": placement.node, "distributed_executor_backend": "mp"}
            options["master_addr"], options["master_port"] = placement.master
            options["headless"] = placement.node > 0 or None
        variables = {"VLLM_NO_USAGE_STATS": "1", "VLLM_DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
        variables["PYTHONPATH"] = self.python_path
        if self.takes_weights:
            variables |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        if not self.weights.on_gpu:
            options |= self._for_cpus(placement)
            if self.takes_weights:
                options["worker_extension_cls"] = "swift_cpu_worker.HeadRefresh"
                variables["PYTHONPATH"] = os.pathsep.join(filter(None, [self.python_path, str(_EXTENSION)]))
            variables["VLLM_CPU_OMP_THREADS_BIND"] = os.environ.get("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        options |= {name.replace("-", "_"): value for name, value in (self.vllm_engine_kwargs or {}).items()}
        # vLLM's compilers and helper programs are in its own folder.
        variables["PATH"] = os.pathsep.join([os.path.dirname(self.executable), os.environ.get("PATH", os.defpath)])
        words = [word for name, value in options.items() for word in _as_words(name, value)]
        return [self.executable, "serve", str(self.weights.source.here().folder), *words], variables

    def _for_cpus(self, placement: EnginePlacement) -> dict[str, Any]:
        """By default each rank would claim 90% of the host's memory, and profile the largest image for minutes."""
        options: dict[str, Any] = {"skip_mm_profiling": "mm_processor_kwargs" in self.options or None}
        if "VLLM_CPU_KVCACHE_SPACE" not in os.environ and not self.vllm_gpu_memory_utilization:
            needed = max(2**27, self.kv_bytes_per_token * self.context * self.capacity)
            options["kv_cache_memory_bytes"] = int(min(needed, free_memory() * placement.share / 4))
        return options

    def ask(self, request: Request, streaming: bool) -> tuple[str, dict[str, Any]]:
        prompt, sampling = request.prompt, request.sampling
        adapter = request.weights.folder.name if request.weights and request.weights.is_adapter else request.adapter
        body = vars(sampling) | {"model": adapter or BASE, "spaces_between_special_tokens": False}
        body |= {"logit_bias": dict(sampling.logit_bias) or None}
        if grammar := body.pop("grammar"):
            body["structured_outputs"] = {"grammar": grammar}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        body |= {"add_special_tokens": False, "return_token_ids": True}
        body |= {"stop_token_ids": ()} if sampling.ignore_eos else {}
        body |= {"seed": None} if not sampling.temperature else {}
        # Only the stall check reads these chunks, and each one costs time.
        if not streaming and self.stall_timeout >= 60:
            body["stream_interval"] = 16
        if not prompt.media:
            return "/v1/completions", body | {"prompt": prompt.ids}
        body |= {"messages": as_chat(prompt)}
        body |= {"logprobs": sampling.logprobs is not None, "top_logprobs": sampling.logprobs}
        return "/v1/chat/completions", body

    def read(self, event: Mapping[str, Any]) -> Piece:
        choice: Mapping[str, Any] = next(iter(event.get("choices") or ()), {})
        if choice.get("finish_reason") in ("abort", "error"):
            raise RequestError("vLLM gave the request up.", 500)
        text = choice.get("text") or (choice.get("delta") or {}).get("content") or ""
        generated = (event.get("usage") or {}).get("completion_tokens")
        tokens, ids = _tokens(choice.get("logprobs") or {}), tuple(choice.get("token_ids") or ())
        return Piece(text, tokens, choice.get("finish_reason"), generated, ids)

    def update(self, weights: Weights, held: Weights | None) -> list[Command]:
        """The prefix cache is kept by an adapter's name, which is why each version has another."""
        commands = []
        if held and held.is_adapter:
            commands.append(Command("/v1/unload_lora_adapter", {"lora_name": held.folder.name}, may_be_refused=True))
        if not weights.is_adapter or (held and not held.is_adapter):
            path = str(self.weights.source.folder if weights.is_adapter else weights.folder)
            commands.append(Command("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}}))
            if not self.weights.on_gpu:
                commands.append(Command("/collective_rpc", {"method": "refresh_head"}))
            commands.append(Command("/reset_prefix_cache"))
        if weights.is_adapter:
            named = {"lora_name": weights.folder.name, "lora_path": str(weights.folder), "load_inplace": True}
            commands.append(Command("/v1/load_lora_adapter", named))
        return commands

    def sleep(self) -> list[Command]:
        return [Command("/sleep?level=1")]

    def wake(self) -> list[Command]:
        return [Command("/wake_up")]


def as_chat(prompt: Prompt) -> list[dict[str, Any]]:
    urls = (f"data:image/png;base64,{one.files[0]}" for one in prompt.media)
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*images, {"type": "text", "text": prompt.text}]}]


def vllm_options(source: ModelSource, scales_rope: bool, image_settings: Mapping[str, Any] | None) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if scales_rope:
        config = source.config()
        text = config.get_text_config(decoder=True)
        stretched = {"rope_parameters": text.rope_parameters, "max_position_embeddings": text.max_position_embeddings}
        options["hf_overrides"] = stretched if text is config else {"text_config": stretched}
    if image_settings is not None:
        options |= {"chat_template": _VERBATIM, "chat_template_content_format": "openai"}
        options["mm_processor_kwargs"] = image_settings
    return options


def find_vllm(executable: str | None) -> str:
    given = executable or os.environ.get("SWIFT_VLLM")
    places = [os.path.expanduser(given)] if given else [str(Path(sys.executable).with_name("vllm")), "vllm"]
    if found := next(filter(None, map(shutil.which, places)), None):
        return os.path.abspath(found)
    raise UsageError(
        f"{f'There is no program {given}' if given else 'vLLM is not installed'}. Install vLLM, best in an environment "
        "of its own, and give its bin/vllm with --vllm_executable. Or use --infer_backend transformers."
    )


def _tokens(logprobs: Mapping[str, Any]) -> tuple[Token, ...]:
    if "content" in logprobs:
        return tuple(
            Token(one["token"], one["logprob"], tuple((top["token"], top["logprob"]) for top in one["top_logprobs"]))
            for one in logprobs["content"] or ()
        )
    columns = zip(*(logprobs.get(name) or () for name in ("tokens", "token_logprobs", "top_logprobs")), strict=True)
    return tuple(
        Token(text, own, tuple(sorted((top or {}).items(), key=lambda pair: -pair[1]))) for text, own, top in columns
    )


def _with_numbers(limits: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """YAML files give numbers as text."""
    return {name: int(value) if str(value).isdecimal() else value for name, value in limits.items()} if limits else None


def _as_words(name: str, value: Any) -> list[str]:
    flag = name.replace("_", "-")
    match value:
        case None:
            return []
        case True | "true":
            return [f"--{flag}"]
        case False | "false":
            return [f"--no-{flag}"]
        case list():
            return [f"--{flag}", *map(str, value)]
    return [f"--{flag}", json.dumps(value) if isinstance(value, Mapping) else str(value)]
