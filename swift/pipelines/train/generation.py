"""A rank answers its share of the validation rows, prompted, sampled and parsed as `swift infer` would."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import swift.ray
from swift.llm.data.bad_rows import BadRowError
from swift.llm.infer.batch.questions import Question
from swift.llm.infer.engines.local.generation import Generation
from swift.llm.infer.engines.local.inputs import as_sequence
from swift.llm.infer.engines.local.lockstep import LockstepRunner, Stopped
from swift.llm.infer.engines.local.scheduler import Scheduler
from swift.llm.infer.messages import Answer, Request, RequestError
from swift.llm.infer.prompts import Prompter
from swift.llm.model.config import kv_cache_bytes_per_token
from swift.llm.model.ordinary_forward import ordinary_forward
from swift.llm.parallel.device_memory import free_bytes
from swift.llm.train.trainer import Trainer
from swift.pipelines.train.questions import ValidationQuestions

_ROWS_AT_ONCE = 128
_KV_CACHE_SHARE = 0.25  # Merging batches copies the KV cache, and prefill and gathered weights need memory too.

Line = dict[str, Any]


@dataclass(frozen=True)
class _Asked:
    question: Question
    request: Request
    answer: Answer


def answer_rows(
    trainer: Trainer, questions: ValidationQuestions, note: Callable[[str], None]
) -> dict[int, Line] | None:
    job, parallel, model = trainer.job, trainer.parallel, trainer.objective.base
    prompter = Prompter(questions.prompting, job.source, None, job.recorded_args)
    bytes_per_token = kv_cache_bytes_per_token(model.config, trainer.dtype.itemsize)
    room = _KV_CACHE_SHARE * free_bytes(parallel.device) // bytes_per_token
    shares_weights = job.engine.shards_weights
    runner = LockstepRunner(model, trainer.engine, parallel, trainer.loader, shares_weights, _progress_and_vote)
    scheduler, at_once = Scheduler(model, int(room), runner), job.memory.per_device_eval_batch_size or _ROWS_AT_ONCE
    lines: dict[int, Line] = {}
    running: dict[int, _Asked] = {}

    def advance() -> None:
        scheduler.step()
        for index in [index for index, asked in running.items() if asked.answer.finish_reason]:
            lines[index] = _line(running.pop(index), prompter)

    trainer.objective.eval()
    try:
        with ordinary_forward(trainer.objective):
            for index, question in questions.share(parallel.rank, parallel.size):
                note(f"reading {question.source}")
                try:
                    running[index] = _ask(question, prompter, (job.seed << 32 | index) % 2**63, scheduler)
                except (BadRowError, RequestError) as error:
                    lines[index] = question.line(str(error))
                note("")
                while len(running) >= at_once:
                    advance()
            while running:
                advance()
            runner.finish()
    except Stopped:
        return None
    return lines


def _ask(question: Question, prompter: Prompter, seed: int, scheduler: Scheduler) -> _Asked:
    if question.conversation is None:
        raise BadRowError(question.fault)
    prompt, preprocessor = prompter.of_conversation(question.conversation, question.source), prompter.preprocessor
    request, answer = prompter.request(question.source, prompt, seed=seed, include_stop_str_in_output=True), Answer()
    sequence = as_sequence(prompt, preprocessor.vision)
    scheduler.add(Generation(sequence, request.sampling, None, preprocessor.tokenizer, answer.add))
    return _Asked(question, request, answer)


def _line(asked: _Asked, prompter: Prompter) -> Line:
    question, text = asked.question, asked.answer.text
    assert question.conversation is not None
    for token in asked.request.hidden:
        text = text.replace(token, "")
    reply = prompter.parser(question.conversation, asked.request.prompt).feed(text, is_last=True)
    return question.line(Answer([text]), reply=reply)


def _progress_and_vote() -> bool:
    swift.ray.progress()
    return swift.ray.interrupted()
