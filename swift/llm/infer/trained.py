"""Reads what inference must know of adapters and checkpoints, without importing torch or transformers."""

import re
import zlib
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from swift.config.choices import TEMPLATE_VARIABLES
from swift.config.errors import UsageError
from swift.llm.checkpoint.integrity import FileFacts
from swift.system.files import read_json

if TYPE_CHECKING:
    from swift.llm.data.chat.template import ChatTemplate

_VISION_TOWER = re.compile(r"visual|vision|projector|connector|merger")
_LAST_LAYER = re.compile(r"\.(score|classifier|classifier\.out_proj)\.weight$")
_VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)


@dataclass(frozen=True)
class Adapter:
    name: str | None  # An adapter without a name is served as the model itself.
    folder: Path

    @property
    def key(self) -> str:
        """Engines know the adapter by this name, which has no dots or slashes."""
        return "default" if self.name is None else f"named_{self.name.encode().hex()}"

    @property
    def config(self) -> dict[str, Any]:
        return read_json(self.folder / "adapter_config.json")

    @property
    def outputs(self) -> int:
        """The number of outputs of a classifier's adapter, and 0 for any other."""
        if self.config.get("task_type") != "SEQ_CLS":
            return 0
        return next((shape[0] for key, shape in self._shapes().items() if _LAST_LAYER.search(key)), 1)

    @property
    def is_reward_model(self) -> bool:
        return self.outputs == 1

    @property
    def rank_limit(self) -> int | None:
        rank = max([self.config.get("r", 8), *(self.config.get("rank_pattern") or {}).values()])
        return vllm_rank_limit(rank)

    def why_it_changes_the_base(self) -> str | None:
        if str(self.config.get("init_lora_weights")).startswith(("pissa", "olora")):
            return "was begun by PiSSA or OLoRA"
        whole = tuple(self.config.get("modules_to_save") or ())
        plain = (key for key in self._shapes() if "lora_" not in key and not any(name in key for name in whole))
        return "holds whole weights" if any(plain) or (self.folder / "vit.safetensors").exists() else None

    def why_vllm_cannot_take_it(self) -> str | None:
        config = self.config
        reasons = {
            "uses DoRA": config.get("use_dora"),
            "trains biases": config.get("bias", "none") != "none" or config.get("lora_bias"),
            "has modules_to_save": config.get("modules_to_save"),
            "adapts fused experts": config.get("target_parameters"),
            "has trainable tokens": config.get("trainable_token_indices"),
            "has an alpha for each module": config.get("alpha_pattern") or config.get("rank_pattern"),
            f"has a rank above {_VLLM_RANKS[-1]}": self.rank_limit is None,
            "adapts the vision tower, which vLLM would ignore": any(map(_VISION_TOWER.search, self._shapes())),
        }
        return next((reason for reason, holds in reasons.items() if holds), None) or self.why_it_changes_the_base()

    def _shapes(self) -> dict[str, list[int]]:
        if not (path := self.folder / "adapter_model.safetensors").is_file():
            return {}
        try:
            with safe_open(path, "numpy") as file:
                return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise UsageError(f"{path} is damaged: {error}.") from None


def vllm_rank_limit(rank: int) -> int | None:
    return next((limit for limit in _VLLM_RANKS if limit >= rank), None)


def template_variables(recorded: Mapping[str, Any], template: "ChatTemplate") -> dict[str, Any]:
    """Reads them from `args.json`. A checkpoint that records none is taken to have been trained without reasoning."""
    if isinstance(variables := recorded.get(TEMPLATE_VARIABLES), dict):
        return dict(variables)
    return dict(template.usual_options()) if recorded else {}


def weights_identity(folder: Path) -> list[Any]:
    """Returns facts that tell one model or adapter from another, wherever it is, without reading all of it."""
    files = sorted(path for path in folder.glob("*model*") if path.suffix in (".safetensors", ".bin"))
    weights = [astuple(FileFacts.of(path)) for path in files]
    small = sorted(path for pattern in ("*config.json", "chat_template.*") for path in folder.glob(pattern))
    return [weights, *(zlib.crc32(path.read_bytes()) for path in small)]
