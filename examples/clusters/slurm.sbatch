#!/bin/bash
# sbatch examples/clusters/slurm.sbatch, in a folder that all nodes share.
# Two minutes before the time limit the job saves and stops. Submitted again, or requeued, it goes on from there.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --no-kill

export NNODES=$SLURM_NNODES MASTER_PORT=29500
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR

srun --no-kill --kill-on-bad-exit=0 --wait=0 bash -c 'NODE_RANK=$SLURM_NODEID exec "$@"' -- \
  swift sft --model HuggingFaceTB/SmolLM2-135M-Instruct --dataset examples/data/chat.jsonl \
  --output_dir output --add_version false --resume_from_checkpoint latest --save_minutes 20 --save_total_limit 2 --min_ranks 8
