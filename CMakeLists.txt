cmake_minimum_required(VERSION 4.4)
project(kvcal VERSION 0.1.0 LANGUAGES C
        DESCRIPTION "finds how to store a language model's KV cache in the fewest bits")
if(CMAKE_C_COMPILER_ID STREQUAL "GNU" AND CMAKE_C_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "kvcal needs GCC 16 or later, and ${CMAKE_C_COMPILER} is ${CMAKE_C_COMPILER_VERSION}. Name a newer "
                      "one in CC, or take it from environment.yml as docs/installing.md describes.")
endif()
include(GNUInstallDirs)

option(KVCAL_PROGRAM "Build kvcal-mpi; without it, libkvcal needs only GLib and Jansson" ON)
option(KVCAL_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(KVCAL_TESTS "Build the tests" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 23)
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CUDA_STANDARD 20) # the newest that nvcc has
# The program and libkvcal share objects.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
# A site's modules and a conda environment lie outside the loader's path.
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
# Otherwise CMake leaves room in that path as an empty entry, which loads libraries from the working folder.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
# A newer compiler's new warning must not stop a user's build.
set(CMAKE_COMPILE_WARNING_AS_ERROR ${KVCAL_TESTS})
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra>")
add_compile_definitions($<$<COMPILE_LANGUAGE:C>:_GNU_SOURCE> KVCAL_VERSION="${PROJECT_VERSION}")
include_directories(${PROJECT_SOURCE_DIR} src)
if(KVCAL_SANITIZE)
  set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_options("$<$<COMPILE_LANGUAGE:C>:${sanitize};-O1;-g1>")
  add_link_options("$<$<LINK_LANGUAGE:C>:${sanitize}>")
endif()

find_package(PkgConfig REQUIRED)
# libgomp reads its settings as it loads. Linked statically, it does so after kernels/devices.c has set one.
find_library(OpenMP_gomp_LIBRARY NAMES libgomp.a gomp HINTS ${CMAKE_C_IMPLICIT_LINK_DIRECTORIES})
find_package(OpenMP REQUIRED COMPONENTS C)
# A shared library cannot hold that archive, and shares its host's threads instead.
list(TRANSFORM OpenMP_C_LIBRARIES REPLACE ".*libgomp\\.a$"
     "$<IF:$<STREQUAL:$<TARGET_PROPERTY:TYPE>,SHARED_LIBRARY>,gomp,${OpenMP_gomp_LIBRARY}>")
set_target_properties(OpenMP::OpenMP_C PROPERTIES INTERFACE_LINK_LIBRARIES "${OpenMP_C_LIBRARIES}")
pkg_check_modules(glib-2.0 REQUIRED IMPORTED_TARGET glib-2.0>=2.70)
pkg_check_modules(jansson REQUIRED IMPORTED_TARGET jansson)

# One library a folder of src/, linked to what follows its name.
function(kvcal_folder name)
  file(GLOB sources CONFIGURE_DEPENDS src/${name}/*.c)
  add_library(kvcal_${name} STATIC ${sources})
  target_link_libraries(kvcal_${name} PUBLIC ${ARGN})
endfunction()

kvcal_folder(base PkgConfig::glib-2.0 PkgConfig::jansson m)
add_library(kvcal_hub_names STATIC src/hub/names.c)
target_link_libraries(kvcal_hub_names PUBLIC kvcal_base)
kvcal_folder(model kvcal_hub_names OpenMP::OpenMP_C)
kvcal_folder(cache kvcal_model kvcal_kernels ${CMAKE_DL_LIBS})
# A fused multiply-add would round differently from bitsandbytes and ggml, and traps would not vectorize.
set_source_files_properties(src/model/nf4.c src/model/weight_codes.c src/model/super_blocks.c PROPERTIES
  COMPILE_OPTIONS "-ffp-contract=off;-fno-trapping-math;-fno-math-errno")

add_subdirectory(kernels)
add_subdirectory(src/library)
if(NOT KVCAL_PROGRAM)
  return()
endif()

find_package(MPI REQUIRED COMPONENTS C)
# Through h5pcc or HDF5_ROOT, as a site's module may have no pkg-config file.
set(HDF5_PREFER_PARALLEL ON)
set(HDF5_NO_FIND_PACKAGE_CONFIG_FILE ON) # or another HDF5's CMake files would win over both
find_package(HDF5 REQUIRED COMPONENTS C)
# HDF5_IS_PARALLEL rests on the wording of h5pcc's output.
find_file(hdf5_settings H5pubconf.h PATHS ${HDF5_INCLUDE_DIRS} NO_DEFAULT_PATH NO_CACHE REQUIRED)
file(STRINGS ${hdf5_settings} hdf5_is_parallel REGEX "define H5_HAVE_PARALLEL 1")
if(NOT hdf5_is_parallel)
  message(FATAL_ERROR "The HDF5 in ${HDF5_INCLUDE_DIRS} was built without MPI. Put a parallel one's h5pcc on the PATH, "
                      "or its prefix in HDF5_ROOT, and configure a new build folder.")
endif()
pkg_search_module(lapacke REQUIRED IMPORTED_TARGET lapacke openblas)
foreach(package yaml-0.1 libpcre2-8 libutf8proc libcurl libcrypto libzip libxxhash libisal zlib)
  pkg_check_modules(${package} REQUIRED IMPORTED_TARGET ${package})
endforeach()

kvcal_folder(hub kvcal_base PkgConfig::libcurl PkgConfig::libcrypto PkgConfig::libzip)
kvcal_folder(text kvcal_hub PkgConfig::libpcre2-8 PkgConfig::libutf8proc OpenMP::OpenMP_C)
kvcal_folder(journal kvcal_base PkgConfig::libxxhash)
kvcal_folder(pass kvcal_journal kvcal_cache kvcal_text kvcal_kernels)
kvcal_folder(analysis kvcal_pass PkgConfig::lapacke)
kvcal_folder(cluster kvcal_journal kvcal_cache kvcal_kernels MPI::MPI_C)
kvcal_folder(output kvcal_analysis kvcal_cluster HDF5::HDF5 PkgConfig::libisal PkgConfig::zlib)
kvcal_folder(report kvcal_output)
kvcal_folder(job kvcal_text PkgConfig::yaml-0.1)
kvcal_folder(commands kvcal_job kvcal_report)

add_executable(kvcal-mpi src/main.c)
target_link_libraries(kvcal-mpi PRIVATE kvcal_commands)
include(packaging/install.cmake)

if(KVCAL_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
