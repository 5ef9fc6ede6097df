#!/usr/bin/env bash
# sbatch [sbatch flags] slurm/COMMAND.sh [JOB.yaml] [kvcal flags]
#
# The other scripts here are links to this one, and its name picks the command. One rank a GPU. Flags to sbatch override
# the lines below, as in --nodes=2, or --gres=none on a CPU partition. Before the time limit the job saves its work and
# is requeued, unless it has saved nothing new.
#   KVCAL            the program (default: the one installed or built with this script, else build/kvcal-mpi under
#                    the folder of submission, else on the PATH)
#   KVCAL_GRACE      seconds that saving may take after the warning (default: 120)
#   SLURM_MPI_TYPE   srun's MPI plug-in (default: pmix)
#SBATCH --job-name=kvcal
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --gres=gpu:8
#SBATCH --mem=0
#SBATCH --time=01:00:00
#SBATCH --signal=B:USR1@150
#SBATCH --requeue
#SBATCH --output=kvcal-%j.log
#SBATCH --open-mode=append
set -euo pipefail

warned=
trap 'warned=yes' USR1
# Slurm sends this to the ranks too. If the script ended, they would be killed before they have saved.
trap 'warned=' TERM

# Slurm runs a copy of this file, so its own path says nothing of its name or of where it came from.
programs=("${SLURM_SUBMIT_DIR:?submit this script with sbatch}/build/kvcal-mpi" kvcal-mpi)
submitted=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%o)
if [[ $submitted =~ ^(.*/)?(calibrate|evaluate|extract|weights)\.sh($|[[:space:]]) ]]; then
    set -- "${BASH_REMATCH[2]}" "$@"
    case ${BASH_REMATCH[1]} in
    */share/kvcal/slurm/) programs=("${BASH_REMATCH[1]%share/kvcal/slurm/}bin/kvcal-mpi" "${programs[@]}") ;;
    */slurm/) programs=("${BASH_REMATCH[1]%slurm/}build/kvcal-mpi" "${programs[@]}") ;;
    esac
fi
[[ ! ${KVCAL:-} ]] || programs=("$KVCAL")
for program in "${programs[@]}"; do
    command -v "$program" >/dev/null && break
    program=
done
if [[ ! $program ]]; then
    echo "kvcal: cannot find the program as any of: ${programs[*]}; run ./bootstrap.sh build, or set KVCAL" >&2
    exit 2
fi

export KVCAL_PROGRESS_MARK=$SLURM_SUBMIT_DIR/.kvcal-$SLURM_JOB_ID.progress
rm -f "$KVCAL_PROGRESS_MARK"
trap 'rm -f "$KVCAL_PROGRESS_MARK"' EXIT

# Since Slurm 22.05, srun does not inherit --cpus-per-task.
srun --mpi="${SLURM_MPI_TYPE:-pmix}" --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "$program" "$@" &
launcher=$!
is_running() { kill -0 "$launcher" 2>/dev/null; }
while is_running && [[ ! $warned ]]; do
    wait "$launcher" || true
done
if is_running; then
    kill -USR1 "$launcher"
    deadline=$((SECONDS + ${KVCAL_GRACE:-120}))
    while is_running && ((SECONDS < deadline)); do sleep 0.2 || true; done
    kill -TERM "$launcher" 2>/dev/null || true
fi
status=0
wait "$launcher" || status=$?

# 0, 1 and 2 are done, failed and bad input.
if [[ $warned ]] && ((status > 2)); then
    if [[ ! -e $KVCAL_PROGRESS_MARK ]]; then
        echo "kvcal: this run saved nothing new, so it is not requeued; submit it again with a longer --time" >&2
        exit 1
    fi
    echo "kvcal: the time limit is near; requeueing job $SLURM_JOB_ID" >&2
    rm -f "$KVCAL_PROGRESS_MARK"
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
