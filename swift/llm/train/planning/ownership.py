"""Decides whether a checkpoint was written by this job, and names the flags that say otherwise."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from swift.config.errors import UsageError
from swift.config.train import TrainArguments
from swift.llm.checkpoint.format import JOB, Checkpoint, DamagedError, is_foreign, read_metadata
from swift.llm.data.settings import DataSettings
from swift.llm.data.store.cache import prepare_cached
from swift.llm.data.store.request import DataRequest, StreamLimit
from swift.llm.model.config import default_dtype
from swift.llm.model.loading.preprocessor import Preprocessor
from swift.llm.model.loading.source import ModelSource
from swift.llm.tasks.base import Task
from swift.llm.train.job import Placement
from swift.llm.train.planning.deepspeed_config import adopt_settings
from swift.llm.train.planning.identity import (
    Identity,
    data_digest,
    describe,
    differing,
    plain_flags,
    plugins_digest,
    weights_digest,
)
from swift.llm.train.planning.steps import plan_schedule, rows_per_step


@dataclass
class Ownership:
    """`placement` may have to start the ranks, so it is called only where the flags alone do not decide."""

    args: TrainArguments
    task: Task[Any]
    source: ModelSource
    identity: Identity
    placement: Callable[[], Placement]
    lost_adapter: str | None = None  # The adapter at this path is gone, and so can be compared only by name.
    _fingerprints: dict[tuple[str, StreamLimit | None], str] = field(default_factory=dict)
    _digest_of: Callable[[Path], str] = field(default_factory=lambda: cache(weights_digest))

    def differences(self, folder: Path) -> list[str] | None:
        """The list is empty for this job's own checkpoint, and None for one whose records are too damaged to tell."""
        if is_foreign(folder) and not (folder / JOB).exists():
            return ["another program wrote it"]
        try:
            checkpoint = read_metadata(folder)
        except DamagedError:
            return None
        if self.lost_adapter and not began_from(checkpoint, self.lost_adapter):
            return [describe("adapters", next(iter(checkpoint.args.get("adapters") or ()), None))]
        theirs = self.recorded_identity(checkpoint)
        names = [name for name in differing(self.identity, theirs) if not self._resolves_alike(name, checkpoint)]
        if names or checkpoint.job.identity or self._has_same_rows(checkpoint):
            return [describe(name, theirs[name]) for name in names]
        ours = json.loads(json.dumps({name: getattr(self.args, name) for name in self.args.affecting("tokens")}))
        named = [describe(name, checkpoint.args[name]) for name in differing(ours, checkpoint.args)]
        return named or ["--dataset had other contents"]

    def is_past_the_end(self, checkpoint: Checkpoint) -> bool:
        """Says whether the checkpoint has more steps than this job asks for."""
        state = checkpoint.state
        steps_per_epoch = round(state.global_step / state.epoch) if state.epoch else state.global_step
        return state.global_step > plan_schedule(self.args, max(1, steps_per_epoch), validates=False).steps

    def has_same_length(self, checkpoint: Checkpoint) -> bool:
        ours = {name: getattr(self.args, name) for name in self.args.affecting("length")}
        return not differing(ours, checkpoint.args)

    def recorded_identity(self, checkpoint: Checkpoint) -> Identity:
        """A checkpoint that names no task is from a release that had only one."""
        return {"task": "sft"} | (checkpoint.job.identity or self._identity_from_args(checkpoint.args))

    def _resolves_alike(self, name: str, checkpoint: Checkpoint) -> bool:
        """Some flags differ as given, and yet come to what the checkpoint was trained with."""
        if name == "torch_dtype":
            ours = self.identity[name] or default_dtype(self.source.config(), self.placement().on_gpu)
            return bool(ours == checkpoint.args.get(name))
        if name == "dataset" and self.args.streams and not checkpoint.state.stream:
            return bool(self._digest_of_every_file == checkpoint.job.identity.get(name))
        if name in self.args.affecting("batch"):
            rows, ranks = checkpoint.state.rows_per_step, checkpoint.state.ranks or 1
            return rows == self._rows_per_step(ranks) or rows == self._rows_per_step(self.placement().ranks)
        return False

    @cached_property
    def _digest_of_every_file(self) -> str:
        """Releases that prepared a stream before step 1 sampled all of its files."""
        return data_digest(self.args, samples_every_file=True)

    def _rows_per_step(self, ranks: int) -> int:
        return rows_per_step(adopt_settings(self.args, ranks), ranks)

    def _identity_from_args(self, recorded: dict[str, Any]) -> Identity:
        """A checkpoint without job.json has only its flags. Its tokens are compared by their fingerprint instead."""
        names = [name for name in self.args.affecting("order", "batch", "weights") if name in recorded]
        try:
            flags: dict[str, Any] = {"dataset": self.args.train_specs}
            flags |= {name: recorded[name] for name in (*names, "max_steps") if name in recorded}
            then = TrainArguments(**flags)
        except UsageError:
            return {"model": recorded.get("model")}
        identity = {name: value for name, value in plain_flags(then).items() if name in names}
        for name in ("model", "model_revision", "adapters", "external_plugins"):
            identity.pop(name, None)
        # These were recorded with their automatic values filled in.
        if not self.identity["packing_length"]:
            identity.pop("packing_length", None)
        expands = self.args.new_special_tokens or {"all-embedding", "all-norm"} & {*self.args.modules_to_save}
        if expands and recorded.get("resume_from_checkpoint"):
            identity.pop("modules_to_save", None)
        return identity | self._files_named_by(then)

    def _files_named_by(self, then: TrainArguments) -> Identity:
        """The files' contents were not recorded, so they are read again. Missing ones are compared by name."""
        identity: Identity = {}
        model = Path(then.model)
        if model.is_absolute() and model.is_dir():
            identity["model"] = self._digest_of(model)
        elif then.model != self.source.name and (self.source.repository or not _is_moved(model, self.source.folder)):
            identity["model"] = then.model
        if then.model_revision != self.args.model_revision and self.source.repository:
            identity["model"] = f"{then.model}@{then.model_revision or 'main'}"
        adapter = Path(then.adapters[0]).expanduser() if then.adapters else None
        if adapter is None or not self.args.adapters:
            identity["adapters"] = adapter and str(adapter)
        elif (adapter / "adapter_config.json").is_file():
            identity["adapters"] = self._digest_of(adapter)
        plugins = [Path(name).expanduser() for name in then.external_plugins]
        if all(path.is_file() for path in plugins):
            identity["external_plugins"] = plugins_digest(plugins)
        return identity

    def _has_same_rows(self, checkpoint: Checkpoint) -> bool:
        """Tokenizes this job's data as the checkpoint's run would have. Training then finds the rows in the cache."""
        args, state = self.args, checkpoint.state
        taken = (checkpoint.args.get("max_steps") or 0) * state.rows_per_step
        tokens = taken * (checkpoint.args.get("packing_length") or 0)
        limit = StreamLimit(taken, tokens) if args.streaming and taken > 0 else None
        if (key := (state.first_started, limit)) not in self._fingerprints:
            preprocessor = Preprocessor.of(self.source, args.media_limits, args.use_chat_template)
            length = preprocessor.max_length(args.max_length or args.max_model_len)
            now = datetime.fromisoformat(state.first_started) if state.first_started else datetime.now()
            settings, tokenizer, vision = args.settings(DataSettings), preprocessor.tokenizer, preprocessor.vision
            with tempfile.TemporaryDirectory() as scratch:
                request = DataRequest(settings, self.task, tokenizer, length, Path(scratch), now, vision, limit)
                self._fingerprints[key] = prepare_cached(request).train.fingerprint
        return self._fingerprints[key] == state.data_fingerprint


def began_from(checkpoint: Checkpoint, adapter: str) -> bool:
    recorded = checkpoint.args.get("adapters") or ()
    return any(Path(one).expanduser().resolve() == Path(adapter).expanduser().resolve() for one in recorded)


def _is_moved(recorded: Path, folder: Path) -> bool:
    is_hub_id = not recorded.is_absolute() and len(recorded.parts) > 1
    return not is_hub_id and recorded.name == folder.name
