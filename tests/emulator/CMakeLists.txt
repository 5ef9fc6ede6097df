# The real CUDA sources as C++, with include/ in place of the toolkit and of both ptx.cuh.
enable_language(CXX)
file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/kernels/cuda/*.cu
     ${PROJECT_SOURCE_DIR}/kernels/cuda/hopper/*.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)

add_library(kvcal_emulator OBJECT blas.cpp hopper.cpp memory.cpp runtime.cpp threads.cpp warp.cpp)
target_include_directories(kvcal_emulator BEFORE PUBLIC include)
target_compile_options(kvcal_emulator PUBLIC -fno-strict-aliasing -fno-semantic-interposition ${sanitize})
target_link_options(kvcal_emulator PUBLIC ${sanitize})

add_library(nccl-emulated MODULE nccl.cpp)
target_include_directories(nccl-emulated BEFORE PRIVATE include)

add_library(kvcal-cuda-emulated MODULE ${kernels})
target_include_directories(kvcal-cuda-emulated BEFORE PRIVATE include)
set_source_files_properties(${PROJECT_SOURCE_DIR}/kernels/cuda/link.cu PROPERTIES
  COMPILE_DEFINITIONS NCCL_LIBRARY="$<TARGET_FILE:nccl-emulated>")
add_dependencies(kvcal-cuda-emulated nccl-emulated)
target_compile_options(kvcal-cuda-emulated PRIVATE -O1 -fopenmp -Wno-psabi)
target_link_libraries(kvcal-cuda-emulated PRIVATE kvcal_emulator)
target_link_options(kvcal-cuda-emulated PRIVATE -fopenmp LINKER:--version-script=${PROJECT_SOURCE_DIR}/kernels/cuda/exports.map)
