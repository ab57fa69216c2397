"""Samples the groups of one rollout, and has each rewarded as soon as it is whole."""

import asyncio
import json
import re
import time
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swift.config.errors import SwiftError
from swift.llm.checkpoint.rollouts import Rollouts
from swift.llm.data.bad_rows import located
from swift.llm.data.store.row_store import RowStore
from swift.llm.infer.messages import Answer, Request, RequestError, Weights
from swift.llm.infer.prompts import Prompter
from swift.llm.infer.supervision.pool import EnginePool
from swift.pipelines.grpo.rewards import RewardRole

_OPEN_THOUGHT, _TOKENS_OF_A_TAG = re.compile(r"<think>\s*$"), 12


@dataclass(frozen=True)
class Group:
    row: int
    answers: list[Answer]
    rewards: NDArray[np.float64]


@dataclass
class Sampler:
    """It keeps what it has sampled, so that trying again after a fault samples only the rest."""

    prompter: Prompter
    rewards: RewardRole
    prompts: RowStore
    column_names: frozenset[str]
    group_size: int
    weights: Weights
    seed: tuple[int, ...]
    trainer_state: object
    answers: dict[int, Answer] = field(default_factory=dict)
    asked: int = 0
    tokens: int = 0
    last_answer_at: float = 0.0

    async def groups(self, pool: EnginePool, rows: list[int], draw: int) -> list[Group]:
        # A group enters as a whole, since an engine computes its prompt once only for requests that come together.
        door, room = asyncio.Lock(), asyncio.Semaphore(max(pool.capacity, self.group_size))
        self.asked = (draw + 1) * len(rows) * self.group_size
        try:
            async with asyncio.TaskGroup() as tasks:
                serving = tasks.create_task(self.rewards.serve())
                own = [
                    tasks.create_task(self._group(pool, row, (draw, slot), door, room)) for slot, row in enumerate(rows)
                ]
                await asyncio.wait(own)
                serving.cancel()
        except BaseExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in own]

    async def _group(
        self, pool: EnginePool, index: int, place: tuple[int, int], door: asyncio.Lock, room: asyncio.Semaphore
    ) -> Group:
        row, seeds = (
            self.prompts[index],
            np.random.SeedSequence([*self.seed, *place]).generate_state(self.group_size, np.uint64) >> 1,
        )
        async with door:
            for _ in seeds:
                await room.acquire()
        with located(row.source):
            prompt = await asyncio.to_thread(self.prompter.of_sequence, row.sequences[0])
        request = self.prompter.request(row.source, prompt, logprobs=0, return_token_ids=True, logit_bias=self._bans)
        request = replace(request, weights=self.weights, group=int(seeds[0]), decode=None)
        answers = await asyncio.gather(*(self._answer(pool, request, seed, room) for seed in seeds.tolist()))
        # Some templates open the reasoning in the prompt, and rewards for a format expect it in the completion.
        opened = _OPEN_THOUGHT.search(self.prompter.preprocessor.tokenizer.decode(prompt.ids[-_TOKENS_OF_A_TAG:]))
        texts = [(opened[0] if opened else "") + completion_text(self.prompter, answer.ids) for answer in answers]
        columns = self._columns(json.loads(row.columns), index, answers, texts, seeds.tolist())
        return Group(index, answers, await self.rewards.score(row.source, texts, columns, self.trainer_state))

    async def _answer(self, pool: EnginePool, request: Request, seed: int, room: asyncio.Semaphore) -> Answer:
        def count(piece: Any) -> None:
            self.tokens += len(piece.ids)

        try:
            if seed not in self.answers:
                answer = await pool.answer(
                    replace(request, sampling=replace(request.sampling, seed=seed)), count, on_retry=lambda: None
                )
                if not 0 < len(answer.ids) == len(answer.tokens):
                    raise RequestError(
                        f"the engine gave {len(answer.ids)} token ids and {len(answer.tokens)} log-probabilities."
                    )
                self.answers[seed], self.last_answer_at = answer, time.monotonic()
        except RequestError as error:
            raise SwiftError(f"The row {request.label} cannot be sampled: {error}") from None
        finally:
            room.release()
        return self.answers[seed]

    @property
    def _bans(self) -> tuple[tuple[int, float], ...]:
        """A placeholder in a completion would stand for an image that is not there."""
        preprocessor = self.prompter.preprocessor
        tokens = preprocessor.vision.placeholders.values() if preprocessor.vision else ()
        return tuple((preprocessor.tokenizer.convert_tokens_to_ids(token), -100.0) for token in tokens)

    def _columns(
        self, own: dict[str, Any], index: int, answers: list[Answer], texts: list[str], seeds: list[int]
    ) -> dict[str, list[Any]]:
        """A column that only other rows have is None."""
        return {name: [own.get(name)] * len(answers) for name in sorted(self.column_names | own.keys())} | {
            "messages": [[*own["messages"], {"role": "assistant", "content": text}] for text in texts],
            "prompt_id": [f"prompt_{index}"] * len(answers),
            "request_id": [f"{seed:016x}" for seed in seeds],
            "response_token_ids": [answer.ids for answer in answers],
            "finish_reason": [answer.finish_reason for answer in answers],
            "is_truncated": [answer.finish_reason == "length" for answer in answers],
            "rollout_infos": [{} for _ in answers],
        }


def completion_text(prompter: Prompter, ids: list[int]) -> str:
    """Rewards see special tokens such as <think>, but not the one that ended the completion."""
    ids = ids[:-1] if ids[-1] in prompter.sampling.stop_token_ids else ids
    return str(prompter.preprocessor.tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def as_rollouts(groups: list[Group]) -> Rollouts:
    answers = [answer for group in groups for answer in group.answers]
    return Rollouts(
        rows=np.array([group.row for group in groups for _ in group.answers]),
        lengths=np.array([len(answer.ids) for answer in answers]),
        is_cut=np.array([answer.finish_reason == "length" for answer in answers]),
        engines=np.array([(answer.engine, answer.remote_engine) for answer in answers]),
        rewards=np.concatenate([group.rewards for group in groups]),
        ids=np.array([token for answer in answers for token in answer.ids], np.int32),
        sampled=np.array([token.logprob for answer in answers for token in answer.tokens], np.float32),
    )
