# Everything that kvcal needs to build and to pass its tests, without root. docs/installing.md has the commands.
name: kvcal
channels:
  - conda-forge
  - nodefaults
dependencies:
  - c-compiler
  - cmake
  - make
  - pkg-config
  - openmpi
  - hdf5=*=mpi_openmpi_*
  - glib
  - jansson
  - yaml
  - pcre2
  - libutf8proc
  - libcurl
  - openssl
  - libzip
  - xxhash
  - openblas
  - isa-l
  - zlib
  # The tests
  - cxx-compiler
  - cmocka
  - git
  - python=3.11
  - pip
