import json
import shlex
import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from mock_hub import READ_TOKEN, TOKEN, MockHub
from transformers import AutoModelForCausalLM

from swift.cli.main import main
from swift.config.errors import SwiftError, UsageError
from swift.pipelines.push.model_card import model_card

pytestmark = pytest.mark.full


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = MockHub()
    variables = {"HF_ENDPOINT": server.url, "MODELSCOPE_ENDPOINT": server.url, "HF_HUB_DISABLE_XET": "1"}
    variables |= {"HF_HUB_OFFLINE": "0", "HOME": str(tmp_path), "HF_HOME": str(tmp_path / "hf")}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    yield server
    server.close()


def push(*words, token=TOKEN):
    return main(["export", "--push_to_hub", "--hub_model_id=me/tuned", f"--hub_token={token}", *map(str, words)])


def files_with_token(folder):
    return [path for path in folder.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]


@pytest.mark.parametrize("use_hf", [True, False])
def test_a_checkpoint_goes_up_with_a_card_and_without_state_rows_or_token(hub, adapter, tmp_path, capfd, use_hf):
    if not use_hf:
        pytest.importorskip("modelscope_hub")
    checkpoint = shutil.copytree(adapter, tmp_path / "checkpoint")
    for name in ("rows.jsonl", "optimizer.pt", "notes.txt", ".env", "train.py"):
        (checkpoint / name).write_text("private")
    assert push("--adapters", checkpoint, "--hub_model_id=tuned", "--hub_private_repo", f"--use_hf={use_hf}") == 0
    sent = hub.files["me/tuned"]
    model = {"adapter_config.json", "adapter_model.safetensors", "tokenizer.json", "tokenizer_config.json"}
    assert set(sent) == model | {"chat_template.jinja", "generation_config.json", "args.json", "README.md"}
    assert all(sent[name] == (checkpoint / name).read_bytes() for name in model)
    recorded = json.loads(sent["args.json"])
    assert (recorded["system"], "dataset" in recorded, hub.private["me/tuned"]) == ("Be brief.", False, True)
    card = ModelCard(sent["README.md"].decode())
    assert card.data.library_name == "peft"
    assert all(text in card.text for text in ("Be brief.", "lora_rank: 12", "loss: "))
    assert TOKEN not in "".join(capfd.readouterr())
    assert files_with_token(tmp_path) == []


def test_a_merged_model_replaces_the_weights_of_an_earlier_upload_and_loads(hub, adapter, tmp_path):
    hub.files["me/tuned"] = dict.fromkeys(["adapter_config.json", "adapter_model.safetensors", "paper.pdf"], b"old")
    words = ["--adapters", adapter, "--merge_lora", "--output_dir", tmp_path / "merged"]
    assert push(*words, "--commit_message=Ship it", "--hub_revision=v2") == 0
    (copy := tmp_path / "downloaded").mkdir()
    for name, content in hub.files["me/tuned"].items():
        (copy / name).write_bytes(content)
    assert (hub.commits, (copy / "paper.pdf").exists(), [*copy.glob("adapter*")]) == ([("v2", "Ship it")], True, [])
    models = [AutoModelForCausalLM.from_pretrained(folder).state_dict() for folder in (copy, tmp_path / "merged")]
    torch.testing.assert_close(*models)


@pytest.mark.parametrize(
    ("token", "words", "message"),
    [
        ("hf_WrongToken\n", [], "Set HF_TOKEN"),
        (READ_TOKEN, [], "Set HF_TOKEN"),
        (TOKEN, ["--hub_private_repo"], "exists and is public"),
        (TOKEN, ["--hub_model_id=a/b/c"], "OWNER/NAME"),
    ],
)
def test_access_is_checked_before_any_work(hub, adapter, tmp_path, capfd, token, words, message):
    hub.files["me/tuned"], hub.private["me/tuned"] = {}, False
    assert push("--adapters", adapter, "--merge_lora", "--output_dir", tmp_path / "merged", *words, token=token) == 2
    error = capfd.readouterr().err
    assert (message in error, token.strip() in error, (tmp_path / "merged").exists()) == (True, False, False)


