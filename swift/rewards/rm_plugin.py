"""How a reward model scores chats. A plug-in is built with the model and its template, and called with rows."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Inputs = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class RewardTemplate:
    tokenizer: Any

    def encode(self, row: Mapping[str, Any]) -> dict[str, list[int]]:
        """A chat that ends in a question is rendered as a prompt."""
        is_prompt = row["messages"][-1]["role"] != "assistant"
        options = {"tools": row.get("tools") or None, "add_generation_prompt": is_prompt, "return_dict": False}
        return {"input_ids": self.tokenizer.apply_chat_template(row["messages"], **options)}

    def data_collator(self, encoded: list[dict[str, list[int]]], padding_side: str = "right") -> Any:
        return self.tokenizer.pad(encoded, padding_side=padding_side, return_tensors="pt")


class DefaultRMPlugin:
    """Takes the score of a sequence classifier, such as `swift rlhf --rlhf_type rm` trains."""

    def __init__(self, model: Any, template: RewardTemplate) -> None:
        self.model, self.template = model, template

    def __call__(self, inputs: Inputs, **_: object) -> Any:
        batch = self.template.data_collator([self.template.encode(row) for row in inputs])
        return self.model(**batch.to(self.model.device), use_cache=False).logits[:, 0].float()


class GenRMPlugin(DefaultRMPlugin):
    """Asks a language model to judge the chat. A verdict without a score counts as 0."""

    max_new_tokens = 512
    system = (
        "You are judging the assistant's last answer in the chat below. Say briefly whether it is correct, complete "
        'and to the point. End with a line such as "Reward: 0.7", with a score from 0 for the worst to 1 for the best.'
    )

    def __call__(self, inputs: Inputs, **_: object) -> Any:
        template = self.template
        encoded = [template.encode({"messages": self._question(row["messages"])}) for row in inputs]
        batch = template.data_collator(encoded, padding_side="left").to(self.model.device)
        ids = self.model.generate(**batch, do_sample=False, max_new_tokens=self.max_new_tokens)
        verdicts = template.tokenizer.batch_decode(ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
        return [self.extract_reward(verdict) or 0.0 for verdict in verdicts]

    @staticmethod
    def extract_reward(verdict: str) -> float | None:
        found = re.findall(r"Reward:\s*(\d+(?:\.\d+)?)", verdict)
        return min(1.0, float(found[-1])) if found else None

    def _question(self, messages: Inputs) -> list[dict[str, str]]:
        chat = "\n".join(f"{one['role'].capitalize()}: {one['content']}" for one in messages if one["content"])
        return [{"role": "system", "content": self.system}, {"role": "user", "content": chat}]


rm_plugins: dict[str, Any] = {"default": DefaultRMPlugin, "genrm": GenRMPlugin}
