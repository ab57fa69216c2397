"""The flags of an upload, which `swift export` and training share."""

from dataclasses import dataclass

from swift.config.errors import UsageError
from swift.config.flags import Flags, needless, neutral_flag, unsupported

_UPLOAD_FLAGS = "hub_model_id hub_private_repo hub_revision commit_message hub_timeout"


@dataclass(frozen=True, kw_only=True)
class PushFlags(Flags):
    """Uploading"""

    push_to_hub: bool = neutral_flag(False, "Upload the result, with a model card.")
    hub_model_id: str | None = neutral_flag(None, "The repository, as OWNER/NAME or NAME. It may begin hf:: or ms::.")
    hub_private_repo: bool = neutral_flag(False, "Create the repository as private, and refuse one that is public.")
    hub_revision: str | None = neutral_flag(None, "The branch to upload to. Unset: the main one.")
    commit_message: str = neutral_flag("update files", "The message of the upload's commit.")
    hub_timeout: float = neutral_flag(120.0, "Seconds without progress before an upload is given up.", above=0)
    hub_strategy: str = unsupported("only `end` is: training uploads one checkpoint when it ends", harmless="end")
    hub_always_push: bool | None = needless("training uploads once, when it ends")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.push_to_hub and not self.hub_model_id:
            raise UsageError("--push_to_hub needs the repository's name, as in --hub_model_id you/your-model.")

    def idle_flags(self) -> list[str]:
        return super().idle_flags() + self.without_effect(
            (not self.push_to_hub, "without --push_to_hub", _UPLOAD_FLAGS)
        )
