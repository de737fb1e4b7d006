#!/bin/bash
# Runs a suite on one whole GPU node. Submit it from the checkout, after `make setup-gpu`:
#
#   sbatch --partition=gpu scripts/suite.sbatch [SUITE] [OPTION]...
#
# A requeued job goes on where it stopped, if it gets the same GPUs.
#SBATCH --job-name=kvgauge
#SBATCH --nodes=1
#SBATCH --gres=gpu:8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=03:00:00
#SBATCH --open-mode=append
# Two minutes before the time limit, stop in good order and write the report.
#SBATCH --signal=B:TERM@120
set -euo pipefail

suite=${1:-paper-a100}
exec "${KVGAUGE:-.venv/bin/kvgauge}" validate "$suite" "${@:2}" \
  --resume --out "results/$(basename "$suite" .toml)-job-$SLURM_JOB_ID"
