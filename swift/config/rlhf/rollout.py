"""The flags of `swift rollout`."""

from dataclasses import dataclass
from typing import Literal

from swift.config.errors import UsageError
from swift.config.flags import needless, neutral_flag, rounding_flag, unsupported
from swift.config.infer import DeployArguments, SamplingFlags

_SINGLE_TURN = "multi-turn rollouts are absent"


@dataclass(frozen=True, kw_only=True)
class RolloutArguments(DeployArguments):
    """The rollout server"""

    infer_backend: Literal["transformers", "vllm"] = rounding_flag(
        "vllm", "The engine that generates.", spellings={"pt": "transformers"}
    )
    vllm_enable_lora: bool = neutral_flag(True, "Take adapters as they are. Without it, trainers send merged weights.")
    vllm_max_lora_rank: int = neutral_flag(64, "An adapter of a higher rank is sent merged.", at_least=1, below=513)
    vllm_use_async_engine: bool | None = needless("requests are batched as they come", aliases=("use_async_engine",))
    multi_turn_scheduler: str | None = unsupported(_SINGLE_TURN)
    max_turns: int | None = unsupported(_SINGLE_TURN)
    gym_env: str | None = unsupported(_SINGLE_TURN)
    use_gym_env: bool = unsupported(_SINGLE_TURN, harmless=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.adapters or self.ckpt_dir:
            raise UsageError("`swift rollout` takes the trainer's --model. The trainer sends it any adapter.")

    def idle_flags(self) -> list[str]:
        sampling = " ".join(name for name in vars(self) if name in SamplingFlags.__dataclass_fields__)
        serving = "served_model_name max_logprobs max_queue max_request_mb allow_media_urls verbose system"
        return super().idle_flags() + self.without_effect(
            (True, "on a rollout server: the trainer decides it", f"{sampling} {serving}")
        )