@pytest.mark.parametrize(("fault", "cause"), [("error", "The storage is full"), ("hang", "no progress for 3 s")])
def test_a_failed_upload_keeps_the_export_and_gives_a_command_that_works(
    hub, adapter, tmp_path, capfd, monkeypatch, fault, cause
):
    hub.fault = fault
    assert push("--adapters", adapter, "--merge_lora", "--output_dir", tmp_path / "a b", "--hub_timeout=3") == 1
    error = capfd.readouterr().err
    assert cause in error
    hub.fault = None
    assert main([TOKEN if word == "TOKEN" else word for word in shlex.split(error.partition("again: swift")[2])]) == 0
    assert hub.files["me/tuned"]["model.safetensors"] == (tmp_path / "a b/model.safetensors").read_bytes()


def test_a_system_prompt_stays_text_on_the_card(tmp_path):
    from markdown_it import MarkdownIt

    system = "```\n<script>x</script>\n---\n# Title"
    card = ModelCard(model_card("me/tuned", tmp_path, {"system": system, "model": "/home/me/base"}, tmp_path))
    assert f"{system}\n" in [token.content for token in MarkdownIt().parse(card.text) if token.type == "fence"]
    assert "/home/me" not in card.content


PUSH = {"push_to_hub": True, "hub_model_id": "me/tuned"}


def test_training_uploads_its_best_checkpoint_and_records_no_token(hub, one_process, uneven_chats):
    flags = {"val_dataset": uneven_chats, "save_steps": 2, "greater_is_better": True}
    run = one_process.run(**PUSH, **flags, hub_token=TOKEN)
    best = run.folder / "checkpoint-2"
    assert hub.files["me/tuned"]["adapter_model.safetensors"] == (best / "adapter_model.safetensors").read_bytes()
    assert "README.md" in hub.files["me/tuned"]
    assert files_with_token(run.folder) == []


def test_an_export_of_a_run_says_that_its_newest_checkpoint_is_not_its_best(hub, one_process, uneven_chats, capfd):
    run = one_process.run(val_dataset=uneven_chats, save_steps=2, greater_is_better=True)
    assert push("--adapters", run.folder) == 0
    assert "found checkpoint-2 better" in capfd.readouterr().err
    assert push("--adapters", run.folder / "checkpoint-2") == 0
    assert "better" not in capfd.readouterr().err


def test_a_token_that_cannot_write_is_refused_before_training(hub, one_process, tmp_path):
    with pytest.raises(UsageError):
        one_process.run(**PUSH, hub_token=READ_TOKEN, output_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_embedding_model_goes_up_with_its_modules(hub, one_process, pooling, tmp_path):
    from sentence_transformers import SentenceTransformer

    flags = {"model": pooling.model("bert"), "dataset": pooling.rows("scored"), "task_type": "embedding"}
    checkpoint = one_process.run(**flags, tuner_type="full", pooling="max", max_steps=1).checkpoint
    assert push("--model", checkpoint, "--hub_model_id=me/tuned") == 0
    for name, content in hub.files["me/tuned"].items():
        (path := tmp_path / "sent" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    sent, kept = (SentenceTransformer(str(folder), device="cpu") for folder in (tmp_path / "sent", checkpoint))
    torch.testing.assert_close(sent.encode("ag bh"), kept.encode("ag bh"))
    assert ModelCard.load(tmp_path / "sent/README.md").data.pipeline_tag == "sentence-similarity"


def test_a_run_that_saved_nothing_says_that_it_uploads_nothing(hub, one_process, plugin):
    stops = plugin("""
        from swift.callbacks import TrainerCallback, callbacks_map

        class AtOnce(TrainerCallback):
            def on_train_begin(self, args, state, control, **kwargs):
                control.should_training_stop = True

        callbacks_map["at_once"] = AtOnce
    """)
    with pytest.raises(SwiftError, match="saved no checkpoint"):
        one_process.run(**PUSH, hub_token=TOKEN, external_plugins=stops, callbacks="at_once")
