# Device code. Each C file here is one module, compiled by clang for every GPU and embedded in tutti_core.

find_program(TUTTI_CLANG NAMES clang-19 clang-20 clang-21 clang-22 clang REQUIRED DOC "The compiler of device code")
execute_process(COMMAND ${TUTTI_CLANG} -dumpversion OUTPUT_VARIABLE clang_version OUTPUT_STRIP_TRAILING_WHITESPACE)
if(clang_version VERSION_LESS 19)
    message(FATAL_ERROR "Device code needs clang 19 or newer, and ${TUTTI_CLANG} is ${clang_version}. "
        "Run scripts/setup, or set TUTTI_CLANG.")
endif()

# A GPU takes the first entry that it can run. A generic target serves a whole family, from ROCm 6.4.
set(amd_architectures gfx908 gfx90a gfx942 gfx1030 gfx1100 gfx11-generic gfx12-generic)
if(clang_version VERSION_GREATER_EQUAL 20)
    list(APPEND amd_architectures gfx950)
endif()
set(TUTTI_AMD_ARCHITECTURES "${amd_architectures}" CACHE STRING "The AMD GPUs to build kernels for; may be empty")
set(TUTTI_NVIDIA_ARCHITECTURES "sm_80;sm_70" CACHE STRING "The variants of the PTX to build, newest first")

# tutti_device_compile(OUTPUT SOURCE ARCHITECTURE FLAG...) compiles a C file for an architecture, for "ptx", which is
# sm_80, or for "amdgcn", which is any of AMD's. The target "tidy-device" runs clang-tidy on it with the same flags.
function(tutti_device_compile output source architecture)
    set(flags -std=gnu11 -O2 -nogpulib -nostdlibinc -fconvergent-functions -ffp-contract=off -fno-math-errno
        -fno-strict-aliasing -Wall -Wextra -Wshadow -I${PROJECT_SOURCE_DIR}/src -I${PROJECT_SOURCE_DIR}/include)
    if(TUTTI_WERROR)
        list(APPEND flags -Werror)
    endif()
    if(architecture MATCHES "^(ptx|sm_)")
        string(REPLACE ptx sm_80 oldest ${architecture})
        # An installed toolkit would raise the PTX version, and with it the oldest driver that can load the code.
        list(APPEND flags --target=nvptx64-nvidia-cuda -march=${oldest} --cuda-feature=+ptx70 --cuda-path=/dev/null)
    elseif(architecture STREQUAL amdgcn)
        list(APPEND flags --target=amdgcn-amd-amdhsa -Xclang -mcode-object-version=none)
    elseif(architecture MATCHES generic)
        # Clang 19's driver warns of this version in a way that no flag turns off.
        list(APPEND flags --target=amdgcn-amd-amdhsa -mcpu=${architecture} -Xclang -mcode-object-version=6
            -fvisibility=hidden)
    else()
        list(APPEND flags --target=amdgcn-amd-amdhsa -mcpu=${architecture} -mcode-object-version=5 -fvisibility=hidden)
    endif()
    cmake_path(GET output FILENAME name)
    set(depfile ${CMAKE_CURRENT_BINARY_DIR}/${name}.d)
    # Bitcode among the flags is an input, and one that compiler caches do not see.
    set(bitcode ${ARGN})
    list(FILTER bitcode INCLUDE REGEX "[.]bc$")
    if(bitcode)
        set(CMAKE_C_COMPILER_LAUNCHER "")
    endif()
    add_custom_command(OUTPUT ${output} DEPENDS ${source} ${bitcode} DEPFILE ${depfile} VERBATIM
        COMMAND ${CMAKE_C_COMPILER_LAUNCHER} ${TUTTI_CLANG} ${flags} ${ARGN} -MD -MF ${depfile} ${source} -o ${output})
    if(architecture MATCHES "^(ptx|amdgcn|gfx942)$" AND NOT bitcode)
        add_custom_target(tidy-${name} COMMAND ${TUTTI_CLANG_TIDY} --quiet ${source} -- ${flags} VERBATIM)
        add_dependencies(tidy-device tidy-${name})
    endif()
endfunction()

set(TUTTI_CLANG_TIDY clang-tidy-19 CACHE STRING "The program that the target tidy-device runs")
add_custom_target(tidy-device)

# tutti_device_image(OUTPUT SOURCE ARCHITECTURE FLAG...) makes what a driver loads: PTX, or a linked code object.
function(tutti_device_image image source architecture)
    if(architecture MATCHES "^(ptx|sm_)")
        tutti_device_compile(${image} ${source} ${architecture} -S ${ARGN})
        return()
    endif()
    tutti_device_compile(${image}.o ${source} ${architecture} -c ${ARGN})
    add_custom_command(OUTPUT ${image} DEPENDS ${image}.o VERBATIM
        COMMAND ${TUTTI_CLANG} --target=amdgcn-amd-amdhsa -mcpu=${architecture} ${image}.o -o ${image})
endfunction()

# tutti_embed_kernels(TABLE SOURCE...) makes the object library TABLE, which defines `struct kernel_image TABLE[]`.
function(tutti_embed_kernels table)
    foreach(source ${ARGN})
        cmake_path(ABSOLUTE_PATH source)
        cmake_path(GET source STEM module)
        set_property(GLOBAL APPEND PROPERTY TUTTI_KERNEL_SOURCES ${source})
        foreach(architecture ${TUTTI_NVIDIA_ARCHITECTURES} ${TUTTI_AMD_ARCHITECTURES})
            string(REPLACE sm_80 ptx variant ${architecture})
            set(image ${CMAKE_CURRENT_BINARY_DIR}/${module}.${variant})
            tutti_device_image(${image} ${source} ${variant})
            list(APPEND images ${image})
            string(APPEND rows "    image ${module}, ${architecture}, \"${image}\"\n")
        endforeach()
    endforeach()
    configure_file(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/images.s.in ${table}.s @ONLY)
    set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/${table}.s PROPERTIES OBJECT_DEPENDS "${images}")
    add_library(${table} OBJECT ${CMAKE_CURRENT_BINARY_DIR}/${table}.s)
endfunction()

file(GLOB kernel_sources CONFIGURE_DEPENDS *.c)
tutti_embed_kernels(kernel_images ${kernel_sources})
target_sources(tutti_core PRIVATE $<TARGET_OBJECTS:kernel_images>)

# The device API, for users' kernels. AMD's file is for no architecture in particular, so it links into all.
set(device_api ${CMAKE_CURRENT_SOURCE_DIR}/bitcode/device_api.c)
set(nvidia_bitcode ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libnccl_device.bc)
set(amd_bitcode ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/librccl_device.bc)
tutti_device_compile(${nvidia_bitcode} ${device_api} ptx -emit-llvm -c)
tutti_device_compile(${amd_bitcode} ${device_api} amdgcn -emit-llvm -c)
add_custom_target(device_bitcode ALL DEPENDS ${nvidia_bitcode} ${amd_bitcode})
