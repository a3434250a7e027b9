cmake_minimum_required(VERSION 3.22)
project(tutti VERSION 0.1.0 LANGUAGES C ASM
    DESCRIPTION "Collective communication for CPUs and GPUs, with the API of NCCL and RCCL")

option(TUTTI_TESTS "Build the tests" OFF)
option(TUTTI_WERROR "Treat warnings as errors" OFF)
set(TUTTI_SANITIZE "" CACHE STRING "Sanitizers to build with, as for -fsanitize=")

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_FLAGS_RELEASE "-O2")
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# A copied build directory runs anywhere.
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

add_compile_definitions(_GNU_SOURCE TUTTI_NO_GPU_HEADERS TUTTI_VERSION="${PROJECT_VERSION}")
# Contraction into fused multiply-adds would make a reduction's bits depend on the processor.
add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers -ffp-contract=off
    $<$<BOOL:${TUTTI_WERROR}>:-Werror>)
if(TUTTI_SANITIZE)
    add_compile_options(-g1 -fsanitize=${TUTTI_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
    add_link_options(-fsanitize=${TUTTI_SANITIZE})
endif()

find_package(Threads REQUIRED)
include(GNUInstallDirs)

# Adds every directory below the current one that has a build file.
function(add_subdirectories)
    file(GLOB lists CONFIGURE_DEPENDS */CMakeLists.txt)
    foreach(list ${lists})
        cmake_path(GET list PARENT_PATH directory)
        add_subdirectory(${directory})
    endforeach()
endfunction()

add_subdirectory(src)
add_subdirectory(tools)
add_subdirectory(packaging)
if(TUTTI_TESTS)
    enable_testing()
    add_subdirectory(tests)
    add_subdirectory(bench/gpu)
endif()
