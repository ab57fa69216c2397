"""Schemas whose every instance is short, so that even a random model finishes its answer."""

from enum import Enum
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class Size(Enum):
    SMALL = "small"
    LARGE = "large"


class Item(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str = Field(max_length=4)
    size: Size
    count: int | None = Field(None, ge=1, le=9)


class Order(BaseModel):
    model_config = ConfigDict(extra="forbid")

    kind: Literal["order"]
    items: list[Item] = Field(min_length=1, max_length=2)
    size: Size | None
    paid: bool


ORDER = Order.model_json_schema()


def function(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
