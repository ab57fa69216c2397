# Run it with `swift sft examples/lora.yaml`. Each key is a flag, and the command line overrides it.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: [examples/data/chat.jsonl]
tuner_type: lora
lora_rank: 16
max_steps: 10
output_dir: output
