"""Flags that say how data files are read, and what is trained of their rows."""

import io
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from swift.config.errors import UsageError
from swift.config.flags import flag, needless, neutral_flag, order_flag, tokens_flag, validation_flag, weights_flag
from swift.config.model import HubFlags

_SCOPES = ("default", "last_round", "all")
_SKIP_EMPTY_THINK = "ignore_empty_think"


@dataclass(frozen=True, kw_only=True)
class ReadingFlags(HubFlags):
    """Reading rows"""

    columns: Mapping[str, Any] | None = tokens_flag(None, 'Renames columns, as in {"yours": "query"}.')
    encoding: str | None = tokens_flag(None, "Encoding of the text files that are not Unicode, such as gbk or cp1252.")
    strict: bool = validation_flag(False, "Stop at the first unreadable row.")
    system: str | None = tokens_flag(None, "System prompt, or a .txt file that holds it. A row's own wins.")
    use_chat_template: bool = tokens_flag(True, "False joins the messages as raw text.")
    agent_template: str | None = tokens_flag(
        None, "Write tools as hermes or react_en does. Unset: as the chat template does.", aliases=("tools_prompt",)
    )
    data_seed: int = flag(42, "Seed of sampling, the split and the row order.", affects=("tokens", "order"), at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(isinstance(name, str) and name for name in (self.columns or {}).values()):
            raise UsageError(f'--columns takes names, as in {{"yours": "query"}}, not {self.columns}.')
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise UsageError(f"--encoding {self.encoding} is unknown. Some are gbk, big5, sjis and cp1252.") from None


@dataclass(frozen=True, kw_only=True)
class DataFlags(ReadingFlags):
    """Data"""

    dataset: tuple[str, ...] = tokens_flag((), "Files, folders, globs or hub ids. NAME#N draws N rows.")
    val_dataset: tuple[str, ...] = validation_flag((), "The same, for validation.")
    cached_dataset: tuple[str, ...] = tokens_flag((), "Folders from `swift export --to_cached_dataset`, or NAME#N.")
    cached_val_dataset: tuple[str, ...] = validation_flag((), "The same, for validation.")
    split_dataset_ratio: float = tokens_flag(0.0, "Share held out if val_dataset is unset.", at_least=0, below=1)
    streaming: bool = order_flag(False, "Read and tokenize the rows while training goes on. It needs max_steps.")
    max_length: int | None = tokens_flag(None, "Token limit of a row. Unset: the model's limit.", at_least=2)
    truncation_strategy: Literal["delete", "left", "right", "split"] = tokens_flag(
        "delete", "What happens to a row over max_length: it is dropped, cut on that side, or if raw text, split."
    )
    loss_scale: str = tokens_flag(
        "default", "What is trained: default, last_round or all. Add +ignore_empty_think, or weights such as +hermes."
    )
    is_binary_loss_scale: bool | None = tokens_flag(None, "True makes every token weight above 0 count as 1.")
    loss_type: str | None = weights_flag(None, "A per-token loss that a plug-in registers. Unset: cross-entropy.")
    model_name: tuple[str, ...] = tokens_flag((), "Fills {{NAME}} in rows: one form, or a Chinese and an English one.")
    model_author: tuple[str, ...] = tokens_flag((), "The same for {{AUTHOR}}.")
    dataset_shuffle: bool = order_flag(True, "Shuffle the rows once, before training.")
    train_dataloader_shuffle: bool = order_flag(True, "Shuffle the rows anew for each epoch.")
    dataloader_drop_last: bool = order_flag(False, "Drop an epoch's last rows unless they fill each rank's batch.")
    dataset_num_proc: int | None = neutral_flag(None, "Processes that tokenize. Unset: automatic.", at_least=1)
    load_from_cache_file: bool = neutral_flag(
        True, "Keep the tokenized rows in SWIFT_CACHE, and reuse them.", aliases=("enable_cache",)
    )
    dataloader_num_workers: int = neutral_flag(1, "Threads per rank that build batches in advance.", at_least=0)
    lazy_tokenize: bool | None = needless("text is tokenized first, to find bad rows, and images at their step")
    add_non_thinking_prefix: bool | None = needless("the model's chat template decides on an empty <think> block")
    padding_side: Literal["left", "right"] | None = needless("the loss is the same wherever the padding is")

    def __post_init__(self) -> None:
        super().__post_init__()
        if len({*self._loss_words()} & {*_SCOPES}) > 1:
            raise UsageError(f"--loss_scale {self.loss_scale} names two of {', '.join(_SCOPES)}. Keep one.")
        if self.truncation_strategy == "split" and self.use_chat_template:
            raise UsageError("--truncation_strategy split is for raw text. Use `swift pt`, or another strategy.")
        for name in ("model_name", "model_author"):
            if len(getattr(self, name)) > 2:
                raise UsageError(f"--{name} takes one form or two. Put quotes around a name that holds spaces.")

    @property
    def cache_key(self) -> str:
        """The values of all flags that can change the prepared rows."""
        return repr({name: getattr(self, name) for name in self.affecting("tokens", "validation")})

    @property
    def train_specs(self) -> tuple[str, ...]:
        return self.dataset + self.cached_dataset

    @property
    def validation_specs(self) -> tuple[str, ...]:
        return self.val_dataset + self.cached_val_dataset

    @property
    def loss_scope(self) -> str:
        return min({*self._loss_words()} & {*_SCOPES}, default="default")

    @property
    def skips_empty_think(self) -> bool:
        return _SKIP_EMPTY_THINK in self._loss_words()

    @property
    def loss_scale_names(self) -> tuple[str, ...]:
        """The scales that weigh tokens, in the order in which they are applied."""
        return tuple(word for word in self._loss_words() if word not in (*_SCOPES, _SKIP_EMPTY_THINK))

    def _loss_words(self) -> list[str]:
        """A plug-in's name keeps its letter case."""
        words = re.split(rf"\+|_with_(?={_SKIP_EMPTY_THINK})", self.loss_scale, flags=re.IGNORECASE)
        return [word.lower() if word.lower() in (*_SCOPES, _SKIP_EMPTY_THINK) else word for word in words]


@dataclass(frozen=True, kw_only=True)
class StreamFlags(DataFlags):
    """Streaming"""

    shuffle_buffer_size: int = order_flag(1000, "Rows of a stream that are shuffled and packed together.", at_least=1)
    interleave_prob: tuple[float, ...] | None = order_flag(
        None, "How often a stream takes a row from each data set, as in 0.7 0.3. Unset: they take turns."
    )
    stopping_strategy: Literal["first_exhausted", "all_exhausted"] | None = order_flag(
        None, "When a stream's epoch ends. Unset: first_exhausted with interleave_prob, and else after every row."
    )

    def check_mixing(self, streams: bool) -> None:
        if not streams and (names := self.changed("interleave_prob", "stopping_strategy")):
            advice = "Otherwise weigh data sets with NAME#N."
            raise UsageError(f"--{names[0]} needs --streaming true and --max_steps. {advice}")
        weights, count = self.interleave_prob, len(self.train_specs)
        if weights is not None and (len(weights) != count or min(weights) <= 0):
            raise UsageError(
                f"--interleave_prob takes a number above 0 for each of the {count} data sets, "
                f"not {' '.join(f'{weight:g}' for weight in weights) or 'none'}."
            )
