"""The flags that only `--rlhf_type grpo` has."""

import math
from dataclasses import dataclass
from typing import Literal

from swift.config.errors import UsageError
from swift.config.flags import Flags, needless, neutral_flag, order_flag, unsupported, validation_flag, weights_flag
from swift.config.infer import VllmFlags

Correction = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]
_NOT_IN_REAL = "importance_sampling_level top_entropy_quantile"
_SINGLE_TURN = "multi-turn rollouts are absent"


@dataclass(frozen=True, kw_only=True)
class GrpoSamplingFlags(Flags):
    """GRPO: sampling"""

    num_generations: int = order_flag(8, "Completions of each prompt: a group.", at_least=2)
    num_generations_eval: int | None = validation_flag(None, "In validation. Unset: num_generations.", at_least=1)
    steps_per_generation: int | None = order_flag(
        None, "Completions sampled at once, in batches of all ranks. Unset: gradient_accumulation_steps.", at_least=1
    )
    generation_batch_size: int | None = order_flag(None, "The same, counted in completions.", at_least=1)
    num_iterations: int = order_flag(1, "Times that each completion is trained on.", at_least=1)
    max_completion_length: int = weights_flag(512, "Token limit of a completion.", at_least=1)
    temperature: float = weights_flag(0.9, "Of sampling, and of the probabilities in the loss.", at_least=0)
    top_k: int = weights_flag(-1, "Sample from this many likeliest tokens; -1 for all.", at_least=-1)
    top_p: float = weights_flag(1.0, "Nucleus sampling.", above=0)
    repetition_penalty: float = weights_flag(1.0, "1 is off.", above=0)
    stop_words: tuple[str, ...] = weights_flag((), "More strings that end a completion, and stay in it.")
    enable_thinking: bool | None = weights_flag(None, "For the chat template. Unset: its default.")
    dynamic_sample: bool = weights_flag(False, "Replace groups of equal rewards with groups of other prompts.")
    max_resample_times: int = weights_flag(3, "The most batches that dynamic_sample draws for that.", at_least=1)
    log_completions: bool = neutral_flag(False, "Write every completion and its rewards to completions.jsonl.")
    async_generate: bool = unsupported("asynchronous generation is absent", harmless=False)
    multi_turn_scheduler: str | None = unsupported(_SINGLE_TURN, aliases=("multi_turn_func",))
    max_turns: int | None = unsupported(_SINGLE_TURN)
    gym_env: str | None = unsupported(_SINGLE_TURN)
    use_gym_env: bool = unsupported(_SINGLE_TURN, harmless=False)
    completion_length_limit_scope: str | None = needless("a completion has one round")


@dataclass(frozen=True, kw_only=True)
class GrpoLossFlags(Flags):
    """GRPO: advantages and loss"""

    advantage_estimator: Literal["grpo", "rloo", "reinforce_plus_plus"] = weights_flag("grpo", "A reward's baseline.")
    scale_rewards: Literal["group", "batch", "none", "gdpo"] | None = weights_flag(
        None,
        "Whose standard deviation divides an advantage. Unset: group; rloo: none; reinforce_plus_plus: batch.",
        spellings={"true": "group", "True": "group", "false": "none", "False": "none"},
    )
    kl_in_reward: bool | None = weights_flag(
        None, "Take the KL term off the reward. Unset: but for the grpo estimator."
    )
    epsilon: float = weights_flag(0.2, "The probability ratio is clipped at 1 - epsilon.", at_least=0)
    epsilon_high: float | None = weights_flag(None, "And at 1 + epsilon_high. Unset: epsilon.", at_least=0)
    delta: float | None = weights_flag(None, "The largest ratio that a negative advantage is weighed by.", above=0)
    tau_pos: float = weights_flag(1.0, "SAPO: temperature of the gate for positive advantages.", above=0)
    tau_neg: float = weights_flag(1.05, "SAPO: the same for negative ones.", above=0)
    fipo_decay_rate: float = weights_flag(32.0, "FIPO: tokens over which a later ratio's influence halves.", above=0)
    fipo_clip_range: float = weights_flag(0.2, "FIPO: the influence stays this near 1; 0 for no limit.", at_least=0)
    fipo_clip_high_only: bool = weights_flag(True, "FIPO: it never falls below 1.")
    fipo_safety_threshold: float | None = weights_flag(4.0, "FIPO: above this ratio, it amplifies no penalty.")
    real_tau: float = weights_flag(0.5, "REAL: temperature of its classification loss.", above=0)
    importance_sampling_level: Literal["token", "sequence", "sequence_token"] = weights_flag(
        "token", "sequence takes a completion's geometric mean of ratios, as GSPO does."
    )
    overlong_filter: bool = weights_flag(False, "Take no loss from completions that were cut off.")
    top_entropy_quantile: float = weights_flag(1.0, "Train only this share of a step's tokens, by entropy.", above=0)
    rollout_importance_sampling_mode: Correction | None = weights_flag(
        None, "Weigh tokens by the trainer's probability over the rollout engine's."
    )
    rollout_importance_sampling_threshold: float = weights_flag(2.0, "Where that is truncated or masked.", above=0)
    sync_ref_model: bool = weights_flag(False, "Move the reference model towards the trained one.")
    ref_model_sync_steps: int = weights_flag(512, "Steps between those moves.", at_least=1)
    ref_model_mixup_alpha: float = weights_flag(0.6, "The share of the way that each goes.", above=0)
    log_entropy: bool = neutral_flag(False, "Log the mean entropy of the trained tokens.")
    log_rollout_offpolicy_metrics: bool | None = needless("rollout/logprob_gap is always logged")


