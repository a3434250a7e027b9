include(../standin.cmake)

add_executable(ordering_test ordering_test.c)
target_link_libraries(ordering_test PRIVATE harness)
add_executable(litmus_test litmus_test.c)
target_link_libraries(litmus_test PRIVATE harness)

# checked_test(NAME GPU "VARIABLES" PROGRAM "ARGUMENTS") runs a program on the stand-in that checks ordering.
# mutate.py runs these in this order, for as long as a mutation has gone unnoticed, so the quickest come first.
function(checked_test name gpu variables program arguments)
    string(REGEX REPLACE gfx.* hip vendor ${gpu})
    separate_arguments(variables UNIX_COMMAND "${variables}")
    separate_arguments(arguments UNIX_COMMAND "${arguments}")
    tutti_standin_test(ordering_in_${name} ${gpu} LABELS long
        ENVIRONMENT LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/tests/standin-${vendor}-checked STANDIN_DEVICES=3 ${variables}
        COMMAND ${program} -d ${vendor} ${arguments})
endfunction()

set(matrix "-s smoke -l threads -e 32K")
checked_test(litmus gfx942 "" litmus_test "")
checked_test(litmus_on_one_gpu cuda STANDIN_DEVICES=1 litmus_test a_ring_is_reused)
checked_test(signals gfx942 "" ordering_test "a_put*")
checked_test(the_device_api gfx942 STANDIN_THREADS=256 device_test "lsa_barrier/2_threads")
checked_test(sends gfx942 "" ordering_test "a_swap*")
checked_test(sums gfx942 "" ordering_test "a_sum*")
checked_test(one_context cuda STANDIN_DEVICES=1 ordering_test a_sum)
checked_test(streams cuda "" ordering_test "sums_on* the_host*")
checked_test(programs cuda NCCL_P2P_DISABLE=1 matrix_test "${matrix} -n 3")
checked_test(pipelined_programs cuda "TUTTI_ALGO=ring STANDIN_THREADS=128 NCCL_MAX_CTAS=1 TUTTI_GPU_STAGING=128K"
    matrix_test "-s smoke -l threads -f allreduce,allgather -b 128K -e 128K -n 3")
checked_test(turns cuda TUTTI_GPU_PATH=turns matrix_test "${matrix} -n 2")
checked_test(the_matrix cuda "" matrix_test "${matrix} -n 3")
checked_test(one_gpu cuda STANDIN_DEVICES=1 matrix_test "${matrix} -n 2")
checked_test(staging gfx942 STANDIN_HIP_VERSION=702 matrix_test "${matrix} -n 2 -m managed")
checked_test(the_proxy gfx942 TUTTI_GPU_PATH=relay matrix_test "-s smoke -l threads -e 4K -n 2 -g -f allreduce,ring")
checked_test(rdna gfx1100 "" ordering_test "a_sum* a_swap*")
checked_test(radeons_on_pcie gfx1100 STANDIN_POSE=sockets ordering_test "a_sum a_swap")

find_package(Python3 REQUIRED COMPONENTS Interpreter)
if(gfx942 IN_LIST TUTTI_AMD_ARCHITECTURES)
    tutti_test(ordering_needs_every_fence LABELS long TIMEOUT 600
        COMMAND ${Python3_EXECUTABLE} -B ${CMAKE_CURRENT_SOURCE_DIR}/mutate.py ${CMAKE_CURRENT_BINARY_DIR})
endif()

tutti_standin_test(amd_cached_flags gfx942 LABELS long
    ENVIRONMENT LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/tests/standin-hip-checked STANDIN_DEVICES=2 STANDIN_FAIL=uncached
    COMMAND ${PROJECT_SOURCE_DIR}/tests/harness/expect 0 "do not see each other's writes"
        $<TARGET_FILE:matrix_test> -d hip -s smoke -e 64 -n 2 -l threads --path spin --logged "0 mapped")
