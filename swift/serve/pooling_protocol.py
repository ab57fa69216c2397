"""Validates the bodies of requests for vectors, scores and classes, in OpenAI's and vLLM's forms."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, StrictInt, StrictStr

from swift.serve.protocol import Body

MOST_TEXTS = 2048  # OpenAI's limit.


class Parts(BaseModel):
    """A document in Cohere's form, or with images in vLLM's."""

    model_config = ConfigDict(extra="forbid")

    content: StrictStr | list[dict[str, Any]] = Field(validation_alias=AliasChoices("content", "text"))


Item = StrictStr | Parts
Items = Item | Annotated[list[Item], Field(min_length=1, max_length=MOST_TEXTS)]
_Inputs = Annotated[list[StrictStr | list[StrictInt]], Field(max_length=MOST_TEXTS)]


class PooledBody(Body):
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)
    truncation_side: Literal["left", "right"] = "right"


class TextsBody(PooledBody):
    # ms-swift's clients send a chat as the input.
    input: StrictStr | list[StrictInt] | _Inputs | list[dict[str, Any]] | None = None
    messages: list[dict[str, Any]] | None = None


class EmbeddingBody(TextsBody):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    prompt_name: str | None = Field(None, validation_alias=AliasChoices("prompt_name", "input_type"))


class ClassifyBody(TextsBody):
    use_activation: bool | None = None


class PairsBody(PooledBody):
    use_activation: bool | None = None
    instruction: str | None = None


class ScoreBody(PairsBody):
    queries: Items = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: Items = Field(validation_alias=AliasChoices("documents", "text_2", "data_2", "items"))


class RerankBody(PairsBody):
    query: Item
    documents: Items
    top_n: int = Field(0, ge=0)
    return_documents: bool = True
