"""A chat in the terminal."""

import asyncio
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from typing import Any

from swift.config.infer import InferArguments
from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.chat.conversation import ParseOptions, parse_conversation
from swift.llm.data.media_references import TAG
from swift.llm.infer.messages import Piece, RequestError
from swift.llm.infer.parsing.reply import Reply, ReplyParser
from swift.llm.infer.prompts import Prompter
from swift.llm.infer.supervision.pool import EnginePool
from swift.pipelines.infer.constraints import constraints_of
from swift.pipelines.terminal import Terminal
from swift.system.text import printable

_HELP = (
    "`clear` forgets the chat, `reset-system` sets the system prompt, `multi-line` reads up to a line that ends in #, "
    "and `exit` leaves."
)


async def chat(pool: EnginePool, prompter: Prompter, flags: InferArguments, terminal: Terminal) -> None:
    lines, system, multi_line = InputLines(terminal), prompter.system, False
    row: dict[str, list[Any]] = {"messages": [], "images": [], "videos": []}
    constraints = replace(constraints_of(flags), tool_choice="auto", tool_name=None)
    for text in flags.without_effect((True, "in a chat, which offers no tools", "tool_choice parallel_tool_calls")):
        terminal.notice(text)
    terminal.line("chat", f"{_HELP} Write <image> where one belongs." if prompter.preprocessor.vision else _HELP)

    with suppress(EOFError):
        while (command := (text := await lines.read("<<< ", multi_line)).strip().lower()) not in ("exit", "quit"):
            if command in ("clear", "reset-system"):
                system = await lines.read("system: ", multi_line) if command == "reset-system" else system
                row = {name: [] for name in row}
            elif command in ("multi-line", "single-line"):
                multi_line = command == "multi-line"
            elif command:
                asked = {name: [*items] for name, items in row.items()}
                asked["messages"].append({"role": "user", "content": text})
                for kind in TAG.findall(text) if prompter.preprocessor.vision else ():
                    asked[f"{kind}s"].append(await lines.read(f"{kind}'s path or URL: "))
                try:
                    conversation = parse_conversation(asked, system, ParseOptions(needs_answer=False))
                    prompt = prompter.of_conversation(conversation)
                    grammar = await prompter.grammar(constraints, conversation, prompt)
                    printer = _AnswerPrinter(prompter.parser(conversation, prompt, grammar=grammar), terminal)
                    seed = flags.seed + len(asked["messages"]) if "seed" in flags.given else None
                    request = prompter.request(
                        "the chat",
                        prompt,
                        grammar,
                        seed=seed,
                        logit_bias=constraints.logit_bias,
                        include_stop_str_in_output=True,
                    )
                    answer = await pool.answer(request, None if flags.stream is False else printer.add)
                except (BadRowError, RequestError) as error:
                    terminal.err.print(printable(f"No answer: {error}"), style="yellow")
                    continue
                if flags.stream is False:
                    printer.add(Piece(answer.text, finish_reason=answer.finish_reason))
                terminal.out.print()
                row = asked | {"messages": [*asked["messages"], printer.reply.as_openai()]}


class _AnswerPrinter:
    """Prints an answer as it arrives. Separated reasoning is dim, and ends with a blank line."""

    def __init__(self, parser: ReplyParser, terminal: Terminal) -> None:
        self.reply = Reply()
        self._parser, self._terminal = parser, terminal

    def add(self, piece: Piece) -> None:
        new = self._parser.feed(piece.text, is_last=piece.finish_reason is not None)
        gap = "\n\n" if new.content and not self.reply.content and (self.reply + new).reasoning else ""
        self._terminal.out.print(printable(new.reasoning), end="", style="dim")
        self._terminal.out.print(gap + printable(new.content), end="")
        self.reply += new


class InputLines:
    """Reads the input on a thread, so that the engine is still monitored while the user types."""

    def __init__(self, terminal: Terminal) -> None:
        self._terminal, self._typed = terminal, asyncio.Queue[str | None]()
        threading.Thread(target=self._listen, args=(asyncio.get_running_loop(),), daemon=True).start()

    async def read(self, prompt: str, multi_line: bool = False) -> str:
        self._terminal.out.print(prompt, end="", style="bold")
        text = ""
        while (line := await self._typed.get()) is not None:
            text += line
            if not multi_line or line.rstrip().endswith("#"):
                return text.rstrip("\r\n").removesuffix("#" if multi_line else "")
        self._terminal.out.print()
        raise EOFError

    def _listen(self, loop: asyncio.AbstractEventLoop) -> None:
        # The read is unbuffered, since a thread that waits in a buffered read would hold its lock at exit.
        with suppress(RuntimeError):  # The chat has ended.
            with suppress(OSError), open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as keys:
                for line in keys:
                    loop.call_soon_threadsafe(self._typed.put_nowait, line.decode(errors="replace"))
            loop.call_soon_threadsafe(self._typed.put_nowait, None)
