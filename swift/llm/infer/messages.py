"""The requests that go to an engine and the answers that come back, for every backend."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from swift.llm.data.media_references import MediaKind


class RequestError(Exception):
    """One request has failed, and the others go on. `status` is its HTTP status."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


@dataclass(frozen=True)
class EncodedMedia:
    """An image or a video, whose files are in base64 since the engine may be on another machine."""

    kind: MediaKind
    files: tuple[str, ...]
    in_frames: bool = False


@dataclass(frozen=True)
class Prompt:
    ids: tuple[int, ...]
    length: int  # The length counts the tokens that images and videos expand to.
    text: str = ""
    media: tuple[EncodedMedia, ...] = ()


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = False
    ignore_eos: bool = False
    logprobs: int | None = None  # This many of the likeliest alternatives are given with each token's log-probability.
    logit_bias: tuple[tuple[int, float], ...] = ()
    return_token_ids: bool = False
    grammar: str | None = None  # The answer must match this grammar, in llguidance's Lark.


@dataclass(frozen=True)
class Weights:
    """A version of a model that is being trained: an adapter or whole weights, in a folder of a name of its own."""

    folder: Path
    is_adapter: bool


@dataclass(frozen=True)
class Request:
    label: str  # Failure reports name the request by this label.
    prompt: Prompt
    sampling: Sampling
    adapter: str | None = None
    decode: Callable[[list[int]], str] | None = None
    hidden: tuple[str, ...] = ()  # These stop and padding tokens are removed from the text.
    weights: Weights | None = None  # An engine takes these over before it answers.
    group: int | None = None  # Requests of one group have one prompt, and go to one engine, which computes it once.
    is_complete: Callable[[str], bool] | None = None  # An answer that stops by itself and fails this is an error.
    pair: tuple[str, str] | None = None  # vLLM is given these two texts where it needs token types.


@dataclass(frozen=True)
class Token:
    text: str
    logprob: float
    top: tuple[tuple[str, float], ...] = ()


@dataclass(frozen=True)
class Piece:
    text: str = ""
    tokens: tuple[Token, ...] = ()
    finish_reason: str | None = None
    generated: int | None = None  # This is the number of tokens in the whole answer so far.
    ids: tuple[int, ...] = ()
    remote_engine: int = 0  # A rollout server says which of its engines answered.
    values: tuple[float, ...] = ()  # A model that does not generate gives its logits or its pooled state.


@dataclass
class Answer:
    texts: list[str] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    finish_reason: str | None = None
    generated: int = 0
    ids: list[int] = field(default_factory=list)
    engine: int = 0
    remote_engine: int = 0
    values: tuple[float, ...] = ()

    @property
    def text(self) -> str:
        return "".join(self.texts)

    def add(self, piece: Piece) -> None:
        self.texts.append(piece.text)
        self.tokens += piece.tokens
        self.ids += piece.ids
        self.remote_engine, self.values = piece.remote_engine, piece.values
        self.finish_reason = piece.finish_reason or self.finish_reason
        self.generated = piece.generated or self.generated


def as_openai_logprobs(tokens: list[Token] | tuple[Token, ...]) -> dict[str, object]:
    def entry(text: str, logprob: float) -> dict[str, object]:
        return {"token": text, "logprob": logprob, "bytes": list(text.encode(errors="replace"))}

    content = [entry(one.text, one.logprob) | {"top_logprobs": [entry(*top) for top in one.top]} for one in tokens]
    return {"content": content}
