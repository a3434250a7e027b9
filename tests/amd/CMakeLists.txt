# What can be checked of the AMD back end without an AMD GPU.
include(../standin/standin.cmake)

set(common --device hip --sweep smoke -e 1M)
tutti_standin_test(amd_matrix_wave64 gfx942 ENVIRONMENT STANDIN_DEVICES=4
    COMMAND matrix_test ${common} --ranks 3 --layout processes,group)
tutti_standin_test(amd_matrix_wave32 gfx1100 COMMAND matrix_test ${common} --ranks 2 --layout processes,threads)
tutti_standin_test(amd_matrix_all_types gfx942 LABELS long COMMAND matrix_test --device hip --ranks 3 --layout threads)
tutti_standin_test(amd_matrix_hip6 gfx942 LABELS long ENVIRONMENT STANDIN_HIP_VERSION=603 STANDIN_DEVICES=2
    TUTTI_GPU_STAGING=512K
    COMMAND matrix_test ${common} --ranks 2 --layout processes,group)
tutti_standin_test(amd_engine_hip6 gfx942 LABELS long ENVIRONMENT STANDIN_HIP_VERSION=603 STANDIN_DEVICES=3
    COMMAND gpu_test -j 3 -d hip)
tutti_standin_test(amd_nvidia_and_host gfx1100
    ENVIRONMENT LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/tests/standin-hip:${PROJECT_BINARY_DIR}/tests/standin-cuda
    COMMAND matrix_test --device hip,cuda,host --sweep smoke -e 1M --ranks 3 --layout processes,threads)

add_executable(hip_test hip_test.c)
target_link_libraries(hip_test PRIVATE harness)
foreach(release 507 601 602 700 702 714 715)
    set(machine ENVIRONMENT STANDIN_HIP_VERSION=${release} STANDIN_DEVICES=3)
    tutti_standin_test(amd_${release}_quirks gfx942 ${machine}
        COMMAND hip_test -d hip windows* a_group* abort_beside* device_api*)
    tutti_standin_test(amd_${release}_matrix gfx942 LABELS long ${machine}
        COMMAND matrix_test -d hip -s smoke -e 32K --ranks 2 --layout processes,group)
    tutti_standin_test(amd_${release}_graphs gfx942 LABELS long ${machine}
        COMMAND matrix_test -d hip -s smoke -e 4K --ranks 2 --layout processes,threads --graph)
    tutti_standin_test(amd_${release}_abort gfx942 LABELS long ${machine} COMMAND gpu_test -j 4 -d hip *abort*)
    tutti_standin_test(amd_${release}_abort_of_a_wait gfx942 LABELS long ${machine}
        COMMAND hip_test -j 2 -d hip abort_of*)
    if(release GREATER_EQUAL 602)
        tutti_standin_test(amd_${release}_windows gfx942 LABELS long ${machine}
            COMMAND windows_test -d hip addresses* ring* graphs* abort* freed*)
    endif()
endforeach()
set(on_pcie --device hip --sweep smoke -e 64 --ranks 2 --layout threads --path spin --logged)
tutti_standin_test(amd_flags_by_ipc gfx942 ENVIRONMENT STANDIN_POSE=sockets
    COMMAND matrix_test ${on_pcie} "shared by IPC handle")
set(expect ${PROJECT_SOURCE_DIR}/tests/harness/expect)
tutti_standin_test(amd_radeons_on_pcie gfx1100 ENVIRONMENT STANDIN_POSE=sockets
    COMMAND matrix_test ${on_pcie} "1 mapped")
tutti_standin_test(amd_radeons_with_no_flush gfx1100 ENVIRONMENT STANDIN_POSE=sockets STANDIN_FAIL=hdp
    COMMAND ${expect} 0 "no way to flush" $<TARGET_FILE:matrix_test> ${on_pcie} "0 mapped")
tutti_standin_test(amd_radeons_on_trusted_pcie gfx1100
    ENVIRONMENT STANDIN_POSE=sockets STANDIN_FAIL=hdp NCCL_P2P_LEVEL=SYS COMMAND matrix_test ${on_pcie} "1 mapped")
tutti_standin_test(amd_gfx1151 gfx11-generic ENVIRONMENT STANDIN_ARCHITECTURE=gfx1151 COMMAND hip_test -d hip windows*)
tutti_standin_test(amd_gfx1201 gfx12-generic ENVIRONMENT STANDIN_ARCHITECTURE=gfx1201 COMMAND hip_test -d hip windows*)
tutti_standin_test(amd_gfx1201_on_old_hip gfx12-generic ENVIRONMENT STANDIN_ARCHITECTURE=gfx1201 STANDIN_HIP_VERSION=603
    COMMAND ${expect} 1 ARCHITECTURES=gfx1201 $<TARGET_FILE:hip_test> -d hip windows*)
tutti_standin_test(amd_old_linux gfx942 ENVIRONMENT STANDIN_DEVICES=2
    COMMAND env -u NCCL_CUMEM_ENABLE setarch --uname-2.6 $<TARGET_FILE:hip_test> -d hip windows*)

add_executable(hip_all_reduce ${PROJECT_SOURCE_DIR}/examples/hip_all_reduce.c)
target_link_libraries(hip_all_reduce PRIVATE rccl standin_hip)
tutti_standin_test(amd_example gfx942 ENVIRONMENT STANDIN_DEVICES=4 TUTTI_DEVICE=auto COMMAND hip_all_reduce)

find_package(Python3 REQUIRED COMPONENTS Interpreter)
if(TUTTI_AMD_ARCHITECTURES)
    tutti_test(amd_code_objects LABELS unsanitized COMMAND ${Python3_EXECUTABLE} -B
        ${CMAKE_CURRENT_SOURCE_DIR}/code_objects.py ${PROJECT_BINARY_DIR} ${TUTTI_CLANG} ${TUTTI_AMD_ARCHITECTURES})
endif()

# With AMD's own runtime loaded and no GPU, the library says so and works on the host.
find_library(HIP_LIBRARY amdhip64 HINTS $ENV{ROCM_PATH}/lib /opt/rocm/lib REQUIRED)
tutti_test(amd_runtime_without_gpu LABELS unsanitized
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/without-gpu ${HIP_LIBRARY} $<TARGET_FILE:all_reduce_perf>)
