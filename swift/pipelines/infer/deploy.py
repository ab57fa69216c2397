"""`swift deploy`: an OpenAI-compatible server over supervised engines."""

import ipaddress
import os
import socket
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from aiohttp import web

from swift.config.errors import UsageError
from swift.config.infer import DeployArguments
from swift.config.nodes import number_in
from swift.llm.infer.prompts import Prompter
from swift.llm.infer.supervision.pool import EnginePool
from swift.pipelines.infer.engine_plan import after_merging, make_plan
from swift.pipelines.infer.engines import Prompters, joining, with_engines
from swift.pipelines.terminal import Terminal
from swift.serve.app import OpenAIServer
from swift.serve.listening import listen
from swift.serve.pooling import PoolingServer
from swift.serve.server import ServerSettings

Build = Callable[[DeployArguments, EnginePool, Prompters, str, Terminal], tuple[web.Application, str]]


def deploy(args: DeployArguments) -> None:
    serve_engines(args, _openai_server)


def _openai_server(
    args: DeployArguments, pool: EnginePool, prompters: Prompters, name: str, terminal: Terminal
) -> tuple[web.Application, str]:
    models: dict[str, Any] = {label or name: prompter for label, prompter in prompters.items()}
    log = partial(terminal.line, "request") if args.verbose else lambda _: None
    server = OpenAIServer if isinstance(next(iter(models.values())), Prompter) else PoolingServer
    return server(pool, models, args.settings(ServerSettings), log).app, f"/v1 serves {', '.join(models)}"


def serve_engines(args: DeployArguments, build: Build) -> None:
    """`build` is given the model's name, and returns the routes and what to print after their URL."""
    port = number_in(os.environ, "API_PORT") or 8000 if args.port is None else args.port
    args = replace(args, port=port, api_key=args.api_key or os.environ.get("API_KEY"))
    with Terminal() as terminal:
        plan = make_plan(args, terminal)
        name = args.served_model_name or plan.name
        if any(adapter.name == name for adapter in plan.adapters):
            raise UsageError(f"{name} names both the model and an adapter. Change one, or --served_model_name.")
        if args.dry_run:
            plan.show(terminal)
            terminal.line("dry run", f"no weights were loaded; it would listen at {args.host}:{port}")
            return

        async def serve(pool: EnginePool, prompters: Prompters) -> None:
            app, about = build(args, pool, prompters, name, terminal)
            await listen(app, listener, lambda url: terminal.line("ready", url + about))

        with joining(plan) as part:
            if part.drives:
                with _bind(args.host, port) as listener:
                    if not args.api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
                        terminal.notice(f"Anyone who reaches {args.host}:{port} can use the model. Set --api_key.")
                    with_engines(after_merging(plan, terminal), part, terminal, serve)


def _bind(host: str, port: int) -> socket.socket:
    """Binds before the weights load, so that a port in use is found early. Connections are refused until it listens."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        # Otherwise a second server could bind the port meanwhile.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    except OSError as error:
        listener.close()
        raise UsageError(f"Cannot listen at {host}:{port}: {error.strerror}. Change --host or --port.") from None
    return listener
