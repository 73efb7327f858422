cmake_minimum_required(VERSION 3.18)
project(headscope LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Link-time optimisation could move wide instructions into code that every processor runs.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

include_directories(csrc)
add_compile_options(-Wall -Wextra -Wno-psabi -fno-math-errno -fno-strict-aliasing -ffp-contract=fast)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
  add_compile_options(-fno-schedule-insns)  # that pass moves loads up until the tiles' sums spill
endif()

option(HEADSCOPE_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
if(HEADSCOPE_SANITIZE)
  add_compile_options(-g -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

pybind11_add_module(_C csrc/bindings.cpp csrc/parallel.cpp csrc/attention/launch.cpp csrc/attention/copies.cpp
                    csrc/attention/backward_launch.cpp csrc/linalg/launch.cpp csrc/linear/launch.cpp
                    csrc/linalg/subspaces.cpp csrc/linalg/svd.cpp csrc/linalg/lapack.cpp)
target_link_libraries(_C PRIVATE Threads::Threads)

# No build links an OpenMP runtime: a second one beside torch's is slow on Linux, and aborts on macOS.
option(HEADSCOPE_OPENMP "Run on torch's OpenMP threads, found at run time; OFF always starts threads of our own" ON)
target_compile_definitions(_C PRIVATE HEADSCOPE_OPENMP=$<BOOL:${HEADSCOPE_OPENMP}>)

# One source to a folder, compiled once per instruction set; its launch.cpp chooses at run time.
function(add_kernel folder isa)
  add_library(${folder}_${isa} OBJECT csrc/${folder}/kernel.cpp)
  target_compile_definitions(${folder}_${isa} PRIVATE HEADSCOPE_KERNEL=${isa}_kernel)
  target_compile_options(${folder}_${isa} PRIVATE ${ARGN})
  target_link_libraries(_C PRIVATE ${folder}_${isa})
endfunction()

add_kernel(attention baseline)
add_kernel(linalg baseline)
add_kernel(linear baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  add_kernel(attention avx2 ${AVX2})
  add_kernel(attention avx512 ${AVX512})
  add_kernel(attention avx512_bf16 ${AVX512} -mavx512bf16)
  add_kernel(linalg avx2 ${AVX2})
  add_kernel(linalg avx512 ${AVX512})
  add_kernel(linear avx2 ${AVX2})
  add_kernel(linear avx512 ${AVX512})
  add_kernel(linear avx512_bf16 ${AVX512} -mavx512bf16)
endif()

install(TARGETS _C DESTINATION headscope_kernels)
