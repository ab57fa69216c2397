#!/bin/sh
# Eight-rank ZeRO-3 LoRA on Qwen3-VL-32B, starting afresh from an earlier adapter: the command of ms-swift's report 8171.
# Further arguments, such as --use_ray, are passed on.
MODEL=${MODEL:-Qwen3-VL-32B-Instruct/}
ADAPTER=${ADAPTER:-outputs/v0-20260219-091207/checkpoint-22966/}

CUDA_VISIBLE_DEVICES=0,1,2,3,4,5,6,7 NPROC_PER_NODE=8 exec nohup swift sft \
  --model "$MODEL" --dataset train.jsonl --val_dataset eval_200.jsonl \
  --train_type lora --torch_dtype bfloat16 --num_train_epochs 1 \
  --per_device_train_batch_size 1 --per_device_eval_batch_size 1 --learning_rate 2e-5 \
  --lora_rank 300 --lora_alpha 300 --freeze_llm false --freeze_vit true --gradient_accumulation_steps 1 \
  --save_steps 500 --save_total_limit 5 --logging_steps 5 --max_new_tokens 12800 --max_length 16000 \
  --output_dir outputs/ --resume_from_checkpoint "$ADAPTER" \
  --resume_only_model true --ignore_data_skip true --warmup_steps 300 --dataloader_num_workers 0 \
  --optim adamw_8bit --attn_impl flash_attn --do_eval false --truncation_strategy delete \
  --torch_empty_cache_steps 20 --max_pixels 409600 --deepspeed zero3 "$@"
