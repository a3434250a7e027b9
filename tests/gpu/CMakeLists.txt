include(../standin/standin.cmake)

add_executable(gpu_test gpu_test.c)
target_link_libraries(gpu_test PRIVATE harness)
tutti_standin_test(gpu_engine cuda COMMAND gpu_test -j 3 -d cuda)
tutti_standin_test(gpu_engine_two_gpus cuda LABELS long ENVIRONMENT STANDIN_DEVICES=2
    COMMAND gpu_test -j 3 -d cuda)

add_executable(gpu_ahead gpu_ahead.c)
target_link_libraries(gpu_ahead PRIVATE harness)
tutti_standin_test(gpu_ahead cuda LABELS threaded COMMAND gpu_ahead -j 3 -d cuda)

add_executable(gpu_leaving gpu_leaving.c)
target_link_libraries(gpu_leaving PRIVATE harness)
target_compile_definitions(gpu_leaving PRIVATE PLUGIN="$<TARGET_FILE:nccl-net-test12>")
add_dependencies(gpu_leaving nccl-net-test12)
tutti_standin_test(gpu_leaving cuda LABELS long unsanitized COMMAND gpu_leaving -j 5)

add_executable(gpu_costs gpu_costs.c)
target_link_libraries(gpu_costs PRIVATE harness)
tutti_standin_test(gpu_costs cuda COMMAND gpu_costs)

add_executable(gpu_stuck gpu_stuck.c)
target_link_libraries(gpu_stuck PRIVATE harness)
tutti_standin_test(gpu_stuck cuda LABELS long COMMAND gpu_stuck -j 3)

# gpu_matrix(NAME GPU PATHS "ARGUMENTS" [LABELS ...] [ENVIRONMENT ...]) runs the matrix, whose --path is PATHS.
function(gpu_matrix name gpu paths arguments)
    separate_arguments(arguments UNIX_COMMAND ${arguments})
    set(device hip)
    if(gpu STREQUAL cuda)
        set(device cuda)
    endif()
    tutti_standin_test(gpu_${name} ${gpu} ${ARGN} COMMAND matrix_test -d ${device} -s smoke -p ${paths} ${arguments})
endfunction()

set(little TUTTI_GPU_STAGING=128K)
gpu_matrix(threads cuda spin "-n 1,2,3,8 -l threads,group" LABELS threaded)
gpu_matrix(processes cuda turns "-n 2,3")
gpu_matrix(graphs cuda turns,spin "-n 2 -l processes,threads,group -g -e 32K")
gpu_matrix(spin_in_pieces cuda spin "-n 3" ENVIRONMENT TUTTI_GPU_PATH=spin ${little})
gpu_matrix(time_sliced_in_pieces cuda turns "-n 2 -e 128K" ENVIRONMENT NCCL_MAX_CTAS=4 ${little})
gpu_matrix(one_block cuda spin "-n 3 -l threads -L 'at most 1 blocks'" ENVIRONMENT NCCL_MAX_CTAS=1)
# With few blocks, these sizes are beyond the LL protocol. Three ranks cannot average in tiles.
set(tiled "-l threads -s quick -f allreduce,reducescatter -t float16,float32,bfloat16 -o sum,avg,premulsum -b 32K -e 128K")
gpu_matrix(tiles cuda spin "-n 2,3,4 ${tiled}" ENVIRONMENT NCCL_MAX_CTAS=1)
gpu_matrix(tiles_of_64_lanes gfx942 spin "-n 2 ${tiled}" ENVIRONMENT NCCL_MAX_CTAS=1 NCCL_P2P_DIRECT_DISABLE=1)
gpu_matrix(two_gpus cuda spin "-n 2 -l processes,threads,group" ENVIRONMENT STANDIN_DEVICES=2)
gpu_matrix(mps cuda spin "-n 2 -e 4K" ENVIRONMENT STANDIN_MPS=1)
gpu_matrix(windows cuda turns "-n 3 -m window -e 32K")
gpu_matrix(lost_writes cuda spin "-e 64 -L '1 through host memory'" ENVIRONMENT STANDIN_DEVICES=2 STANDIN_FAIL=drop_writes)
gpu_matrix(no_import cuda relay "-e 64" ENVIRONMENT STANDIN_FAIL=import)
gpu_matrix(amd gfx942 turns,spin "-n 2 -l processes,threads -e 32K")

