include(../standin/standin.cmake)

add_executable(gpu_test gpu_test.c)
target_link_libraries(gpu_test PRIVATE harness)
tutti_standin_test(gpu_engine cuda COMMAND gpu_test cuda)
tutti_standin_test(gpu_engine_two_gpus cuda LABELS long ENVIRONMENT STANDIN_DEVICES=2 COMMAND gpu_test cuda)

add_executable(gpu_costs gpu_costs.c)
target_link_libraries(gpu_costs PRIVATE harness)
tutti_standin_test(gpu_costs cuda COMMAND gpu_costs)

add_executable(gpu_stuck gpu_stuck.c)
target_link_libraries(gpu_stuck PRIVATE harness)
tutti_standin_test(gpu_stuck cuda LABELS long COMMAND gpu_stuck)

# gpu_matrix(NAME GPU "LOGGED" "ARGUMENTS" [LABELS ...] [ENVIRONMENT ...]) runs the matrix, and requires that the log
# shows the path which the test is meant for.
function(gpu_matrix name gpu logged arguments)
    separate_arguments(arguments)
    set(device hip)
    if(gpu STREQUAL cuda)
        set(device cuda)
    endif()
    tutti_standin_test(gpu_${name} ${gpu} ${ARGN} ENVIRONMENT NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT
        COMMAND matrix_test -d ${device} -s smoke ${arguments})
    if(TEST gpu_${name})
        set_tests_properties(gpu_${name} PROPERTIES PASS_REGULAR_EXPRESSION "${logged}.*ok: "
            FAIL_REGULAR_EXPRESSION "FAILED|Sanitizer|runtime error")
    endif()
endfunction()

set(relay "pinned host memory")
set(little TUTTI_GPU_STAGING=128K)
gpu_matrix(threads cuda "path spin" "-n 1,2,3,8 -l threads,group" LABELS threaded)
gpu_matrix(processes cuda "path turns" "-n 2,3")
gpu_matrix(graphs cuda "path turns.*path spin" "-n 2 -l processes,threads,group -g -e 32K")
gpu_matrix(spin_in_pieces cuda "path spin" "-n 3" ENVIRONMENT TUTTI_GPU_PATH=spin ${little})
gpu_matrix(turns_in_pieces cuda "path turns" "-n 2 -e 128K" ENVIRONMENT NCCL_MAX_CTAS=4 ${little})
gpu_matrix(one_block cuda "at most 1 blocks" "-n 3 -l threads" ENVIRONMENT NCCL_MAX_CTAS=1)
gpu_matrix(two_gpus cuda "path spin" "-n 2 -l processes,threads,group" ENVIRONMENT STANDIN_DEVICES=2)
gpu_matrix(windows cuda "path turns" "-n 3 -m window -e 32K")
gpu_matrix(relay cuda ${relay} "-n 2 -l processes,group -e 4K" ENVIRONMENT NCCL_P2P_DISABLE=1)
gpu_matrix(lost_writes cuda ${relay} "-e 64" ENVIRONMENT STANDIN_DEVICES=2 STANDIN_FAIL=drop_writes)
gpu_matrix(no_import cuda ${relay} "-e 64" ENVIRONMENT STANDIN_FAIL=import)
gpu_matrix(amd gfx942 "path turns.*path spin" "-n 2 -l processes,threads -e 32K")

gpu_matrix(all_types cuda "path spin" "-n 4,7 -l threads -s quick" LABELS long unsanitized)
gpu_matrix(eight_processes cuda "path turns" "-n 8 -e 32K" LABELS long unsanitized)
gpu_matrix(growth cuda "path turns" "-n 2 -b 4M -e 16M -f allreduce,alltoall,ring" LABELS long unsanitized)
gpu_matrix(shared_gpus cuda "path turns" "-n 4 -l processes,group -e 64K" LABELS long ENVIRONMENT STANDIN_DEVICES=2)
gpu_matrix(spin_windows cuda "path spin" "-n 2 -m window" LABELS long ENVIRONMENT STANDIN_DEVICES=2)
gpu_matrix(unreachable cuda "path spin" "-n 2 -l threads -m managed" LABELS long ENVIRONMENT STANDIN_DEVICES=2)
gpu_matrix(relay_graphs cuda ${relay} "-n 3 -g -e 32K" LABELS long ENVIRONMENT TUTTI_GPU_PATH=relay)
gpu_matrix(amd_two_gpus gfx1100 "path spin" "-n 2 -l processes,threads" LABELS long ENVIRONMENT STANDIN_DEVICES=2)
gpu_matrix(amd_old gfx90a "turns.*IPC.*spin.*IPC" "-n 1,3 -l processes,threads -e 32K" ENVIRONMENT STANDIN_HIP_VERSION=603)
gpu_matrix(amd_old_no_export gfx90a ${relay} "-e 64" ENVIRONMENT STANDIN_HIP_VERSION=603 STANDIN_FAIL=export)

# A relayed team splits off one that is not, while another rank's stream already waits.
tutti_standin_test(gpu_late_loading cuda LABELS long
    COMMAND chaos_test -d cuda -f none,kill,abort,mismatch,pause,stop -n 4 -r 1 -x 87)
