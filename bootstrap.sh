#!/usr/bin/env bash
# Installs what is missing (Debian and Ubuntu packages), builds build/kvcal-mpi, and runs it or the tests.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

# WHAT:PACKAGE, where WHAT is a program or a pkg-config module, or several joined by slashes of which one will do.
build_needs=(
    cc:build-essential make:make cmake:cmake pkg-config:pkg-config update-ca-certificates/update-ca-trust:ca-certificates
    mpicc:libopenmpi-dev mpirun:openmpi-bin hdf5-openmpi/h5pcc:libhdf5-openmpi-dev glib-2.0:libglib2.0-dev
    jansson:libjansson-dev yaml-0.1:libyaml-dev libpcre2-8:libpcre2-dev libutf8proc:libutf8proc-dev
    libcurl:libcurl4-openssl-dev libcrypto:libssl-dev libzip:libzip-dev libxxhash:libxxhash-dev
    lapacke:liblapacke-dev libisal:libisal-dev zlib:zlib1g-dev
)
test_needs=(
    c++:g++ git:git cmocka:libcmocka-dev clang-format:clang-format clang-tidy:clang-tidy shellcheck:shellcheck
    ip:iproute2 chromium/chromium-browser:chromium
)
# Only root can run the private Slurm.
((EUID != 0)) || test_needs+=(slurmctld:slurm-wlm munged:munge)

is_present() {
    local what
    for what in ${1//\// }; do
        PATH=$PATH:/usr/sbin command -v "$what" >/dev/null && return
        pkg-config --exists "$what" 2>/dev/null && return
    done
    return 1
}

install_missing() {
    local need missing=() as_root=()
    for need in "$@"; do
        is_present "${need%:*}" || missing+=("${need#*:}")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || as_root=(sudo)
    if ! command -v apt-get >/dev/null || ! command -v "${as_root[0]:-env}" >/dev/null; then
        echo "bootstrap: install these packages, or your system's equivalents: ${missing[*]}" >&2
        exit 1
    fi
    echo "bootstrap: installing ${missing[*]}" >&2
    "${as_root[@]}" apt-get update -qq >&2
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >&2
}

build() {
    local folder=$root/$1
    shift
    cmake -S "$root" -B "$folder" --log-level=NOTICE -DCMAKE_RULE_MESSAGES=OFF "$@" >&2
    cmake --build "$folder" --parallel "$(nproc)" >&2
}

install_python_oracles() {
    python3 -c 'import ensurepip' 2>/dev/null || test_needs+=(ensurepip:python3-venv)
    install_missing "${test_needs[@]}"
    if ! cmp -s "$root/tests/requirements.txt" "$root/.venv/requirements.txt"; then
        python3 -m venv "$root/.venv"
        "$root/.venv/bin/pip" install --quiet --requirement "$root/tests/requirements.txt"
        cp "$root/tests/requirements.txt" "$root/.venv/"
    fi
}

# Without it, the tests that compare with llama.cpp skip.
install_llama_cpp() {
    local folder=$root/.venv/llama.cpp
    [[ ! -x $folder/bin/llama-perplexity ]] && command -v micromamba >/dev/null || return 0
    echo "bootstrap: installing llama.cpp from conda-forge" >&2
    micromamba create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge 'llama.cpp=*=cpu*' >&2 ||
        echo "bootstrap: llama.cpp could not be installed, so its tests will be skipped" >&2
}

case ${1:-} in
build | run)
    install_missing "${build_needs[@]}"
    build build
    [[ $1 == build ]] || exec "$root/build/kvcal-mpi" "${@:2}"
    ;;
test)
    install_missing "${build_needs[@]}"
    install_python_oracles
    install_llama_cpp
    build build -DKVCAL_TESTS=ON
    build build-sanitized -DKVCAL_TESTS=ON -DKVCAL_SANITIZE=ON -DKVCAL_CUDA=OFF
    export PATH=$root/.venv/bin:$PATH:/usr/sbin
    "$root/tests/lint"
    "$root/tests/run"
    ;;
*)
    echo "usage: ./bootstrap.sh run [kvcal-mpi's arguments] | build | test" >&2
    exit 2
    ;;
esac
