"""The flags of ms-swift's 23 `sft` examples that have --task_type, with a tiny model and rows in place of theirs."""

import pytest
from tiny import write_rows

from swift import TrainArguments
from swift.cli.parser import parse
from swift.pipelines.pooling import with_pooling_task
from swift.system.text import HIDDEN, without_secrets

pytestmark = pytest.mark.slow

# Every example has most of these, with one value or another.
USUAL = (
    "num_train_epochs=1 learning_rate=1e-4 warmup_ratio=0.05 torch_dtype=bfloat16 max_length=2048 output_dir=output "
    "per_device_train_batch_size=2 per_device_eval_batch_size=2 gradient_accumulation_steps=8 logging_steps=5 "
    "eval_strategy=steps eval_steps=50 save_steps=50 save_total_limit=2 split_dataset_ratio=0.01 "
    "load_from_cache_file=true dataloader_num_workers=4 dataset_num_proc=4"
)
LORA = "tuner_type=lora lora_rank=8 lora_alpha=32 target_modules=all-linear"
FLASH = "attn_impl=flash_attn padding_free=true"
PACKED = "packing=true attn_impl=flash_attn save_only_model=true"
CLASSIFIER = f"task_type=seq_cls {LORA}"
EMBEDDING = "task_type=embedding loss_type=infonce dataloader_drop_last=true"
RERANKER = "task_type=reranker label_names=labels dataloader_drop_last=true"
JUDGE = "task_type=generative_reranker label_names=labels dataloader_drop_last=true"
POINTWISE, MULTI = "loss_type=pointwise_reranker", "problem_type=multi_label_classification"
EXAMPLES = {
    "a BERT classifier": f"{CLASSIFIER} num_labels=2 truncation_strategy=right",
    "a decoder's classifier": f"{CLASSIFIER} num_labels=2 use_chat_template=false",
    "images without a template": f"{CLASSIFIER} num_labels=265 use_chat_template=false",
    "images in a chat": f"{CLASSIFIER} num_labels=265 use_chat_template=true",
    "several labels": f"{CLASSIFIER} num_labels=3 {MULTI} use_chat_template=false",
    "several labels of images": f"{CLASSIFIER} num_labels=20 {MULTI}",
    "regression": f"{CLASSIFIER} num_labels=1 problem_type=regression use_chat_template=false",
    "a classifier of cached rows": f"{CLASSIFIER} {PACKED} num_labels=265 problem_type=single_label_classification "
    "use_chat_template=true freeze_llm=false freeze_vit=true freeze_aligner=true",
    "text embeddings": f"{EMBEDDING} {LORA} {FLASH} deepspeed=zero2",
    "image embeddings": f"{EMBEDDING} {LORA} {FLASH} deepspeed=zero2 max_length=8192",
    "embeddings under ZeRO-3": f"{EMBEDDING} tuner_type=lora lazy_tokenize=true deepspeed=zero3",
    "a BERT reranker": f"{RERANKER} {POINTWISE} tuner_type=full",
    "a listwise BERT reranker": f"{RERANKER} loss_type=listwise_reranker tuner_type=full",
    "a reranker of images": f"{RERANKER} {POINTWISE} tuner_type=lora {FLASH}",
    "a reranker with a new head": f"{RERANKER} {POINTWISE} tuner_type=lora {FLASH} attn_impl=flash_attn",
    "a judge": f"{JUDGE} {POINTWISE} tuner_type=full padding_side=left deepspeed=zero2",
    "a listwise judge": f"{JUDGE} loss_type=listwise_generative_reranker train_type=full",
    "a judge with LoRA": f"{JUDGE} loss_type=generative_reranker {LORA} {FLASH} deepspeed=zero2",
    "a judge of images": f"{JUDGE} {POINTWISE} {LORA} {FLASH} deepspeed=zero2",
    "a judge of cached rows": f"{JUDGE} {POINTWISE} {PACKED} tuner_type=full padding_side=left deepspeed=zero3",
    "a split classifier": f"{CLASSIFIER} num_labels=2 use_chat_template=false {FLASH} sequence_parallel_size=2",
    "split embeddings": f"{EMBEDDING} model_type=qwen3_emb tuner_type=full {FLASH} sequence_parallel_size=4",
    "a split judge": f"{JUDGE} {POINTWISE} tuner_type=full padding_side=left {FLASH} sequence_parallel_size=4",
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_is_accepted(pooling, tmp_path, name):
    rows = write_rows(tmp_path / "rows.jsonl", [{"query": "ag", "positive": "bh", "label": at % 2} for at in range(9)])
    model = pooling.model("bert" if "BERT" in name else "decoder")
    words = [f"--{word}" for word in (f"model={model}", f"dataset={rows}", *USUAL.split(), *EXAMPLES[name].split())]
    _, task = with_pooling_task(parse(TrainArguments, words, command="sft", about=""))
    assert f"--task_type={task.name}" in words


def test_a_rerankers_answer_tokens_are_recorded_and_a_hubs_token_is_not():
    answers = {"generative_reranker_positive_token": "Yes", "generative_reranker_negative_token": "No"}
    assert without_secrets(answers | {"hub_token": "x", "token": "x"}) == answers | {
        "hub_token": HIDDEN,
        "token": HIDDEN,
    }
