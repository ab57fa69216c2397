"""Reads the rows that training reads, with or without their labels, and builds their result lines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from swift.config.pooling.spec import PoolingSpec
from swift.llm.data import columns
from swift.llm.data.bad_rows import BadRowError, quote
from swift.llm.data.chat.conversation import Conversation, ParseOptions, named_columns, parse_conversation
from swift.llm.data.records import Record
from swift.llm.data.values import is_missing
from swift.llm.infer.batch.questions import Asked, messages_as_given, other_columns
from swift.llm.infer.pooling.outputs import OutputReader, Values
from swift.llm.infer.pooling.prompts import Text
from swift.llm.tasks.pooling.labels import MULTI
from swift.llm.tasks.pooling.rows import PooledRow, as_number, as_several, paired
from swift.llm.tasks.pooling.seq_cls import classes_of, classified_text

_EXPECTED = "text, or messages, or sentence1 and sentence2, or query and documents, or query, positive and negative"
_OTHER_NAMES = {"documents": "positives", "chosen": "positive", "rejected": "negative"}
_OF_A_LIST = ("documents", "positive", "neg", "hard_neg")
_NO_LABEL = "-1"  # Published test sets hide their labels so.


@dataclass(frozen=True)
class PooledQuestion(Asked):
    texts: tuple[Text, ...] = ()
    is_list: bool = False  # The response has a score for each document, even if there is only one.

    @classmethod
    def of(cls, record: Record, parsing: ParseOptions, system: str | None, spec: PoolingSpec) -> Self:
        row: Any = {}
        label, asked = None, cls(record.source, {})
        try:
            named = named_columns(row := record.decode(), parsing.columns, pooled=True)
            parse = partial(parse_conversation, default_system=system, options=replace(parsing, columns={}))
            own = PooledRow({_OTHER_NAMES.get(columns.plain(k), k): v for k, v in named.items()}, parse, _EXPECTED)
            if spec.task_type == "seq_cls":
                label = _given_label(own, spec)  # It stays as it is if the model lacks it, and then counts as wrong.
                label = label if label is None else _as_response(label, spec)
                asked = replace(asked, texts=(Text(classified_text(own)),))
            else:
                asked, label = asked._with_documents(own, spec, set(map(columns.plain, named)))
        except BadRowError as error:
            asked = replace(asked, fault=str(error))
        messages = messages_as_given(row)
        return replace(asked, kept=other_columns(row, None, "probs") | {"labels": label, "messages": messages})

    def line(self, outcome: Sequence[Values] | str, outputs: OutputReader) -> dict[str, Any]:
        """`outcome` is the engine's values for each text, or an error message."""
        if isinstance(outcome, str):
            return {"response": None, **self.kept, "error": f"{self.source}: {outcome}"}
        if outputs.spec.task_type == "embedding" and outcome[1:]:
            responses = [outputs.similarity(outcome[0], document) for document in outcome[1:]]
        else:
            responses = list(map(outputs.response, outcome))
        has_classes = outputs.spec.problem_type not in (None, "regression")
        probabilities = {"probs": outputs.probabilities(outcome[0]).tolist()} if has_classes else {}
        return {"response": responses if self.is_list else responses[0], **probabilities, **self.kept}

    def _with_documents(self, row: PooledRow, spec: PoolingSpec, names: set[str]) -> tuple[Self, Any]:
        query, positives, negatives = row.first(), row.positives(required=False), row.negatives()
        is_answered = spec.ranks and query.messages[-1].role == "assistant" and not positives
        if spec.ranks and not is_answered:
            positives = row.positives()
        if "documents" in names and len(positives) < len(as_several(row.row["positives"])):
            raise BadRowError('a text in "documents" is empty, so the scores would not line up with them.')
        documents, relevant = [*positives, *negatives], len(positives) + is_answered
        count, label = len(documents) + is_answered, _relevance(row) if documents or is_answered else None
        is_list = count > 1 or (count == 1 and not label and any(name.startswith(_OF_A_LIST) for name in names))
        if negatives and (is_answered or label in (None, [1])):
            label = [1] * relevant + [0] * len(negatives)
        if label and len(label) != count:
            raise BadRowError(f"the row has {len(label)} labels for {count} documents.")
        if is_answered:  # A reward model's row is a chat, with the rejected answers as its negatives.
            question = replace(query, messages=query.messages[:-1])
            texts = [Text(query), *ranked_texts(spec, question, negatives)]
        else:  # Training gives both texts of a labelled pair the same prompt.
            texts = ranked_texts(spec, query, documents, is_symmetric=not is_list)
        return replace(self, texts=tuple(texts), is_list=is_list), label if is_list or not label else label[0]


def ranked_texts(
    spec: PoolingSpec, query: Conversation, documents: Sequence[Conversation], is_symmetric: bool = False
) -> list[Text]:
    """A reranker reads the query with each document. An embedding model reads it alone, and first."""
    if spec.task_type != "embedding":
        return [Text(paired(query, document)) for document in documents]
    first, others = (None, None) if is_symmetric else ("query", "document")
    return [Text(query, first), *(Text(document, others) for document in documents)]


def _given_label(row: PooledRow, spec: PoolingSpec) -> Any:
    try:
        label = row.label()
    except BadRowError:
        return None
    if is_missing(label) or not (text := str(label).strip()):
        return [] if label is not None and spec.problem_type == MULTI else None
    is_hidden = text == _NO_LABEL and spec.problem_type != "regression" and text not in spec.class_names
    return None if is_hidden else label


def _as_response(label: object, spec: PoolingSpec) -> Any:
    assert spec.problem_type is not None
    return OutputReader(spec).as_response(classes_of(spec.class_names, spec.problem_type).targets(label))


def _relevance(row: PooledRow) -> list[Any] | None:
    """A label for each document. A column such as `category` describes a row here, and labels nothing."""
    cells: Mapping[str, Any] = {columns.plain(name): value for name, value in row.row.items()}
    given = (cells.get(name) for name in ("label", "labels", "score", "similarity_score"))
    if (label := next((one for one in given if not is_missing(one) and str(one).strip()), None)) is None:
        return None
    if None in (numbers := list(map(as_number, as_several(label)))):
        raise BadRowError(f"the label is {quote(label)}, and must be a number for each document.")
    return numbers or None
