#!/usr/bin/env bash
# Builds build/kvcal-mpi, and runs it or the tests. Only what is missing is installed, from Debian or Ubuntu.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

# WHAT:PACKAGE, where WHAT is a program or a pkg-config module, or several joined by slashes of which one will do.
build_needs=(
    cc:build-essential make:make cmake:cmake pkg-config:pkg-config mpicc:libopenmpi-dev
    parallel_hdf5:libhdf5-openmpi-dev glib-2.0:libglib2.0-dev jansson:libjansson-dev yaml-0.1:libyaml-dev
    libpcre2-8:libpcre2-dev libutf8proc:libutf8proc-dev libcurl:libcurl4-openssl-dev libcrypto:libssl-dev
    libzip:libzip-dev libxxhash:libxxhash-dev libisal:libisal-dev zlib:zlib1g-dev certificates:ca-certificates
    lapacke:liblapacke-dev lapacke:libopenblas0-pthread
)
test_needs=(c++:g++ git:git cmocka:libcmocka-dev mpirun:openmpi-bin python_venv:python3-venv)
linters=(clang-format-22:clang-format-22 clang-tidy-22:clang-tidy-22 shellcheck:shellcheck)
# Tests that need one of these skip without it.
test_extras=(chromium/chromium-browser:chromium dpkg-shlibdeps:dpkg-dev file:file groff:groff-base)
# Only root can run the private Slurm.
((EUID != 0)) || test_extras+=(ip:iproute2 slurmctld:slurm-wlm munged:munge)

say() { echo "bootstrap: $*" >&2; }
has() { PATH=$PATH:/usr/sbin command -v "$1" >/dev/null; }

# Conda's compiler does not see the system's libraries.
compiler_is_condas() { [[ ${CONDA_PREFIX:-} && $(command -v "${CC:-cc}") == "$CONDA_PREFIX"/* ]]; }

is_present() {
    local what
    case $1 in
    parallel_hdf5) has h5pcc || grep -qs 'define H5_HAVE_PARALLEL' "${HDF5_ROOT:-}/include/H5pubconf.h" ;;
    certificates) compiler_is_condas || [[ ! -e /etc/debian_version || -e /etc/ssl/certs/ca-certificates.crt ]] ;;
    # Debian's OpenBLAS comes without LAPACKE.
    lapacke) { pkg-config --exists lapacke || [[ -e $(pkg-config --variable=includedir openblas)/lapacke.h ]]; } 2>/dev/null ;;
    python_venv) python3 -c 'import ensurepip' 2>/dev/null ;;
    *)
        for what in ${1//\// }; do
            has "$what" || pkg-config --exists "$what" 2>/dev/null && return
        done
        return 1
        ;;
    esac
}

# Whether apt can supply these packages.
can_install() {
    ! compiler_is_condas && has apt-get || return 1
    # Debian's HDF5 would bring a second MPI into the program.
    [[ " $* " != *" libhdf5-openmpi-dev "* || $(command -v mpicc) =~ ^(|(/usr)?/bin/mpicc)$ ]] || return 1
    ((EUID != 0)) || return 0
    has sudo && say "asking sudo for the right to install $*" && { sudo -n true 2>/dev/null || sudo -v; }
}

# Sets `missing` to the packages that it could not install, and fails if there are any.
install_missing() {
    local need as_root=()
    missing=()
    for need in "$@"; do
        is_present "${need%:*}" || missing+=("${need#*:}")
    done
    ((${#missing[@]})) || return 0
    can_install "${missing[@]}" || return 1
    ((EUID == 0)) || as_root=(sudo)
    say "installing ${missing[*]}"
    "${as_root[@]}" apt-get update -qq >&2 || exit
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >&2 ||
        exit
}

require() {
    install_missing "$@" && return
    say "these are missing, by their Debian names: ${missing[*]}"
    say "load your site's modules for them (HDF5 must be built with the MPI in use), or take everything from conda-forge,"
    say "which needs no root: conda env create --file $root/environment.yml && conda activate kvcal"
    exit 1
}

build() {
    local folder=$root/$1 tools
    shift
    # CMake would keep the compiler and libraries that it found before a module or an environment was loaded.
    tools=$(type -P "${CC:-cc}" mpicc h5pcc; echo "${HDF5_ROOT:-}")
    if [[ -e $folder/tools.txt && $(<"$folder/tools.txt") != "$tools" ]]; then
        say "the compiler, MPI or HDF5 has changed, so $folder is configured afresh"
        rm -rf "$folder/CMakeCache.txt" "$folder/CMakeFiles"
    fi
    mkdir -p "$folder"
    echo "$tools" >"$folder/tools.txt"
    cmake -S "$root" -B "$folder" --log-level=NOTICE -DCMAKE_RULE_MESSAGES=OFF "$@" >&2
    cmake --build "$folder" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" >&2
}

install_python_oracles() {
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
    say "installing llama.cpp from conda-forge"
    micromamba create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge 'llama.cpp=*=cpu*' >&2 ||
        say "llama.cpp could not be installed, so its tests will be skipped"
}

case ${1:-} in
build | run)
    require "${build_needs[@]}"
    build build
    [[ $1 == build ]] || exec "$root/build/kvcal-mpi" "${@:2}"
    ;;
test)
    require "${build_needs[@]}" "${test_needs[@]}"
    install_missing "${test_extras[@]}" || say "some tests will be skipped without ${missing[*]}"
    # As a pipeline they run side by side, and an interrupt reaches both.
    {
        install_python_oracles
        install_llama_cpp
    } >&2 | {
        build build -DKVCAL_TESTS=ON
        build build-sanitized -DKVCAL_TESTS=ON -DKVCAL_SANITIZE=ON -DKVCAL_CUDA=OFF
    }
    export PATH=$root/.venv/bin:$PATH:/usr/sbin
    if ! compiler_is_condas && install_missing "${linters[@]}"; then
        "$root/tests/lint"
    else
        say "the linters are skipped: they need the system's compiler, clang-format-22, clang-tidy-22 and shellcheck"
    fi
    "$root/tests/run"
    ;;
*)
    echo "usage: ./bootstrap.sh run [kvcal-mpi's arguments] | build | test" >&2
    exit 2
    ;;
esac
