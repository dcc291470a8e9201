#!/bin/bash
# Submit from the checkout: sbatch demos/geothermal_3d.slurm
# If time runs out, submit it again. It goes on from its checkpoint, on any number of ranks.
#SBATCH --job-name=geothermal
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=32
#SBATCH --mem-per-cpu=2G
#SBATCH --time=01:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
set -euo pipefail

# Load or activate the site's DOLFINx here: see docs/clusters.md.

export XDG_CACHE_HOME=$PWD/cache # compiled forms, which all nodes must see
srun ./run python demos/geothermal_3d.py --cells "${CELLS:-126}" --groups "${RANK_GROUPS:-2}" \
    --checkpoint geothermal/checkpoint --output geothermal/results
