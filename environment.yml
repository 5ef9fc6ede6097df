# Everything that kvcal needs to build and to pass its tests, without root. docs/installing.md has the commands.
name: kvcal
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gcc>=16
  - gcc_linux-64>=16
  - cmake>=4.4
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
  - gxx>=16
  - gxx_linux-64>=16
  - cmocka
  - git
  - python=3.11
  - pip
