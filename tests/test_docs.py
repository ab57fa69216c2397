"""The manual's links, paths and commands match the repository."""

import re

import pytest
from commands import ROOT
from flag_reference import ARGUMENTS
from manual import FENCE, PAGES, swift_commands

from swift.cli.main import COMMANDS
from swift.cli.parser import parse
from swift.cli.run import parse_run
from swift.config.rlhf.arguments import RLHFPreviewArguments

REPOSITORY_PATH = re.compile(r"(?<![\w/.-])(?:benchmarks|docs|examples|scripts|swift|tests)/[\w./*-]*[\w/*]")
HUB_IDS = {"swift/self-cognition"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return FENCE.sub("", page.read_text())


def links(page):
    return [target for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in target]


def anchors(page):
    """GitHub makes an anchor of a heading by dropping its punctuation and joining its words with hyphens."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_and_anchors_resolve(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not resolves(link)] == []


@each_page
def test_repository_paths_exist(page):
    paths = set(REPOSITORY_PATH.findall(page.read_text())) - HUB_IDS
    assert [path for path in sorted(paths) if not any(ROOT.glob(path))] == []


@pytest.mark.parametrize(
    "words", [pytest.param(words, id=f"{page.name} {words[0]}") for page in PAGES for words in swift_commands(page)]
)
def test_commands_parse(words, monkeypatch):
    monkeypatch.chdir(ROOT)
    command, *flags = words
    assert command in COMMANDS
    if command == "run":
        parse_run(flags)
    elif command == "preview" and "--rlhf_type" in flags:
        parse(RLHFPreviewArguments, flags, command=command, about="")
    elif command != "status":  # It takes only a folder, and has no parser apart from the command itself.
        parse(ARGUMENTS[command], flags, command=command, about="")


def test_the_flag_reference_has_every_command():
    assert COMMANDS.keys() - ARGUMENTS.keys() == {"merge-lora", "status"}


def test_the_readme_lists_every_page():
    readme, *pages = PAGES
    assert {ROOT / link for link in links(readme)} >= set(pages)
