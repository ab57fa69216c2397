"""Release 74b5f19's names, flags, files, JSON keys and exit codes. Its routes are called in the server's tests."""

import json
from pathlib import Path

import pytest
import surface

RELEASED = json.loads((Path(__file__).parent / "fixtures/surface-74b5f19.json").read_text())


def test_exported_names_keep_their_import_paths_and_arguments():
    assert surface.missing(RELEASED["python"], surface.python_names()) == []


def test_every_command_keeps_its_flags():
    assert surface.missing(RELEASED["flags"], surface.flags()) == []


@pytest.mark.slow
def test_training_inference_and_export_keep_their_files_and_keys(tiny_model, uneven_chats, tmp_path):
    assert surface.missing(RELEASED["training"], surface.training_files(tiny_model, uneven_chats, tmp_path)) == []


@pytest.mark.slow
def test_a_failed_job_keeps_its_exit_code_files_and_keys(tmp_path):
    assert surface.missing(RELEASED["failure"], surface.failure_files(tmp_path)) == []
