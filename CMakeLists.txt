cmake_minimum_required(VERSION 3.24)
project(jax_moe_comm LANGUAGES NONE)

# Each setting takes its default from the environment variable of the same name.
macro(setting name default description)
  if(DEFINED ENV{${name}})
    set(${name} "$ENV{${name}}" CACHE STRING "${description}" FORCE)
  else()
    set(${name} "${default}" CACHE STRING "${description}")
  endif()
endmacro()

# For `python -m jax_moe_comm doctor`, since pip hides what a build prints.
function(record_build summary)
  file(WRITE "${CMAKE_BINARY_DIR}/_jax_moe_comm_build.py" "SUMMARY = \"${summary}\"\n")
  install(FILES "${CMAKE_BINARY_DIR}/_jax_moe_comm_build.py" DESTINATION .)
endfunction()

setting(JAX_MOE_COMM_CUDA AUTO "Build the CUDA kernels: ON, OFF or AUTO")
setting(JAX_MOE_COMM_NVSHMEM OFF "Build the nvshmem transport too: ON or OFF")
setting(JAX_MOE_COMM_FAULT_INJECTION OFF "Add the hooks by which tests delay warps: ON or OFF")
setting(JAX_MOE_COMM_CUDA_ARCHITECTURES AUTO "The GPUs to build for: a list for CMake, ALL, or AUTO for those that are present")

string(TOUPPER "${JAX_MOE_COMM_CUDA}" cuda_mode)
if(NOT cuda_mode MATCHES "^(ON|OFF|AUTO)$")
  message(FATAL_ERROR "JAX_MOE_COMM_CUDA must be ON, OFF or AUTO, but is '${JAX_MOE_COMM_CUDA}'")
endif()
if(JAX_MOE_COMM_NVSHMEM)
  set(cuda_mode ON)
endif()
if(cuda_mode STREQUAL "OFF")
  record_build("the CUDA kernels were left out, as JAX_MOE_COMM_CUDA was OFF")
  return()
endif()

include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER CACHE)  # Look again next time.
  if(cuda_mode STREQUAL "ON")
    message(FATAL_ERROR "JAX_MOE_COMM_CUDA is ON, but no nvcc works: it needs a C++ compiler, and \
without build isolation it must be on PATH or in CUDACXX")
  endif()
  message(WARNING "No nvcc works, so the CUDA kernels are left out and only the xla transport will work")
  record_build("the CUDA kernels were left out, as there was no GPU to fetch nvcc for, or no C++ compiler that nvcc accepts")
  return()
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
include(tools/architectures.cmake)
choose_architectures("${JAX_MOE_COMM_CUDA_ARCHITECTURES}" CMAKE_CUDA_ARCHITECTURES)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CXX)
enable_language(CUDA)
# FindCUDAToolkit goes unused, because it rejects the toolkit in NVIDIA's wheels.
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
  message(FATAL_ERROR "The kernels need nvcc 12.8 or newer, but this is ${CMAKE_CUDA_COMPILER_VERSION}")
