add_library(plan_checker STATIC checker.c program_checker.c)
target_link_libraries(plan_checker PUBLIC tutti_core)

add_executable(plan_proof plan_proof.c)
target_link_libraries(plan_proof PRIVATE plan_checker)
tutti_test(plan_proof_to_48 COMMAND plan_proof 2-48)
tutti_test(plan_proof_to_130 LABELS unsanitized COMMAND plan_proof 49-130)
tutti_test(plan_proof_samples LABELS long unsanitized COMMAND plan_proof 131 192 256 257 360 4099 131072)
tutti_test(plan_proof_of_programs COMMAND plan_proof programs 2-10)
tutti_test(plan_proof_of_programs_large LABELS unsanitized COMMAND plan_proof programs 13 16-18 24 33)

foreach(test plan_broken plan_executor plan_programs plan_selector)
    tutti_unit_test(${test})
    target_link_libraries(${test} PRIVATE plan_checker)
endforeach()

# The benchmark starts its ranks with the tests' harness, and checks its own counts.
add_subdirectory(${PROJECT_SOURCE_DIR}/bench/radix radix)
tutti_test(plan_wire_counts COMMAND radix_bench -i 1 12)
tutti_test(plan_wire_counts_large LABELS long unsanitized COMMAND radix_bench -i 1 24 48)
tutti_test(plan_96_and_97_ranks LABELS unsanitized COMMAND radix_bench -i 1 -e 96 97)

# plan_matrix(NAME SETTINGS [LABELS ...] OPTIONS ...) runs the correctness matrix between pretended hosts.
function(plan_matrix name settings)
    cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "LABELS;OPTIONS")
    tutti_test(${name} LABELS ${arg_LABELS} COMMAND matrix_test ${arg_OPTIONS})
    set_tests_properties(${name} PROPERTIES ENVIRONMENT "NCCL_SOCKET_IFNAME=lo;${settings}")
endfunction()

set(tcp NCCL_NET=Socket)
set(ucx NCCL_NET=UCX UCX_TLS=tcp UCX_NET_DEVICES=lo)
set(uneven --hosts 0,1,1,2,0,1,2,1,0,2,1,1)
set(collectives --forms allreduce,reduce,reducescatter,allgather,broadcast,alltoall,gather,scatter)
foreach(algorithm auto direct ring knomial radix circulant exchange bruck pairwise twolevel)
    foreach(network tcp ucx)
        set(settings ${${network}} TUTTI_ALGO=${algorithm})
        plan_matrix(plan_${network}_${algorithm} "${settings}" OPTIONS --ranks 6 ${uneven} ${collectives} --sweep smoke)
        plan_matrix(plan_${network}_${algorithm}_more "${settings}" LABELS long unsanitized
            OPTIONS --ranks 2,11,12 ${uneven} ${collectives} --sweep smoke --max-bytes 1M)
    endforeach()
endforeach()
plan_matrix(plan_forced_on_one_host TUTTI_ALGO=ring OPTIONS --ranks 3 --sweep smoke --max-bytes 4M)
plan_matrix(plan_threads "${tcp}" LABELS threaded OPTIONS --ranks 5 ${uneven} --layout threads,group --sweep smoke)

# Each run must give the bits of one reduction in rank order, at every size and offset, so they all agree with each other.
set(ordered --ranks 5 --inputs ordered --forms allreduce,reduce,reducescatter --sweep smoke --max-bytes 4M)
plan_matrix(plan_reproducible_tcp "${tcp}" OPTIONS ${ordered} --hosts 1)
plan_matrix(plan_reproducible_ucx "${ucx}" OPTIONS ${ordered} --hosts 2)
plan_matrix(plan_reproducible_uneven "${tcp};TUTTI_ALGO=twolevel" OPTIONS ${ordered} ${uneven})
plan_matrix(plan_reproducible_without_shm "${tcp};NCCL_SHM_DISABLE=1" OPTIONS ${ordered})

function(plan_tool name wanted)
    tutti_output_test(${name} 0 ${wanted} tutti_tool plan ${ARGN})
endfunction()

plan_tool(plan_tool_radix "\nschedule: 4x4x6\nrounds: 3\n.*prediction.*alternatives" allgather --ranks 96 --bytes 1M)
plan_tool(plan_tool_primes "\nschedule: 2x2x2x2x2x3\n" allgather --ranks 96 --bytes 1G --algorithm radix)
plan_tool(plan_tool_prime_size "\nschedule: circulant\nrounds: 7\n" allgather --ranks 97 --algorithm radix)
plan_tool(plan_tool_small_host "\nalgorithm: direct\n" allreduce --ranks 16 --hosts 1)
plan_tool(plan_tool_cache_domains "\nalgorithm: twolevel\n" allreduce --ranks 64 --hosts 1 --domain 8 --bytes 256K)
plan_tool(plan_tool_wide_domains "\nalgorithm: (radix|circulant)\n" allgather --ranks 64 --hosts 1 --domain 32 --bytes 8)
plan_tool(plan_tool_largest_job "\nalgorithm: twolevel\n" allreduce --ranks 131072 --hosts 16384 --bytes 256M)
tutti_output_test(plan_tool_bad_algorithm 1 "\"rign\" is not an algorithm"
    tutti_tool plan allreduce --ranks 4 --algorithm rign)
