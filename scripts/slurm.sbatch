#!/usr/bin/env bash
# The reference experiment on two nodes of four GPUs. From the repository's root:
#   sbatch scripts/slurm.sbatch --run logs/headlines
#   sbatch scripts/slurm.sbatch --run logs/headlines --ckpt_path last    # to resume
#SBATCH --job-name=lit_sft
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=24:00:00
# Five minutes before the limit, lit_sft is told to save and stop.
#SBATCH --signal=USR1@300
set -euo pipefail
source .venv/bin/activate

# One task is one GPU. lit_sft takes the counts of nodes and devices from SLURM.
# If one task dies, srun ends the others, which would wait for it until the timeout.
srun --kill-on-bad-exit=1 lit_sft fit --config baichuan2_13b --config zero2 "$@"
