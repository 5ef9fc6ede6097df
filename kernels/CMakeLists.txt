file(GLOB sources CONFIGURE_DEPENDS *.c cpu/*.c check/*.c)
add_library(kvcal_kernels STATIC ${sources})
target_link_libraries(kvcal_kernels PUBLIC kvcal_base OpenMP::OpenMP_C ${CMAKE_DL_LIBS})
# A fused multiply-add could move a value across the boundary between two codes.
set_source_files_properties(cpu/plain_quantize.c PROPERTIES COMPILE_OPTIONS -ffp-contract=off)

# Compiles cpu/tuned/ once more, as `path` with the flags that follow, into `target`.
function(kvcal_cpu_path target path)
  file(GLOB sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/cpu/tuned/*.c)
  add_library(${target}_${path} OBJECT ${sources})
  target_compile_options(${target}_${path} PRIVATE -DPATH=${path} -fno-math-errno -fno-trapping-math ${ARGN})
  set_source_files_properties(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/cpu/tuned/quantize.c PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
  target_link_libraries(${target}_${path} PRIVATE kvcal_base OpenMP::OpenMP_C)
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:${target}_${path}>)
endfunction()

kvcal_cpu_path(kvcal_kernels portable -DLANES=4)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  set(avx512 -DLANES=16 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  kvcal_cpu_path(kvcal_kernels avx2 -DLANES=8 -mavx2 -mfma)
  kvcal_cpu_path(kvcal_kernels avx512 ${avx512})
  kvcal_cpu_path(kvcal_kernels avx512_bf16 ${avx512} -DPAIRS -mavx512bf16)
endif()
add_subdirectory(cuda)