gpu_matrix(no_peer_access cuda relay,spin "-n 2,3 -l processes,threads,group -e 32K" ENVIRONMENT NCCL_P2P_DISABLE=1)
gpu_matrix(across_hosts cuda spin "-n 3 -H 2 -l threads,group -e 1M -L 'through the network'" ENVIRONMENT TUTTI_GPU_PATH=spin)
gpu_matrix(across_hosts_on_ucx cuda spin "-n 3 -H 2 -l threads -e 1M -L 'through the network'"
    ENVIRONMENT TUTTI_GPU_PATH=spin NCCL_NET=UCX NCCL_SOCKET_IFNAME=lo)
gpu_matrix(across_hosts_in_place_on_ucx cuda spin "-n 3 -H 1 -f allreduce,alltoall,ring -b 256K -e 4M"
    ENVIRONMENT TUTTI_GPU_PATH=spin NCCL_NET=UCX UCX_TLS=tcp NCCL_SOCKET_IFNAME=lo TUTTI_HEAL=0 NCCL_MAX_CTAS=4)
gpu_matrix(across_hosts_in_graphs cuda spin "-n 4 -H 2 -l threads -g -e 32K" ENVIRONMENT TUTTI_GPU_PATH=spin)
gpu_matrix(proxy cuda relay "-n 2 -l processes,group -e 4K" LABELS threaded ENVIRONMENT TUTTI_GPU_PATH=relay)
gpu_matrix(proxy_among_threads cuda relay "-n 3 -l threads -g -e 4K" LABELS threaded ENVIRONMENT TUTTI_GPU_PATH=relay)
gpu_matrix(proxy_across_hosts cuda relay "-n 3 -H 2 -l threads -e 32K" LABELS threaded
    ENVIRONMENT TUTTI_GPU_PATH=relay)
gpu_matrix(proxy_beside_host_ranks cuda relay "-n 2 -d cuda,host -l threads -e 32K" LABELS threaded)

# Hosts that share a GPU would use the relay, unless told to spin.
set(spin TUTTI_GPU_PATH=spin)
set(collectives allreduce,reduce,reducescatter,allgather,broadcast,alltoall,gather,scatter)
foreach(algorithm direct ring knomial radix circulant exchange bruck pairwise twolevel)
    gpu_matrix(${algorithm}_across_hosts cuda spin "-n 5 -H 0,1,1,0,1 -l threads -f ${collectives} -e 256K"
        LABELS unsanitized ENVIRONMENT ${spin} TUTTI_ALGO=${algorithm} NCCL_MAX_CTAS=2 ${little})
endforeach()
gpu_matrix(forced_algorithm cuda spin "-n 3 -l threads,group -e 256K" ENVIRONMENT TUTTI_ALGO=ring)
# With four waves, two only prepare and close a program's steps, as on a real GPU.
gpu_matrix(programs_in_tiles cuda spin "-n 2,3,4 ${tiled}" LABELS unsanitized
    ENVIRONMENT TUTTI_ALGO=direct STANDIN_THREADS=128 NCCL_MAX_CTAS=1 ${little})
gpu_matrix(programs_of_64_lanes gfx942 spin "-n 4 -H 2 -l threads -f ${collectives} -e 256K" LABELS unsanitized
    ENVIRONMENT ${spin} STANDIN_THREADS=256 NCCL_MAX_CTAS=2 ${little})
# Its steps do not all fit a block's cache.
gpu_matrix(long_program cuda spin "-n 24 -l threads -f allreduce -t float32 -o sum -b 128K -e 128K" LABELS unsanitized
    ENVIRONMENT TUTTI_ALGO=ring STANDIN_THREADS=128 NCCL_MAX_CTAS=1)
gpu_matrix(reproducible_across_hosts cuda spin
    "-n 5,19 -H 0,1,1 -l threads --inputs ordered -f allreduce,reduce,reducescatter -e 32K" ENVIRONMENT ${spin})
