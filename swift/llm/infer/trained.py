"""What a checkpoint says of how it is to be run. Importing this loads neither torch nor transformers."""

import re
import zlib
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from safetensors import SafetensorError, safe_open

from swift.config.data import ReadingFlags
from swift.config.errors import UsageError
from swift.config.flags import TEMPLATE_VARIABLES
from swift.config.infer import TrainedFlags
from swift.config.model import ModelFlags
from swift.llm.checkpoint import latest
from swift.llm.checkpoint.integrity import FileFacts
from swift.llm.model.loading.source import ModelSource, find_model
from swift.llm.model.settings import SourceSettings
from swift.system.files import read_json

if TYPE_CHECKING:
    from swift.llm.data.chat.template import ChatTemplate

F = TypeVar("F", bound=TrainedFlags)

# Never trust_remote_code or external_plugins: a folder does not get to say that its code may run.
_OF_THE_PROMPT = ("system", "use_chat_template", "agent_template", "max_pixels", "model_kwargs", "torch_dtype")
_OF_THE_BASE = ("model", "model_revision", "use_hf", "new_special_tokens", "rope_scaling", "max_model_len")
_OF_QUANTIZING = ("quant_method", "quant_bits", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant")
_USUAL: dict[str, Any] = {
    "use_chat_template": ReadingFlags.use_chat_template,
    "bnb_4bit_quant_type": ModelFlags.bnb_4bit_quant_type,
    "bnb_4bit_use_double_quant": ModelFlags.bnb_4bit_use_double_quant,
}
_OF_A_TOWER = re.compile(r"visual|vision|projector|connector|merger")
_VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)


@dataclass(frozen=True)
class Adapter:
    name: str | None
    """None where it stands for the model itself."""
    folder: Path

    @property
    def key(self) -> str:
        """Its name inside an engine, where a dot or a slash would not do."""
        return "default" if self.name is None else f"named_{self.name.encode().hex()}"

    @property
    def config(self) -> dict[str, Any]:
        return read_json(self.folder / "adapter_config.json")

    @property
    def rank_limit(self) -> int | None:
        rank = max([self.config.get("r", 8), *(self.config.get("rank_pattern") or {}).values()])
        return next((limit for limit in _VLLM_RANKS if limit >= rank), None)

    def why_it_changes_the_base(self) -> str | None:
        if str(self.config.get("init_lora_weights")).startswith(("pissa", "olora")):
            return "was begun by PiSSA or OLoRA"
        whole = tuple(self.config.get("modules_to_save") or ())
        plain = (key for key in self._keys() if "lora_" not in key and not any(name in key for name in whole))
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
            "adapts the vision tower, which vLLM would pass over": any(map(_OF_A_TOWER.search, self._keys())),
        }
        return next((reason for reason, holds in reasons.items() if holds), None) or self.why_it_changes_the_base()

    def _keys(self) -> list[str]:
        if not (path := self.folder / "adapter_model.safetensors").is_file():
            return []
        try:
            with safe_open(path, "numpy") as file:
                return list(file.keys())
        except SafetensorError as error:
            raise UsageError(f"{path} is damaged: {error}.") from None


def find_adapters(flags: F) -> tuple[F, list[Adapter]]:
    """Also settles what `--ckpt_dir` is, and moves an adapter that was given as `--model`."""
    specs = list(flags.adapters)
    for name in ("ckpt_dir", "model"):
        given = getattr(flags, name)
        folder = _checkpoint_in(given, name) if given and (name == "ckpt_dir" or Path(given).is_dir()) else None
        if folder and (folder / "adapter_config.json").is_file():
            specs.append(str(folder))
            flags = replace(flags, adapters=(*specs,), ckpt_dir=None, model="" if name == "model" else flags.model)
        elif folder and (name == "ckpt_dir" or folder != Path(given).absolute()):
            flags = replace(flags, model=str(folder), ckpt_dir=None)
    adapters: list[Adapter] = []
    for spec in specs:
        label, _, path = spec.partition("=") if "=" in spec and not Path(spec).exists() else (None, "", spec)
        if not ((folder := _checkpoint_in(path, "adapters")) / "adapter_config.json").is_file():
            raise UsageError(f"--adapters {path} has no adapter_config.json. A whole model goes after --model.")
        if any(other.name == label for other in adapters):
            raise UsageError("Each of several adapters needs a name of its own, as in --adapters a=DIR b=DIR.")
        adapters.append(Adapter(label, folder))
    return flags, adapters


