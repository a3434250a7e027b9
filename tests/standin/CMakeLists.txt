# The stand-in drivers, in standin-cuda/ and standin-hip/. The target "standin" builds both.

# GCC 12's leak checker can crash on the dynamic thread-local storage of a library that was opened at run time.
add_compile_options(-ftls-model=initial-exec)

add_library(standin_core OBJECT device.c fibres.c graphs.c kernels.c memory.c streams.c)
target_include_directories(standin_core PUBLIC ${PROJECT_SOURCE_DIR}/src)
set_source_files_properties(fibres.c PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)

find_path(HIP_INCLUDE_DIR hip/hip_runtime_api.h HINTS $ENV{ROCM_PATH}/include /opt/rocm/include REQUIRED)
foreach(vendor cuda hip)
    add_library(standin_${vendor} SHARED ${vendor}.c)
    target_link_libraries(standin_${vendor} PRIVATE standin_core standin_kernels Threads::Threads ${CMAKE_DL_LIBS} m)
    target_link_options(standin_${vendor} PRIVATE -Wl,-Bsymbolic -Wl,-z,nodelete)
    set_target_properties(standin_${vendor} PROPERTIES
        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/standin-${vendor})
endforeach()
set_target_properties(standin_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
set_target_properties(standin_hip PROPERTIES OUTPUT_NAME amdhip64 SOVERSION 7)
target_include_directories(standin_hip SYSTEM PUBLIC ${HIP_INCLUDE_DIR})
target_compile_definitions(standin_hip PUBLIC __HIP_PLATFORM_AMD__)
add_custom_target(standin DEPENDS standin_cuda standin_hip)

# Compiles every embedded kernel for the host, once all directories have named theirs. Clang's checks of memory
# accesses work with the host compiler's sanitizer library; those of stacks and globals do not.
function(add_standin_kernels)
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
    get_property(sources GLOBAL PROPERTY TUTTI_KERNEL_SOURCES)
    foreach(source ${sources})
        cmake_path(GET source STEM module)
        set(object ${PROJECT_BINARY_DIR}/tests/standin/${module}.host.o)
        # The proxy's kernels share memory with a thread. Without a record of calls, TSan takes fibres for the worker.
        set(own_flags)
        if(TUTTI_SANITIZE MATCHES thread AND module STREQUAL proxy)
            set(own_flags -fsanitize=thread
                -mllvm=-tsan-instrument-func-entry-exit=0 -mllvm=-tsan-instrument-memintrinsics=0)
        endif()
        add_custom_command(OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d VERBATIM
            COMMAND ${CMAKE_C_COMPILER_LAUNCHER} ${TUTTI_CLANG} ${flags} ${own_flags}
                -MD -MF ${object}.d -c ${source} -o ${object})
        list(APPEND objects ${object})
    endforeach()
    add_library(standin_kernel_objects STATIC ${objects})
    set_target_properties(standin_kernel_objects PROPERTIES LINKER_LANGUAGE C
        ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/standin)
    add_library(standin_kernels INTERFACE)
    target_link_libraries(standin_kernels INTERFACE -Wl,--whole-archive standin_kernel_objects -Wl,--no-whole-archive)
endfunction()
cmake_language(DEFER DIRECTORY ${PROJECT_SOURCE_DIR} CALL add_standin_kernels)

include(standin.cmake)
tutti_embed_kernels(runtime_test_images runtime_test_kernels.c)
add_executable(runtime_test runtime_test.c)
target_link_libraries(runtime_test PRIVATE runtime_test_images tutti_core)
tutti_standin_test(runtime_cuda cuda ENVIRONMENT STANDIN_DEVICES=2 COMMAND runtime_test)
tutti_standin_test(runtime_hip7 gfx942 ENVIRONMENT STANDIN_DEVICES=2 COMMAND runtime_test)
tutti_standin_test(runtime_hip6 gfx1100 ENVIRONMENT STANDIN_HIP_VERSION=603 COMMAND runtime_test)
tutti_standin_test(runtime_hip5 gfx90a ENVIRONMENT STANDIN_HIP_VERSION=506 COMMAND runtime_test)
