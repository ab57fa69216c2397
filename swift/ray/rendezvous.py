"""The store at which ranks meet in `torch.distributed.init_process_group()`."""

import importlib
import itertools
import os
import socket
from collections.abc import Callable, Iterator
from typing import Any

Handler = Callable[..., Iterator[tuple[Any, int, int]]]


def listen(host: str) -> socket.socket:
    """Bind first and publish the port afterwards, so that nobody can take it in between."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)


def serve(listener: socket.socket) -> object:
    """Run the store on our socket for as long as the result lives.

    Rank 0's `init_process_group` then finds this server by its port and shares it. Left alone it would start
    its own, on every interface.
    """
    from torch.distributed import TCPStore

    host, port = listener.getsockname()[:2]
    return TCPStore(
        host, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )


def separate_meetings(port: int, on_meeting: Callable[[], None]) -> None:
    """Give each `init_process_group` its own keys.

    The store outlives `destroy_process_group`, and torch reuses its key names, so a second meeting would read
    the dead addresses of the first. `register_rendezvous_handler` refuses known schemes, hence the private table.
    """
    from torch.distributed import PrefixStore

    def separated(handler: Handler) -> Handler:
        def meet(url: str, **options: Any) -> Iterator[tuple[Any, int, int]]:
            on_meeting()
            # Meetings elsewhere may have other members, who have not counted the same ones.
            ours = f":{port}?" in f"{url}?" or (url.startswith("env:") and os.environ.get("MASTER_PORT") == str(port))
            for store, rank, world_size in handler(url, **options):
                yield PrefixStore(f"meeting-{next(meetings)}", store) if ours else store, rank, world_size

        return meet

    meetings = itertools.count()
    handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
    for scheme in ("env", "tcp", "file"):
        handlers[scheme] = separated(handlers[scheme])
