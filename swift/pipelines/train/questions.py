"""The validation rows as questions: what the driver prepares once, and the ranks answer at each validation."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from swift.llm.data.chat.conversation import ParseOptions
from swift.llm.data.records import Record
from swift.llm.infer.batch.questions import Question

if TYPE_CHECKING:
    from swift.llm.infer.prompts import PromptSettings


@dataclass(frozen=True)
class ValidationQuestions:
    path: Path
    parsing: ParseOptions
    prompting: "PromptSettings"

    def write(self, records: Iterable[Record]) -> None:
        with self.path.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps([record.source, record.text]) + "\n" for record in records)

    def share(self, rank: int = 0, ranks: int = 1) -> Iterator[tuple[int, Question]]:
        with self.path.open(encoding="utf-8") as file:
            for index, line in enumerate(file):
                if index % ranks == rank:
                    yield index, Question.of(Record(*json.loads(line)), self.parsing, self.prompting.system)
