#!/bin/sh
# Submits a job to a cluster whose nodes have swift-lockstep and ray[default]. Run it in a folder that they all share.
#
#   RAY_AUTH_TOKEN=... ray_job.sh http://127.0.0.1:8265 [more flags]
#
# That address is for the head itself. Ray allows a stopped job 3 s to save, unless the head was started with a
# larger RAY_JOB_STOP_WAIT_TIME_S.
set -eu
dashboard=$1
shift

# Absolute paths, since the job starts in a folder of Ray's choosing.
RAY_AUTH_MODE=token exec ray job submit --address "$dashboard" -- \
  swift sft --use_ray --model HuggingFaceTB/SmolLM2-135M-Instruct --dataset "$PWD/examples/data/chat.jsonl" \
  --output_dir "$PWD/output" --add_version false --resume_from_checkpoint latest --save_minutes 20 --save_total_limit 2 "$@"
