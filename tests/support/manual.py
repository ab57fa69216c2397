"""Reads the code blocks and the `swift` commands out of the manual's pages."""

import re
import shlex
from itertools import dropwhile

from commands import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def code_blocks(page, *languages):
    return [code for language, code in FENCE.findall(page.read_text()) if language in languages]


def shell_lines(page):
    """Returns each command of the page as a list of words. In a `console` block, commands follow a prompt."""
    lines = "".join(code_blocks(page, "sh", "bash")).replace("\\\n", " ").splitlines()
    lines += re.findall(r"^\$ (.*)", "".join(code_blocks(page, "console")).replace("\\\n", " "), re.MULTILINE)
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def swift_commands(page):
    """Returns the words after `swift`, which may follow variables or a launcher."""
    tails = ([*dropwhile(lambda word: word != "swift", words)] for words in shell_lines(page))
    return [words[1:] for words in tails if words]
