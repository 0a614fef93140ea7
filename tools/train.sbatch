#!/usr/bin/env bash
# A template for SLURM. First, on a node that has a network: lit-ctg fetch --config CONFIG
#
#   sbatch tools/train.sbatch --config critic/sentiment --data.path reviews.csv
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

export HF_HUB_OFFLINE=1
srun lit-ctg fit "$@" --trainer.num_nodes "$SLURM_JOB_NUM_NODES" --trainer.devices "$SLURM_NTASKS_PER_NODE" --ckpt_path last
status=$?
# Five minutes before the time limit, SIGUSR1 makes the run save and exit with 138.
if [ "$status" = 138 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