def with_recorded(flags: F, adapter: Adapter | None, quantized: bool = True) -> F:
    """Flags that were left alone take their values from training."""
    folder, recorded = _folder_of(flags, adapter), _recorded(flags, adapter)
    names = _OF_THE_PROMPT + (_OF_THE_BASE + _OF_QUANTIZING * quantized if adapter else ("new_special_tokens",))
    if adapter:
        recorded["model"] = recorded.get("model") or adapter.config.get("base_model_name_or_path")
        if flags.model:  # These belong to the model that was recorded.
            recorded |= {"model_revision": None, "use_hf": None}
        elif not recorded["model"]:
            raise UsageError(f"The adapter in {folder} does not name its base model. Add --model.")
        elif recorded["model"].startswith("/") and not Path(recorded["model"]).exists():
            raise UsageError(f"The adapter's base model {recorded['model']} is not there. Give its place with --model.")
        if "swift_version" in recorded:  # For ms-swift this is the default, and no choice.
            recorded["use_hf"] = recorded.get("use_hf") or None
    values = _USUAL | {name: recorded[name] for name in names if recorded.get(name) not in (None, [], {})}
    return replace(flags, **{name: values[name] for name in values if hasattr(flags, name) and not flags.changed(name)})


def template_variables(flags: TrainedFlags, adapter: Adapter | None, template: "ChatTemplate") -> dict[str, Any]:
    """Those of training. A checkpoint that does not record them is taken to have been trained without reasoning."""
    recorded = _recorded(flags, adapter)
    if isinstance(variables := recorded.get(TEMPLATE_VARIABLES), dict):
        return dict(variables)
    return dict(template.usual_options()) if recorded else {}


def source_for(flags: TrainedFlags, adapter: Adapter | None, with_weights: bool = True) -> ModelSource:
    """An adapter's own tokenizer has the chat template, the tokens and the image limits of its training."""
    source = find_model(flags.settings(SourceSettings), with_weights)
    has_own = adapter and (adapter.folder / "tokenizer_config.json").is_file()
    return replace(source, tokenizer_folder=adapter.folder) if adapter and has_own else source


def weights_identity(folder: Path) -> list[Any]:
    """Tells one model or adapter from another, wherever it lies, without reading all of it."""
    weights = [
        astuple(FileFacts.of(path))
        for path in sorted(folder.glob("*model*"))
        if path.suffix in (".safetensors", ".bin")
    ]
    small = sorted(path for pattern in ("*config.json", "chat_template.*") for path in folder.glob(pattern))
    return [weights, *(zlib.crc32(path.read_bytes()) for path in small)]


def _folder_of(flags: TrainedFlags, adapter: Adapter | None) -> Path:
    return adapter.folder if adapter else Path(flags.model).expanduser()


def _recorded(flags: TrainedFlags, adapter: Adapter | None) -> dict[str, Any]:
    path = _folder_of(flags, adapter) / "args.json"
    return read_json(path) if flags.load_args and path.is_file() else {}


def _checkpoint_in(given: str, flag: str) -> Path:
    """A run folder stands for its newest checkpoint."""
    folder = Path(given).expanduser().absolute()
    if not folder.is_dir():
        raise UsageError(f"--{flag} {given}: there is no such folder.")
    is_one = (folder / "config.json").exists() or (folder / "adapter_config.json").exists()
    return folder if is_one else latest.find_in(folder) or folder