endif()
include_directories(SYSTEM ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
record_build("nvcc ${CMAKE_CUDA_COMPILER_VERSION}, architectures ${CMAKE_CUDA_ARCHITECTURES}, NVSHMEM ${JAX_MOE_COMM_NVSHMEM}")

include_directories(ffi)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
if(NOT JAX_MOE_COMM_FAULT_INJECTION)
  add_compile_definitions(MOE_NO_FAULT_INJECTION)
endif()

# The kernels and their memory, free of XLA and Python.
add_library(moe_runtime OBJECT ffi/runtime/endpoint.cc ffi/runtime/mapping.cc)
# These are compiled once for each back end of ffi/comm.
set(on_any_backend
  ffi/algos/close.cu
  ffi/algos/stream/combine.cu
  ffi/algos/stream/dispatch.cu
  ffi/algos/stream/weighted_redispatch.cu
  ffi/algos/select.cc)
add_library(moe_core STATIC
  ffi/algos/direct/combine.cu
  ffi/algos/direct/dispatch.cu
  ffi/algos/direct/lend.cu
  ffi/algos/direct/weighted_redispatch.cu
  ffi/algos/fused/fetch.cu
  ffi/algos/fused/fused.cu
  ffi/algos/fused/send_sums.cu
  ffi/algos/low_latency/combine.cu
  ffi/algos/low_latency/dispatch.cu
  ffi/algos/low_latency/small_batch.cu
  ffi/route/balance.cu
  ${on_any_backend})
target_link_libraries(moe_core PUBLIC moe_runtime moe_mma)

# The experts' kernels. Those with wgmma need sm_90a, whichever name the list has for Hopper.
add_library(moe_mma STATIC
  ffi/mma/forward_pass.cu
  ffi/mma/grouped_matmul.cu
  ffi/mma/in_parts.cu
  ffi/mma/mma_sync_fp8_matmul.cu
  ffi/mma/mma_sync_matmul.cu
  ffi/mma/quantised_gradient.cu
  ffi/mma/sort_choices.cu
  ffi/mma/sum_by_token.cu)
if(CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)(90|all-major)")
  add_library(moe_wgmma OBJECT
    ffi/mma/wgmma_fp8_matmul.cu ffi/mma/wgmma_matmul.cu ffi/mma/wgmma_small_matmuls.cu
    ffi/mma/wgmma_widening_matmul.cu)
  set_target_properties(moe_wgmma PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_link_libraries(moe_mma PRIVATE moe_wgmma)
  target_compile_definitions(moe_mma PRIVATE MOE_HAS_WGMMA)
endif()

add_executable(kernel_bench
  benchmarks/decoding.cc benchmarks/kernel_bench.cc benchmarks/layer.cc benchmarks/layer_arrays.cu
  benchmarks/round_trip.cc benchmarks/splits.cc benchmarks/tokens.cu)
target_link_libraries(kernel_bench PRIVATE moe_core)
target_compile_options(kernel_bench PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--extended-lambda>)
if(NOT SKBUILD)
  return()
endif()
set_target_properties(kernel_bench PROPERTIES EXCLUDE_FROM_ALL ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

function(find_python_package variable name)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import ${name}; print(${name}.__path__[0])"
    OUTPUT_VARIABLE directory OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${directory}" PARENT_SCOPE)
endfunction()

find_python_package(jaxlib_dir jaxlib)
add_library(moe_handlers OBJECT
  ffi/xla/fused_frame.cc ffi/xla/handlers.cc ffi/xla/matmul_frame.cc ffi/xla/pass_frame.cc
  ffi/xla/xla_endpoint.cc)
target_include_directories(moe_handlers SYSTEM PUBLIC "${jaxlib_dir}/include")

function(add_module name)
  # In a domain of its own, since both modules have a class of endpoints.
  nanobind_add_module(${name} STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN ${name} ${ARGN})
  target_link_libraries(${name} PRIVATE moe_handlers)
  # Keeps this copy of cudart apart from XLA's.
  target_link_options(${name} PRIVATE "$<HOST_LINK:LINKER:--exclude-libs,ALL>")
  # At the top level, so that it is found even when a checkout shadows the installed package.
  install(TARGETS ${name} LIBRARY DESTINATION .)
endfunction()

add_module(_jax_moe_comm_cuda
  ffi/xla/module.cc ffi/xla/local_handlers.cc ffi/xla/expert_handlers.cc
  ffi/runtime/link_test.cu)
target_link_libraries(_jax_moe_comm_cuda PRIVATE moe_core)

if(JAX_MOE_COMM_NVSHMEM)
  find_python_package(nvshmem_dir nvidia.nvshmem)
  add_module(_jax_moe_comm_nvshmem
    ffi/xla/nvshmem_module.cc ffi/comm/nvshmem.cu ${on_any_backend})
  set_target_properties(_jax_moe_comm_nvshmem PROPERTIES CUDA_SEPARABLE_COMPILATION ON)
  target_compile_definitions(_jax_moe_comm_nvshmem PRIVATE MOE_NVSHMEM)
  # A function that is compiled apart from its kernels must still fit their registers.
  target_compile_options(_jax_moe_comm_nvshmem PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-maxrregcount=128>)
  target_include_directories(_jax_moe_comm_nvshmem SYSTEM PRIVATE "${nvshmem_dir}/include")
  target_link_libraries(_jax_moe_comm_nvshmem PRIVATE moe_runtime
    "${nvshmem_dir}/lib/libnvshmem_device.a" "${nvshmem_dir}/lib/libnvshmem_host.so.3")
endif()
