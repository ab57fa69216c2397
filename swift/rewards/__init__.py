"""What a file of `--external_plugins` imports to add a reward to GRPO. The names are ms-swift's."""

from swift.rewards.orm import ORM, AsyncORM, orms
from swift.rewards.rm_plugin import DefaultRMPlugin, GenRMPlugin, rm_plugins

__all__ = ["ORM", "AsyncORM", "DefaultRMPlugin", "GenRMPlugin", "orms", "rm_plugins"]
