"""Decides which model is the reference, and prepares the rows that it scores besides the trained ones."""

import json
import logging
import zlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from swift.config.errors import UsageError
from swift.config.train import TrainArguments
from swift.llm.checkpoint.reference_table import ReferenceTable, media_digest
from swift.llm.data.store.row_store import RowStore, RowWriter
from swift.llm.model.config import is_multimodal
from swift.llm.model.loading.source import ModelSource, check_trainable, find_model
from swift.llm.model.settings import SourceSettings
from swift.llm.tasks.base import ReferenceTask
from swift.llm.train.job import Job, Reference
from swift.llm.train.planning.identity import plugins_digest, weights_digest
from swift.llm.train.planning.resume import locate

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReferenceFlags:
    ref_model: str | None = None
    ref_model_revision: str | None = None
    ref_adapters: tuple[str, ...] = ()


def with_reference(job: Job, args: TrainArguments, max_length: int) -> Job:
    if not isinstance(task := job.task, ReferenceTask):
        return job
    companions = {}
    for store, order, _ in job.splits():
        if rows := task.companions(store, order, max_length):
            with RowWriter(path := store.path.with_name(f"{store.path.name}-companions")) as writer:
                for row in rows:
                    writer.append(row)
            companions[store.path] = RowStore(path)
    job = replace(job, companions=companions)
    if job.stream:
        return replace(job, resident_reference=find_reference(job, args))
    if found := find_reference(job, args):
        media = {store.path: media_digest(store) for store, _, _ in job.splits()}
        job = replace(job, reference=Reference(*found, ReferenceTable(_digest(job, *found), media_digests=media)))
    if job.reference and job.resume:
        job.reference.table.read(job.resume.folder, [store for store, _, _ in job.splits()])
    return job


def _needs_own_reference(args: TrainArguments) -> bool:
    """False where turning the adapter off leaves the reference."""
    flags = args.settings(ReferenceFlags)
    return bool(args.tuner_type != "lora" or flags.ref_model or flags.ref_adapters or args.init_changes_the_base)


def find_reference(job: Job, args: TrainArguments) -> tuple[ModelSource, Path | None] | None:
    """Returns the model and its adapter, or None where turning the adapter off leaves the reference."""
    flags = args.settings(ReferenceFlags)
    if args.adapters and not (flags.ref_model or flags.ref_adapters):
        logger.warning("The reference is --model without --adapters. To start from equal models, add --ref_adapters.")
    elif job.start.weights and not (job.resume or flags.ref_model or flags.ref_adapters):
        flag = "--ref_model" if args.tuner_type == "full" else "--ref_adapters"
        logger.warning("The reference is --model. To start from equal models, add %s %s.", flag, job.start.weights)
    if not _needs_own_reference(args):
        return None
    source, adapter = _other_model(job, args, flags) if flags.ref_model else job.source, None
    if flags.ref_adapters:
        from swift.llm.model.adapters.tuning import check_adapter  # It is slow to import.

        if not ((adapter := locate(flags.ref_adapters[0])) / "adapter_config.json").is_file():
            raise UsageError(f"--ref_adapters {flags.ref_adapters[0]} is no folder with a LoRA adapter in it.")
        check_adapter(source, adapter)
    return source, adapter


def _other_model(job: Job, args: TrainArguments, flags: ReferenceFlags) -> ModelSource:
    settings = args.settings(SourceSettings, model=flags.ref_model, model_revision=flags.ref_model_revision)
    try:
        source = replace(find_model(settings, with_weights=not args.dry_run), overrides=job.source.overrides)
    except UsageError as error:
        raise UsageError(str(error).replace("--model", "--ref_model").replace("--adapters", "--ref_adapters")) from None
    check_trainable(source, config := source.config())
    if source.tokenizer().get_vocab() != job.source.tokenizer().get_vocab():
        raise UsageError(
            f"--ref_model {source.name} has another tokenizer than --model, so it cannot score its tokens."
        )
    if job.data.dummies and not (is_multimodal(config) and config.model_type == job.source.config().model_type):
        raise UsageError(f"--ref_model {source.name} is of another kind than --model, so it cannot take its images.")
    return source


def _digest(job: Job, source: ModelSource, adapter: Path | None) -> str:
    overrides, limits = source.overrides, asdict(job.media_limits) | {"url_timeout": None}
    facts: list[object] = [asdict(job.loading) | {"attn_impl": None, "experts_impl": None}, limits, overrides.rope]
    facts += [plugins_digest(overrides.plugins), adapter and weights_digest(adapter)]
    return f"{weights_digest(source.folder)}-{zlib.crc32(json.dumps(facts, default=str).encode()):08x}"
