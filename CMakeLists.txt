cmake_minimum_required(VERSION 3.22)
project(kvcal VERSION 0.1.0 LANGUAGES C)

option(KVCAL_PROGRAM "Build kvcal-mpi; without it, libkvcal needs only GLib and Jansson" ON)
option(KVCAL_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(KVCAL_TESTS "Build the tests" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
# The program and libkvcal share objects.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;$<$<BOOL:${KVCAL_PROGRAM}>:-Werror>>")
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
foreach(package glib-2.0 jansson)
  pkg_check_modules(${package} REQUIRED IMPORTED_TARGET ${package})
endforeach()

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
pkg_search_module(hdf5 REQUIRED IMPORTED_TARGET hdf5-openmpi hdf5)
foreach(package yaml-0.1 libpcre2-8 libutf8proc libcurl libcrypto libzip libxxhash lapacke libisal zlib)
  pkg_check_modules(${package} REQUIRED IMPORTED_TARGET ${package})
endforeach()

kvcal_folder(hub kvcal_base PkgConfig::libcurl PkgConfig::libcrypto PkgConfig::libzip)
kvcal_folder(text kvcal_hub PkgConfig::libpcre2-8 PkgConfig::libutf8proc OpenMP::OpenMP_C)
kvcal_folder(journal kvcal_base PkgConfig::libxxhash)
kvcal_folder(pass kvcal_journal kvcal_cache kvcal_text kvcal_kernels)
kvcal_folder(analysis kvcal_pass PkgConfig::lapacke)
kvcal_folder(cluster kvcal_journal kvcal_cache kvcal_kernels MPI::MPI_C)
kvcal_folder(output kvcal_analysis kvcal_cluster PkgConfig::hdf5 PkgConfig::libisal PkgConfig::zlib)
kvcal_folder(report kvcal_output)
kvcal_folder(job kvcal_text PkgConfig::yaml-0.1)
kvcal_folder(commands kvcal_job kvcal_report)

set(builtin_text ${PROJECT_SOURCE_DIR}/data/sample.txt)
set_source_files_properties(src/text/corpus.c PROPERTIES
  COMPILE_DEFINITIONS BUILTIN_TEXT_PATH="${builtin_text}" OBJECT_DEPENDS ${builtin_text})

add_executable(kvcal-mpi src/main.c)
target_link_libraries(kvcal-mpi PRIVATE kvcal_commands)

if(KVCAL_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
