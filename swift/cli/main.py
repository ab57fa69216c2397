"""The `swift` command: picks the subcommand, and turns its outcome into an exit code."""

import difflib
import os
import signal
import sys
from collections.abc import Callable, Sequence
from types import FrameType

from swift.cli.api import deploy_main, export_main, infer_main, preview_main, pt_main, rlhf_main, rollout_main, sft_main
from swift.cli.run import run_main
from swift.cli.status import status_main
from swift.config.errors import SwiftError, Terminated, UsageError, outcome
from swift.system.text import printable

COMMANDS: dict[str, tuple[Callable[[Sequence[str]], object], str]] = {
    "sft": (sft_main, "fine-tune a model on chats"),
    "pt": (pt_main, "go on pre-training a model on raw text"),
    "rlhf": (rlhf_main, "train a model on rewards or preferences, or a reward model"),
    "rollout": (rollout_main, "sample for a GRPO job that runs elsewhere"),
    "preview": (preview_main, "show rows as the model will see them, and what is trained"),
    "infer": (infer_main, "answer the rows of a file, or chat in the terminal"),
    "deploy": (deploy_main, "serve a model over OpenAI's API"),
    "export": (export_main, "merge, quantize or upload a model, or write it for Ollama or llama.cpp"),
    "merge-lora": (lambda words: export_main([*words, "--merge_lora"]), "the same as export --merge_lora"),
    "run": (run_main, "run any script on several ranks, under the guard, in place of torchrun"),
    "status": (status_main, "show where each rank of a job is"),
}


def main(argv: Sequence[str] | None = None) -> int:
    signal.signal(signal.SIGTERM, _terminate)
    try:
        _dispatch(sys.argv[1:] if argv is None else argv)
    except (SwiftError, KeyboardInterrupt, Terminated) as error:
        code, text = outcome(error)
        print(f"swift: {printable(text)}", file=sys.stderr)
        return code
    except BrokenPipeError:  # As in `swift preview --json | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
    return 0


def _dispatch(words: Sequence[str]) -> None:
    if not words or words[0] in ("-h", "--help"):
        print("usage: swift COMMAND [flags]\n")
        for name, (_, about) in COMMANDS.items():
            print(f"  {name:<12}{about}")
        print("\n`swift COMMAND --help` lists a command's flags.")
    elif words[0] == "--version":
        from importlib.metadata import version

        print("swift-lockstep", version("swift-lockstep"))
    elif words[0] in COMMANDS:
        COMMANDS[words[0]][0](words[1:])
    else:
        nearest = difflib.get_close_matches(words[0], COMMANDS, n=1)
        advice = f"Did you mean `swift {nearest[0]}`?" if nearest else f"The commands are: {', '.join(COMMANDS)}."
        raise UsageError(f"Unknown command {words[0]!r}. {advice}")


def _terminate(number: int, frame: FrameType | None) -> None:
    raise Terminated
