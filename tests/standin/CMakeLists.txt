# The stand-in drivers, in standin-cuda/ and standin-hip/. The target "standin" builds both, and
# "standin_checked" the versions that check memory ordering.

# GCC 12's leak checker can crash on the dynamic thread-local storage of a library that was opened at run time.
add_compile_options(-ftls-model=initial-exec)

add_library(standin_core OBJECT device.c fibres.c graphs.c kernels.c memory.c pose.c streams.c)
target_include_directories(standin_core PUBLIC ${PROJECT_SOURCE_DIR}/src)
set_source_files_properties(device.c PROPERTIES
    COMPILE_DEFINITIONS POSED_PCI_TREE="${CMAKE_CURRENT_SOURCE_DIR}/pci.xml")
set_source_files_properties(fibres.c PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)

find_path(HIP_INCLUDE_DIR hip/hip_runtime_api.h HINTS $ENV{ROCM_PATH}/include /opt/rocm/include REQUIRED)
add_library(standin_hip_headers INTERFACE)
target_include_directories(standin_hip_headers SYSTEM INTERFACE ${HIP_INCLUDE_DIR})
target_compile_definitions(standin_hip_headers INTERFACE __HIP_PLATFORM_AMD__)

# add_standins(SUFFIX CORE) makes both vendors' libraries, with the kernels of the same suffix.
function(add_standins suffix core)
    foreach(vendor cuda hip)
        set(target standin_${vendor}${suffix})
        add_library(${target} SHARED ${vendor}.c)
        target_link_libraries(${target}
            PRIVATE standin_core ${core} standin_kernels${suffix} Threads::Threads ${CMAKE_DL_LIBS} m)
        target_link_options(${target} PRIVATE -Wl,-Bsymbolic -Wl,-z,nodelete)
        string(REPLACE _ - directory ${target})
        set_target_properties(${target} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/${directory})
    endforeach()
    set_target_properties(standin_cuda${suffix} PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
    set_target_properties(standin_hip${suffix} PROPERTIES OUTPUT_NAME amdhip64 SOVERSION 7)
    target_link_libraries(standin_hip${suffix} PUBLIC standin_hip_headers)
    add_custom_target(standin${suffix} DEPENDS standin_cuda${suffix} standin_hip${suffix})
    cmake_language(EVAL CODE
        "cmake_language(DEFER DIRECTORY [[${PROJECT_SOURCE_DIR}]] CALL add_standin_kernels [[${suffix}]])")
endfunction()

add_library(standin_unchecked OBJECT ordering/unchecked.c)
target_link_libraries(standin_unchecked PRIVATE standin_core)
add_standins("" standin_unchecked)
foreach(vendor cuda hip)
    add_library(standin_${vendor}_management SHARED management.c pose.c)
    add_dependencies(standin_${vendor} standin_${vendor}_management)
    set_target_properties(standin_${vendor}_management PROPERTIES
        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/standin-${vendor})
endforeach()
set_target_properties(standin_cuda_management PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1)
set_target_properties(standin_hip_management PROPERTIES OUTPUT_NAME amd_smi SOVERSION 26)
if(NOT TUTTI_SANITIZE)
    add_library(standin_checker OBJECT ordering/checker.c ordering/shadow.c)
    target_link_libraries(standin_checker PRIVATE standin_core)
    target_compile_options(standin_checker PRIVATE -O3)
    target_link_options(standin_checker INTERFACE -Wl,--wrap=standin_barrier)
    add_standins(_checked standin_checker)
    add_subdirectory(ordering)
endif()

# Compiles every embedded kernel for the host, once all directories have named theirs. Clang's checks of memory
# accesses work with the host compiler's sanitizer library; those of stacks and globals do not.
function(add_standin_kernels suffix)
    set(flags -std=gnu11 -O1 -g1 -fPIC -fvisibility=hidden -ffp-contract=off -fno-math-errno -fno-strict-aliasing
        -I${PROJECT_SOURCE_DIR}/src -I${PROJECT_SOURCE_DIR}/include
        "-DTUTTI_DEVICE_PRIMITIVES=\"${PROJECT_SOURCE_DIR}/tests/standin/primitives.h\"")
    if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
        list(APPEND flags -mf16c)
    endif()
    if(TUTTI_SANITIZE MATCHES address)
        list(APPEND flags -fsanitize=address,alignment -fsanitize-trap=alignment
            -mllvm=-asan-stack=0 -mllvm=-asan-globals=0 -mllvm=-asan-instrumentation-with-call-threshold=0)
    endif()
    # ASan's instrumentation, with other names, tells the ordering checker of each plain access.
    if(suffix)
        list(APPEND flags "-DSTANDIN_ATOMICS=\"${PROJECT_SOURCE_DIR}/tests/standin/ordering/intrinsics.h\""
            -fsanitize=kernel-address -fno-sanitize-recover=all -mllvm=-asan-recover=0 -mllvm=-asan-stack=0
            -mllvm=-asan-globals=0 -mllvm=-asan-instrumentation-with-call-threshold=0 -mllvm=-asan-opt-same-temp=0
            -mllvm=-asan-memory-access-callback-prefix=checked_ -mllvm=-asan-kernel-mem-intrinsic-prefix)
    endif()
    get_property(sources GLOBAL PROPERTY TUTTI_KERNEL_SOURCES)
    foreach(source ${sources})
        cmake_path(GET source STEM module)
        set(object ${PROJECT_BINARY_DIR}/tests/standin/${module}${suffix}.host.o)
        # These kernels share memory with a proxy's thread. Without a record of calls, TSan takes fibres for the worker.
        # It does not follow fences, so their relaxed accesses are made ordered, and it judges only the thread's side.
        set(own_flags)
        if(TUTTI_SANITIZE MATCHES thread AND module MATCHES "proxy|transfers|program")
            set(own_flags -fsanitize=thread -U__ATOMIC_RELAXED -D__ATOMIC_RELAXED=__ATOMIC_SEQ_CST
                -mllvm=-tsan-instrument-func-entry-exit=0 -mllvm=-tsan-instrument-memintrinsics=0)
        endif()
        add_custom_command(OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d VERBATIM
            COMMAND ${CMAKE_C_COMPILER_LAUNCHER} ${TUTTI_CLANG} ${flags} ${own_flags}
                -MD -MF ${object}.d -c ${source} -o ${object})
        list(APPEND objects ${object})
    endforeach()
    add_library(standin_kernel_objects${suffix} STATIC ${objects})
    set_target_properties(standin_kernel_objects${suffix} PROPERTIES LINKER_LANGUAGE C
        ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/standin)
    add_library(standin_kernels${suffix} INTERFACE)
    target_link_libraries(standin_kernels${suffix}
        INTERFACE -Wl,--whole-archive standin_kernel_objects${suffix} -Wl,--no-whole-archive)
endfunction()

include(standin.cmake)
tutti_embed_kernels(runtime_test_images runtime_test_kernels.c)
add_executable(runtime_test runtime_test.c)
target_link_libraries(runtime_test PRIVATE runtime_test_images tutti_core)
tutti_standin_test(runtime_cuda cuda ENVIRONMENT STANDIN_DEVICES=2 COMMAND runtime_test)
tutti_standin_test(runtime_volta cuda ENVIRONMENT STANDIN_SM=70 COMMAND runtime_test)
tutti_standin_test(runtime_hip7 gfx942 ENVIRONMENT STANDIN_DEVICES=2 COMMAND runtime_test)
tutti_standin_test(runtime_hip6 gfx1100 ENVIRONMENT STANDIN_HIP_VERSION=603 COMMAND runtime_test)
tutti_standin_test(runtime_hip5 gfx90a ENVIRONMENT STANDIN_HIP_VERSION=506 COMMAND runtime_test)