@dataclass(frozen=True, kw_only=True)
class RewardFlags(Flags):
    """GRPO: rewards"""

    reward_funcs: tuple[str, ...] = weights_flag((), "Built-in rewards, or names that --external_plugins registers.")
    reward_model: tuple[str, ...] = weights_flag((), "Reward models: folders or hub ids.")
    reward_model_plugin: tuple[str, ...] = weights_flag((), "How each scores: default, genrm, or a plug-in's name.")
    reward_model_revision: tuple[str, ...] = weights_flag((), "The branch, tag or commit of each.")
    reward_weights: tuple[float, ...] = weights_flag((), "Of the functions, and then the models. Unset: 1 each.")
    on_reward_error: Literal["stop", "skip"] = neutral_flag(
        "stop", "When a reward hangs, raises or returns no numbers: stop, or leave it out for that group."
    )
    reward_num_workers: int | None = neutral_flag(
        None, "Processes per rank that run reward functions. Unset: one for two cores, up to 4.", at_least=1
    )
    cosine_min_len_value_correct: float = weights_flag(1.0, "cosine: reward of a right answer of no length.")
    cosine_max_len_value_correct: float = weights_flag(0.5, "cosine: of a right answer of cosine_max_len.")
    cosine_min_len_value_wrong: float = weights_flag(-0.5, "cosine: of a wrong answer of no length.")
    cosine_max_len_value_wrong: float = weights_flag(0.0, "cosine: of a wrong answer of cosine_max_len.")
    cosine_max_len: int | None = weights_flag(None, "Unset: max_completion_length.", at_least=1)
    repetition_n_grams: int = weights_flag(3, "repetition: words in an n-gram.", at_least=1)
    repetition_max_penalty: float = weights_flag(-1.0, "repetition: the reward if every n-gram is a repeat.")
    soft_max_length: int | None = weights_flag(None, "soft_overlong: -1 from here. Unset: max_completion_length.")
    soft_cache_length: int | None = weights_flag(None, "soft_overlong: it falls over this many tokens.", at_least=1)
    reward_model_type: tuple[str, ...] | None = needless("a model is handled by its structure, and not by a name")
    reward_template: tuple[str, ...] | None = needless("a reward model's own chat template is used")
    reward_adapters: tuple[str, ...] = unsupported("merge the adapter with `swift export --merge_lora`", harmless=())


@dataclass(frozen=True, kw_only=True)
class RolloutFlags(Flags):
    """GRPO: the rollout engine"""

    use_vllm: bool = neutral_flag(False, "Sample with vLLM, and not with transformers.")
    vllm_mode: Literal["colocate", "server"] | None = neutral_flag(
        None, "The job starts vLLM, or asks `swift rollout`. Unset: server if one is named."
    )
    vllm_server_host: tuple[str, ...] = neutral_flag((), "Where `swift rollout` runs. API_KEY is its key.")
    vllm_server_port: tuple[int, ...] = neutral_flag((), "Its port. Unset: 8000.")
    vllm_server_base_url: tuple[str, ...] = neutral_flag((), "Its URL, in place of the host and the port.")
    vllm_server_timeout: float = neutral_flag(240.0, "Seconds to wait for it to answer at all.", above=0)
    sleep_level: int | None = neutral_flag(
        None, "Above 0, an engine frees the trainer's GPUs between rollouts. Unset: 1.", at_least=0, below=3
    )
    offload_model: bool = neutral_flag(False, "Keep the trainer's weights in host memory during a rollout on its GPUs.")
    offload_optimizer: bool = neutral_flag(False, "The same for the optimizer's state.")
    rollout_logprob_tolerance: float | None = neutral_flag(
        None, "Most mean gap between the engine's and the trainer's log-probabilities. Unset: by precision.", above=0
    )
    vllm_enable_lora: bool | None = neutral_flag(None, "False sends vLLM merged weights. Unset: an adapter if it can.")
    vllm_max_lora_rank: int | None = needless("the limit is set from the adapter")
    vllm_server_group_port: tuple[str, ...] | None = needless("weights reach the server over HTTP")
    vllm_server_pass_dataset: bool | None = needless("rewards run in the job, and get every column there")
    move_model_batches: int | None = needless("weights are gathered one tensor at a time")