gpu_matrix(network_proxy cuda spin "-n 3 -H 2 -l threads -f allreduce,alltoall,ring -e 256K -L 'through the network'"
    LABELS threaded ENVIRONMENT ${spin} NCCL_MAX_CTAS=2)

# gpu_wrong_path(NAME "REGEX" ARGUMENT...) shows that the matrix fails when only its path is not the expected one.
function(gpu_wrong_path name complaint)
    tutti_standin_test(gpu_notices_${name} cuda COMMAND ${PROJECT_SOURCE_DIR}/tests/harness/expect 1 ${complaint}
        $<TARGET_FILE:matrix_test> -d cuda -s smoke -f allreduce -e 64 ${ARGN})
endfunction()
gpu_wrong_path(a_later_job "wrong path.*1 passed, 1 failed" -n 1,2 -p spin)
gpu_wrong_path(the_proxy "wrong path.*0 passed, 1 failed" -H 1 -p turns)
gpu_wrong_path(other_text "wrong path.*0 passed, 1 failed" -p turns -L IPC)

gpu_matrix(all_types cuda spin "-n 4,7 -l threads -s quick" LABELS long unsanitized)
gpu_matrix(eight_processes cuda turns "-n 8 -e 32K" LABELS long unsanitized)
gpu_matrix(growth cuda turns "-n 2 -b 4M -e 16M -f allreduce,alltoall,ring" LABELS long unsanitized)
gpu_matrix(shared_gpus cuda turns,spin "-n 4 -l processes,group -e 64K" LABELS long ENVIRONMENT STANDIN_DEVICES=2)
gpu_matrix(spin_windows cuda spin "-n 2 -m window" LABELS long ENVIRONMENT STANDIN_DEVICES=2)
gpu_matrix(unreachable cuda spin "-n 2 -l threads -m managed" LABELS long ENVIRONMENT STANDIN_DEVICES=2)
gpu_matrix(proxy_graphs cuda relay "-n 3 -g -e 32K" LABELS long ENVIRONMENT TUTTI_GPU_PATH=relay)
gpu_matrix(amd_two_gpus gfx1100 spin "-n 2 -l processes,threads" LABELS long ENVIRONMENT STANDIN_DEVICES=2)
gpu_matrix(amd_old gfx90a turns,spin "-L IPC -n 1,3 -l processes,threads -e 32K" ENVIRONMENT STANDIN_HIP_VERSION=603)
gpu_matrix(amd_old_no_export gfx90a relay "-e 64" ENVIRONMENT STANDIN_HIP_VERSION=603 STANDIN_FAIL=export)

# A team that uses the proxy splits off one that does not, while another rank's stream already waits.
tutti_standin_test(gpu_late_loading cuda LABELS long
    COMMAND chaos_test -d cuda -f none,kill,abort,mismatch,pause,stop -n 4 -r 1 -x 87)

# Faults where kernels wait at FIFOs: with no peer access, and on the network, since a scenario also runs with a host
# for each rank.
set(by_calls mismatch_count mismatch_algorithm mismatch_broadcast_* mismatch_collective mismatch_*_receive abort_small
    abort_large leave_too_soon leave_before_sending leave_when_done late_timeout deadlock_of_*)
set(no_peer_access ${spin} NCCL_P2P_DISABLE=1)
tutti_standin_test(gpu_fifo_faults cuda LABELS long ENVIRONMENT ${no_peer_access}
    COMMAND faults_test -d cuda -j 8 ${by_calls} kill_small kill_large stopped_large *_by_exit)
tutti_standin_test(gpu_fifo_faults_among_threads cuda LABELS long ENVIRONMENT ${no_peer_access} AS_THREADS=1
    COMMAND faults_test -d cuda -1 -j 8 ${by_calls})
tutti_standin_test(gpu_fifo_chaos cuda LABELS long ENVIRONMENT ${no_peer_access}
    COMMAND chaos_test -d cuda -f none,kill,abort,mismatch -n 4 -x 20 -r 8 -j 4)
