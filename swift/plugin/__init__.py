"""`swift.rewards` under its name in ms-swift 3."""

import sys

from swift.rewards import ORM, AsyncORM, orm, orms, rm_plugin, rm_plugins

__all__ = ["ORM", "AsyncORM", "orm", "orms", "rm_plugin", "rm_plugins"]

sys.modules |= {f"{__name__}.orm": orm, f"{__name__}.rm_plugin": rm_plugin}
