"""The constraints of `swift infer`: its flags, which a row's columns of the same names overrule."""

import asyncio
from collections.abc import Mapping
from typing import Any

from swift.config.constraints import ConstraintFlags
from swift.config.errors import UsageError
from swift.llm.infer.constraints.grammars import check_schema
from swift.llm.infer.constraints.options import FIELDS, Constraints
from swift.llm.infer.messages import RequestError


def constraints_of(flags: ConstraintFlags, columns: Mapping[str, Any] | None = None) -> Constraints:
    return Constraints.read_short({name: getattr(flags, name) for name in FIELDS} | dict(columns or {}))


def check_constraints(flags: ConstraintFlags) -> None:
    """Refuses bad flags before any weights are loaded."""
    try:
        asyncio.run(check_schema(constraints_of(flags)))
    except RequestError as error:
        raise UsageError(str(error)) from None
