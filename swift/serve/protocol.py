"""Validates request bodies. A field that asks for an unsupported feature is refused, and never ignored."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr, ValidationError, model_validator

from swift.llm.infer.constraints.options import FIELDS, Constraints
from swift.llm.infer.messages import RequestError

_Stop = Annotated[str, Field(max_length=256)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: str | None = None
    user: str | None = None  # It does not affect the answer.

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, body: Any) -> Any:
        return {name: value for name, value in body.items() if value is not None} if isinstance(body, dict) else body

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            cause = "it is not supported" if first["type"] == "extra_forbidden" else first["msg"]
            raise RequestError(f"{first['loc'][0] if first['loc'] else 'The body'}: {cause}.") from None


class _Common(Body):
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    seed: int | None = None
    n: int = Field(1, ge=1, le=128)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # `constraints` checks these.
    response_format: Any = None
    logit_bias: Any = None
    # These fields do not affect the answer, or accept only the value that asks for nothing.
    metadata: dict[str, Any] | None = None
    store: Literal[False] = False
    num_beams: Literal[1] = 1
    best_of: Literal[1] = 1

    def constraints(self) -> Constraints:
        return Constraints.read({name: getattr(self, name) for name in self.model_fields_set if name in FIELDS})


class ChatBody(_Common):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    tools: list[dict[str, Any]] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    separate_reasoning: bool | None = None
    images: list[Any] = []
    videos: list[Any] = []


class CompletionBody(_Common):
    prompt: StrictStr | list[StrictInt] | Annotated[list[StrictStr | list[StrictInt]], Field(max_length=1024)]
    max_tokens: int | None = Field(16, ge=1)
    logprobs: int | None = Field(None, ge=0)
    echo: Literal[False] = False

    @property
    def prompts(self) -> list[Any]:
        is_several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if is_several else [self.prompt]


RequestBody = ChatBody | CompletionBody