@dataclass(frozen=True, kw_only=True)
class GrpoFlags(VllmFlags, RolloutFlags, RewardFlags, GrpoLossFlags, GrpoSamplingFlags):
    def check_grpo(self) -> None:
        rewards, models = len(self.reward_funcs) + len(self.reward_model), len(self.reward_model)
        if not rewards:
            raise UsageError("GRPO needs --reward_funcs, such as accuracy and format, or a --reward_model.")
        for name, wanted, what in (
            ("reward_weights", rewards, "rewards"),
            ("reward_model_plugin", models, "reward models"),
            ("reward_model_revision", models, "reward models"),
        ):
            if (count := len(getattr(self, name))) not in (0, wanted):
                raise UsageError(f"--{name} has {count} values, for {wanted} {what}.")
        for name in ("top_p", "top_entropy_quantile", "ref_model_mixup_alpha"):
            if getattr(self, name) > 1:
                raise UsageError(f"--{name} takes a value of at most 1, not {getattr(self, name)}.")
        if not self.temperature or self.top_k == 1:
            raise UsageError("With --temperature 0 or --top_k 1, a group's completions are equal and teach nothing.")
        if self.use_vllm and self.temperature > 2:
            raise UsageError(f"vLLM takes a --temperature of at most 2, not {self.temperature}.")
        if self.steps_per_generation and self.generation_batch_size:
            raise UsageError("--steps_per_generation and --generation_batch_size say the same. Keep one.")
        if self.reward_scaling == "gdpo" and self.has_kl_in_reward:
            raise UsageError("--scale_rewards gdpo scales each reward by itself, so it needs --kl_in_reward false.")
        longest = self.soft_max_length or self.max_completion_length
        if "soft_overlong" in self.reward_funcs and (self.soft_cache_length or math.inf) >= longest:
            raise UsageError(f"The reward soft_overlong needs a --soft_cache_length below {longest}.")
        if len(self.vllm_server_port) > 1 and len(self.vllm_server_port) != len(self.vllm_server_host):
            raise UsageError("--vllm_server_port takes one port, or one for each --vllm_server_host.")
        if self.use_vllm and self.vllm_mode == "server" and not self.server_urls:
            raise UsageError("--vllm_mode server needs --vllm_server_host or --vllm_server_base_url.")

    @property
    def reward_scaling(self) -> str:
        return self.scale_rewards or {"grpo": "group", "rloo": "none"}.get(self.advantage_estimator, "batch")

    @property
    def has_kl_in_reward(self) -> bool:
        return self.advantage_estimator != "grpo" if self.kl_in_reward is None else self.kl_in_reward

    @property
    def server_urls(self) -> tuple[str, ...]:
        if not self.use_vllm or self.vllm_mode == "colocate":
            return ()
        hosts = [f"[{host}]" if ":" in host else host for host in self.vllm_server_host]
        ports = (self.vllm_server_port or (8000,)) * len(hosts)
        by_host = (f"http://{host}:{port}" for host, port in zip(hosts, ports, strict=False))
        return tuple(url.rstrip("/") for url in self.vllm_server_base_url or by_host)

    def idle_grpo_flags(self, loss: str, has_kl: bool) -> list[str]:
        def named(*prefixes: str) -> str:
            return " ".join(name for name in vars(self) if name.startswith(prefixes) and self.works(name))

        return self.without_effect(
            (not self.use_vllm, "without --use_vllm true", named("vllm_")),
            (self.use_vllm and not self.server_urls, "with --vllm_mode colocate", named("vllm_server_")),
            (self.server_urls, "here: give it to `swift rollout`", " ".join(VllmFlags.__annotations__)),
            (self.server_urls, "with a rollout server", "sleep_level offload_model offload_optimizer"),
            (not self.dynamic_sample, "without --dynamic_sample true", "max_resample_times"),
            (loss != "sapo", "without --loss_type sapo", "tau_pos tau_neg"),
            (loss != "fipo", "without --loss_type fipo", named("fipo_")),
            (loss != "real", "without --loss_type real", "real_tau"),
            (loss in ("sapo", "real"), f"with --loss_type {loss}", "epsilon epsilon_high delta"),
            (loss == "real", "with --loss_type real", f"{_NOT_IN_REAL} {named('rollout_importance')}"),
            (loss == "cispo", "with --loss_type cispo", "delta"),
            (not has_kl, "with --beta 0", "kl_in_reward sync_ref_model"),
            (not self.sync_ref_model, "without --sync_ref_model true", "ref_model_sync_steps ref_model_mixup_alpha"),
            (not self.rollout_importance_sampling_mode, "without its mode", "rollout_importance_sampling_threshold"),
        )
