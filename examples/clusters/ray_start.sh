#!/bin/sh
# A Ray cluster started by hand. Every node needs the same RAY_AUTH_TOKEN, and this folder on a shared file system.
#
#   on the head:     ray_start.sh head HEAD_IP
#   on each other:   ray_start.sh node HEAD_IP
#   on any of them:  ray_start.sh train HEAD_IP [more flags]
set -eu
: "${RAY_AUTH_TOKEN:?set it to the same secret on every node, such as the output of: openssl rand -hex 32}"
export RAY_AUTH_MODE=token
role=$1 head=$2
shift 2

case $role in
head) exec ray start --head --node-ip-address "$head" --port 6379 --disable-usage-stats "$@" ;;
node) exec ray start --address "$head:6379" "$@" ;;
train)
  exec swift sft --use_ray --ray_address "$head:6379" \
    --model HuggingFaceTB/SmolLM2-135M-Instruct --dataset examples/data/chat.jsonl \
    --output_dir output --add_version false --resume_from_checkpoint latest --save_minutes 20 --save_total_limit 2 "$@"
  ;;
*) echo "The role is head, node or train, not $role." >&2 && exit 2 ;;
esac
