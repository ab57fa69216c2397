"""Works out a classifier's outputs from its rows' labels, and turns a label into targets."""

import logging
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from swift.config.errors import UsageError
from swift.config.pooling.spec import MOST_CLASSES, ProblemType
from swift.llm.data.bad_rows import BadRowError, quote
from swift.llm.data.values import as_text, is_missing
from swift.llm.tasks.pooling.rows import as_number, as_several

logger = logging.getLogger(__name__)

SINGLE: ProblemType = "single_label_classification"
MULTI: ProblemType = "multi_label_classification"
_MOST_WORDS_A_ROW = 0.5  # Among more than a few rows, labels that hardly ever repeat are no classes.


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...]
    problem_type: ProblemType

    @cached_property
    def _by_name(self) -> dict[str, int]:
        return {name.casefold(): index for index, name in enumerate(self.names)}

    def targets(self, label: object) -> tuple[float, ...]:
        """A class's index, the indices of several classes, or a regression's values."""
        items = _items(label, self.problem_type)
        if self.problem_type == MULTI:
            chosen = set(map(self.index, items))
            return tuple(float(index in chosen) for index in range(len(self.names)))
        if self.problem_type == SINGLE and len(items) == 1:
            return (self.index(items[0]),)
        if self.problem_type == SINGLE and items:
            raise BadRowError(f"the label {quote(label)} is a list. Set --problem_type {MULTI}, or give one class.")
        if not items:
            raise BadRowError("the label is empty. Fill it in, or remove the row.")
        numbers = tuple(number for item in items if (number := as_number(item)) is not None)
        if not len(numbers) == len(items) == len(self.names):
            count = f"{len(self.names)} numbers" if len(self.names) > 1 else "a number"
            raise BadRowError(f"the label is {quote(label)}, and this regression needs {count}.")
        return numbers

    def index(self, item: str) -> int:
        if (index := self._by_name.get(item.casefold())) is not None:
            return index
        if (index := _as_index(item)) is None:
            known = ", ".join(self.names[:10]) + (", ..." if len(self.names) > 10 else "")
            raise BadRowError(f"the class {quote(item)} is in no training row. The classes are: {known}.")
        if not 0 <= index < len(self.names):
            raise BadRowError(f"the label {item} is out of range: the classes are 0 to {len(self.names) - 1}.")
        return index


@dataclass
class LabelSurvey:
    """Counts the labels of the training rows, and remembers where each of validation's first stands."""

    problem_type: ProblemType | None
    counts: Counter[str] = field(default_factory=Counter)
    widths: Counter[int] = field(default_factory=Counter)
    first_places: dict[str, str] = field(default_factory=dict)
    in_validation: dict[str, str] = field(default_factory=dict)
    first_list: str | None = None
    fractions: int = 0

    def add(self, label: object, source: str, held_out: bool) -> None:
        items = _items(label, self.problem_type)
        if held_out:
            self.in_validation |= {item: source for item in items if item not in self.in_validation}
            return
        self.widths[len(items)] += 1
        self.first_list = self.first_list or (source if len(items) > 1 else None)
        self.fractions += any(_is_fraction(item) for item in items)
        if self.problem_type != "regression" and len(self.counts) <= MOST_CLASSES:
            self.counts.update(items)
            self.first_places |= {item: source for item in items if item not in self.first_places}

    def classes(self, count: int | None, given: tuple[str, ...], of_the_model: tuple[str, ...]) -> Classes:
        """`count` and `given` come from the flags. The model's own classes are kept if the rows fit them."""
        problem_type = self.problem_type or self._problem_type(count or len(given))
        if problem_type == "regression":
            width = count or len(given) or next((width for width, _ in self.widths.most_common() if width), 1)
            return Classes(given or _numbered(width), problem_type)
        classes = Classes(given or self._names(count, of_the_model), problem_type)
        if len(classes.names) < 2 and problem_type == SINGLE:
            raise UsageError(f"The training rows have only the class {classes.names[0]}. A classifier needs two.")
        self._warn_of_untrained(classes)
        return classes

    def _problem_type(self, count: int) -> ProblemType:
        if count == 1 or (self.fractions > 0.1 * self.widths.total() and (not count or self.first_list)):
            return "regression"
        if (
            self.first_list
            and sum(rows for width, rows in self.widths.items() if width > 1) > 0.1 * self.widths.total()
        ):
            raise UsageError(f"{self.first_list}: the label is a list. Set --problem_type to {MULTI} or regression.")
        return SINGLE

    def _names(self, count: int | None, of_the_model: tuple[str, ...]) -> tuple[str, ...]:
        words = Counter({item: rows for item, rows in self.counts.items() if as_number(item) is None or item.isalpha()})
        if len(self.counts) > MOST_CLASSES or len(words) > max(100, _MOST_WORDS_A_ROW * self.counts.total()):
            raise UsageError(
                f"The labels have {len(self.counts):,} values, too many for classes. Is it the right column?"
            )
        kept = of_the_model if count in (None, len(of_the_model)) else ()
        if words.total() <= 0.1 * self.counts.total():  # A few words among numbers are faults of their rows.
            highest = max((index for item in self.counts if (index := _as_index(item)) is not None), default=0)
            if not count and highest >= min(MOST_CLASSES, max(1000, 10 * len(self.counts))):
                place = next(self.first_places[item] for item in self.counts if _as_index(item) == highest)
                raise UsageError(f"{place}: the label {highest} would make that many classes. Give --num_labels.")
            return (
                kept if highest < len(kept) and (count or highest + 1 == len(kept)) else _numbered(count or highest + 1)
            )
        spellings: dict[str, str] = {}
        for item, _ in self.counts.most_common():
            spellings.setdefault(item.casefold(), item)
        if spellings.keys() <= {name.casefold() for name in kept}:
            return kept
        if count not in (None, len(spellings)):
            rarest = min(self.counts, key=self.counts.__getitem__)
            raise UsageError(
                f"--num_labels is {count}, and the training rows have {len(spellings)} classes. The rarest is "
                f"{quote(rarest)}, at {self.first_places[rarest]}. Leave the flag out, or give --class_names."
            )
        return tuple(spellings[key] for key in sorted(spellings))

    def _warn_of_untrained(self, classes: Classes) -> None:
        trained = set(_indices(classes, self.counts))
        for item, source in self.in_validation.items():
            if {*_indices(classes, [item])} - trained:
                logger.warning("%s: the class %s is in validation, and in no training row.", source, quote(item))


def _items(label: object, problem_type: ProblemType | None) -> list[str]:
    """A table may list several classes with commas, semicolons or bars between them."""
    if is_missing(label):
        return []
    items = as_several(label)
    if problem_type == MULTI and items == [label] and isinstance(label, str):
        items = re.split("[,;|]", label)
    return [text for item in items if (text := as_text(item, "the label").strip())]


def _as_index(item: str) -> int | None:
    number = as_number(item)
    return int(number) if number is not None and number.is_integer() else None


def _is_fraction(item: str) -> bool:
    return as_number(item) is not None and _as_index(item) is None


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{index}" for index in range(count))


def _indices(classes: Classes, items: Iterable[str]) -> Iterable[int]:
    for item in items:
        try:
            yield classes.index(item)
        except BadRowError:
            continue
