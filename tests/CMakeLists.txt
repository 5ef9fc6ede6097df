pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)
set(CMAKE_BUILD_WITH_INSTALL_RPATH OFF) # nothing here is installed

# unit/NAME.c is a cmocka program; tools/NAME.c lets a Python test reach a library.
function(kvcal_unit_test name)
  add_executable(test-${name} unit/${name}.c)
  target_link_libraries(test-${name} PRIVATE ${ARGN} PkgConfig::cmocka)
  # cmocka 2 deprecates assert_in_range, and cmocka 1 lacks its successors.
  target_compile_options(test-${name} PRIVATE -Wno-deprecated-declarations)
  add_test(NAME ${name} COMMAND test-${name})
endfunction()

function(kvcal_test_tool name)
  add_executable(tool-${name} tools/${name}.c)
  target_link_libraries(tool-${name} PRIVATE ${ARGN})
endfunction()

kvcal_unit_test(numbers kvcal_base)
kvcal_unit_test(routing kvcal_base)
kvcal_unit_test(host_limits kvcal_base)
kvcal_unit_test(formats kvcal_cache)
kvcal_unit_test(awkward_values kvcal_cache)
kvcal_test_tool(quantize kvcal_analysis)
kvcal_unit_test(statistics kvcal_analysis)
kvcal_unit_test(knapsack kvcal_analysis)
kvcal_unit_test(reservoir kvcal_analysis)
kvcal_unit_test(op_checks kvcal_kernels)
kvcal_unit_test(delta kvcal_kernels)
kvcal_unit_test(sampler kvcal_pass)
kvcal_unit_test(library kvcal PkgConfig::glib-2.0 m)

kvcal_test_tool(logits kvcal_pass)
kvcal_test_tool(unpack kvcal_pass)
kvcal_test_tool(decode kvcal_pass)
foreach(name g_malloc g_malloc0 g_malloc_n g_malloc0_n aligned_alloc)
  target_link_options(tool-decode PRIVATE LINKER:--wrap=${name})
endforeach()
kvcal_test_tool(op_speed kvcal_pass)
kvcal_test_tool(checkpoint kvcal_model)
kvcal_test_tool(hub kvcal_hub)
kvcal_test_tool(tokenizer kvcal_text)

set(KVCAL_FUZZ_ENGINE "" CACHE STRING "Link tool-fuzz with this, such as -fsanitize=fuzzer, in place of its own driver")
add_executable(tool-fuzz fuzz/targets.c "$<$<NOT:$<BOOL:${KVCAL_FUZZ_ENGINE}>>:fuzz/main.c;fuzz/mutate.c>")
target_link_libraries(tool-fuzz PRIVATE kvcal_job kvcal_output ${KVCAL_FUZZ_ENGINE})

# mpirun and shells load it too, so it needs no sanitizer.
add_library(faults MODULE tools/faults.c)
set_target_properties(faults PROPERTIES C_VISIBILITY_PRESET default COMPILE_OPTIONS "" LINK_OPTIONS "")

# The program again, with AVX-512 paths that run on any CPU. Its own objects come before the library's.
add_executable(kvcal-mpi-avx512 ${PROJECT_SOURCE_DIR}/src/main.c)
target_link_libraries(kvcal-mpi-avx512 PRIVATE kvcal_commands)
kvcal_cpu_path(kvcal-mpi-avx512 avx512 -DLANES=16 -DEMULATED -Wno-psabi -O1)
kvcal_cpu_path(kvcal-mpi-avx512 avx512_bf16 -DLANES=16 -DEMULATED -Wno-psabi -O1 -DPAIRS)
add_subdirectory(emulator)

add_library(kvcal_leak_check OBJECT tools/leak_check.c)
target_link_libraries(kvcal_leak_check PRIVATE MPI::MPI_C)
if(KVCAL_SANITIZE)
  target_link_libraries(kvcal-mpi PRIVATE kvcal_leak_check)
  target_link_libraries(kvcal-mpi-avx512 PRIVATE kvcal_leak_check)
endif()

# Tests compile the examples as a user would. This is for the warnings and the linter.
file(GLOB examples ${PROJECT_SOURCE_DIR}/examples/*.c)
add_library(kvcal_examples OBJECT ${examples})
target_include_directories(kvcal_examples PRIVATE ${PROJECT_SOURCE_DIR}/include)
