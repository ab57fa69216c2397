"""Finds the callbacks that the flags name, and the events that they have methods for."""

from typing import Any

import transformers

from swift.callbacks import callbacks_map, extra_callbacks
from swift.config.errors import UsageError
from swift.system.plugin_lines import defined_at
from swift.system.plugins import registered_as

EVENTS = (
    *("on_init_end", "on_train_begin", "on_epoch_begin", "on_step_begin", "on_step_end", "on_epoch_end"),
    *("on_log", "on_evaluate", "on_save", "on_train_end"),
)


def chosen_callbacks(names: tuple[str, ...]) -> list[Any]:
    return [*(registered_as(callbacks_map, name, "--callbacks") for name in names), *extra_callbacks]


def events_of(callback: Any) -> set[str]:
    """The methods that a callback or its class has of its own."""
    kind = callback if isinstance(callback, type) else type(callback)
    inherited = vars(transformers.TrainerCallback)
    return {name for name in dir(kind) if name.startswith("on_") and getattr(kind, name) is not inherited.get(name)}


def checked_events(names: tuple[str, ...]) -> frozenset[str]:
    """Refuses a callback that waits for an event that never comes."""
    events: set[str] = set()
    for callback in chosen_callbacks(names):
        if not (own := events_of(callback)):
            raise UsageError(f"The callback {callback!r} has none of the methods {', '.join(EVENTS)}.")
        if absent := sorted(own - {*EVENTS}):
            place = defined_at(getattr(callback, absent[0]))
            raise UsageError(f"{absent[0]} ({place}) would never be called. The events are {', '.join(EVENTS)}.")
        events |= own
    return frozenset(events)
