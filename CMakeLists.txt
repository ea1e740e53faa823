cmake_minimum_required(VERSION 3.18)
project(samewise LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
include_directories(csrc)

# Contraction would fuse a multiply and an add on some processors and not on others.
if(MSVC)
  if(MSVC_VERSION LESS 1930)
    message(FATAL_ERROR "samewise needs Visual Studio 2022 or newer: older ones contract even with /fp:precise.")
  endif()
  # In C++17 mode, MSVC's default lambdas do not see the constexpr values around them as constants.
  add_compile_options(/fp:precise /permissive- /Zc:lambda)
  set(flags_avx2 /arch:AVX2)
  set(flags_avx2vnni /arch:AVX2)
  set(flags_avx512 /arch:AVX512)
  set(flags_avx512vnni /arch:AVX512)
else()
  add_compile_options(-ffp-contract=off -fno-fast-math -fno-math-errno -fno-trapping-math -Wall)
  if(CMAKE_CXX_COMPILER_ID MATCHES Clang)
    add_compile_options(-Wno-for-loop-analysis)  # It misses what a lambda changes.
  endif()
  set(flags_avx2 -mavx2 -mfma -mf16c)
  set(flags_avx2vnni -mavxvnni ${flags_avx2})
  set(flags_avx512 -mavx512f -mavx512bw ${flags_avx2})
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    list(APPEND flags_avx512 -Wno-uninitialized -Wno-maybe-uninitialized)  # GCC 12 warns about its own intrinsics.
  endif()
  set(flags_avx512vnni -mavx512vnni ${flags_avx512})
endif()

add_library(core STATIC
  csrc/graph/delta_net.cpp csrc/graph/executor.cpp csrc/graph/graph.cpp csrc/graph/head.cpp csrc/graph/page_layout.cpp
  csrc/graph/pages.cpp csrc/graph/sequence_ops.cpp csrc/graph/source_encoding.cpp
  csrc/runtime/cpu_features.cpp csrc/runtime/memory.cpp csrc/runtime/profiler.cpp csrc/runtime/thread_pool.cpp
  csrc/sampler/filters.cpp csrc/sampler/rules.cpp csrc/sampler/sampler.cpp csrc/sampler/screening.cpp
  csrc/sampler/timestamps.cpp csrc/speech/alignment.cpp csrc/speech/log_mel.cpp
  csrc/weights/experts.cpp csrc/weights/grouping.cpp csrc/weights/linear.cpp csrc/weights/lora.cpp
  csrc/weights/matrix.cpp csrc/weights/screen.cpp)
target_compile_definitions(core PRIVATE SAMEWISE_SET=portable)  # For kernels/formats.h, which also packs the weights.
target_precompile_headers(core PRIVATE csrc/common.h)
find_package(Threads REQUIRED)
target_link_libraries(core PUBLIC Threads::Threads)

set(instruction_sets portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  list(APPEND instruction_sets avx2 avx512 avx512vnni)
  target_compile_definitions(core PRIVATE SAMEWISE_X86)
  include(CheckCXXCompilerFlag)
  list(GET flags_avx2vnni 0 newest_flag)
  check_cxx_compiler_flag(${newest_flag} has_avx2vnni)
  if(has_avx2vnni)
    list(APPEND instruction_sets avx2vnni)
    target_compile_definitions(core PRIVATE SAMEWISE_AVX2VNNI)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$" AND NOT MSVC)
  list(APPEND instruction_sets neon)
  target_compile_definitions(core PRIVATE SAMEWISE_ARM)
endif()
foreach(name IN LISTS instruction_sets)
  add_library(kernels_${name} OBJECT csrc/kernels/kernels.cpp)
  target_compile_definitions(kernels_${name} PRIVATE
    SAMEWISE_BUILD_${name} SAMEWISE_SET=${name} SAMEWISE_SET_NAME="${name}" SAMEWISE_SET_TABLE=${name}_kernels)
  target_compile_options(kernels_${name} PRIVATE ${flags_${name}})
  target_sources(core PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endforeach()

if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NOSTRIP csrc/bindings/module.cpp)
  target_link_libraries(_native PRIVATE core)
  install(TARGETS _native LIBRARY DESTINATION samewise)
endif()

option(SAMEWISE_KERNEL_TESTS "Build kernel_tests beside the Python module, from the same objects" OFF)
if(SAMEWISE_KERNEL_TESTS OR NOT SKBUILD)
  add_executable(kernel_tests csrc/tests/kernel_tests.cpp)
  target_link_libraries(kernel_tests PRIVATE core)
endif()
