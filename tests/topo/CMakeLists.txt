include(../standin/standin.cmake)

add_executable(pair_test pair_test.c ../standin/pose.c)
target_link_libraries(pair_test PRIVATE tutti_core PkgConfig::cmocka)
tutti_test(topo_pairs COMMAND pair_test)
set_property(TEST topo_pairs PROPERTY ENVIRONMENT HWLOC_XMLFILE=${PROJECT_SOURCE_DIR}/tests/standin/pci.xml
    LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/tests/standin-cuda:${PROJECT_BINARY_DIR}/tests/standin-hip)

add_executable(topology_file_test topology_file_test.c)
target_link_libraries(topology_file_test PRIVATE tutti_core PkgConfig::cmocka)
tutti_test(topo_file COMMAND topology_file_test)
tutti_output_test(topo_dump 0 "<pci busid=.0000:58:00.0. class=.0x030200.>" all_reduce_perf -b 8 -e 8)
set_property(TEST topo_file topo_dump APPEND PROPERTY ENVIRONMENT NCCL_TOPO_DUMP_FILE=/dev/stderr
    HWLOC_XMLFILE=${PROJECT_SOURCE_DIR}/tests/standin/pci.xml)

add_executable(poses_test poses_test.c)
target_link_libraries(poses_test PRIVATE harness)
tutti_standin_test(topo_paths cuda COMMAND poses_test -d cuda pairs/* network/* fabric/* proxy)
tutti_standin_test(topo_paths_amd gfx942 LABELS unsanitized COMMAND poses_test -d hip pairs/*)
tutti_standin_test(topo_reports cuda LABELS unsanitized COMMAND poses_test -d cuda report/*)
tutti_standin_test(topo_72_ranks cuda LABELS long unsanitized TIMEOUT 300 COMMAND poses_test -d cuda rack)

# posed_matrix(POSE GPU "PEERS" "ARGUMENTS") runs the matrix, where every rank must spin and log those peers.
function(posed_matrix pose gpu peers arguments)
    separate_arguments(arguments UNIX_COMMAND ${arguments})
    string(REGEX REPLACE "gfx.*" hip device ${gpu})
    tutti_standin_test(topo_matrix_${pose} ${gpu} LABELS unsanitized
        ENVIRONMENT STANDIN_POSE=${pose} NCCL_MAX_CTAS=2
        COMMAND matrix_test -d ${device} -s smoke -p spin -L ${peers} ${arguments})
endfunction()

posed_matrix(switch cuda "7 mapped" "-n 8 -l group")
posed_matrix(mesh gfx942 "7 mapped" "-n 8 -l group")
posed_matrix(bridged cuda "1 mapped, 2 through host" "-n 4 -l threads")
posed_matrix(sockets cuda "3 mapped, 4 through host" "-n 8 -l group")
posed_matrix(no_peer_access cuda "0 mapped, 2 through host" "-n 3 -l group")
posed_matrix(cgroup cuda "0 mapped, 1 through host" "-n 2")
posed_matrix(broken_pair cuda "0 through the network" "-n 4 -l group")
posed_matrix(nvl72 cuda "5 mapped" "-n 6 -H 2 -l group")

function(posed_doctor pose gpu status wanted)
    tutti_standin_test(topo_doctor_${pose} ${gpu} LABELS unsanitized ENVIRONMENT STANDIN_POSE=${pose}
        COMMAND ${PROJECT_SOURCE_DIR}/tests/harness/expect ${status} ${wanted} $<TARGET_FILE:tutti_tool> doctor)
endfunction()

posed_doctor(sockets cuda 0 " 0 +X +PIX +PXB +PXB +SYS\\* +SYS\\*")
posed_doctor(bridged cuda 1 " 2 +none\\* +none\\* +X +NVL +none")

function(posed_plan name wanted)
    tutti_output_test(topo_plan_${name} 0 ${wanted} tutti_tool plan allreduce ${ARGN})
endfunction()

posed_plan(switch "domains: 1\nalgorithm: direct" --ranks 8 --hosts 1 --gpus nvlink --bytes 1G)
posed_plan(forced "algorithm: ring" --ranks 8 --hosts 1 --gpus xgmi --algorithm ring)
posed_plan(bridged "domains: 2\nalgorithm: twolevel" --ranks 4 --hosts 1 --gpus nvlink --domain 2 --bytes 384K)
posed_plan(hosts "domains: 2\nalgorithm: twolevel" --ranks 8 --hosts 2 --gpus nvlink --bytes 2M)
posed_plan(rack "domains: 1\n.*gpu model" --ranks 72 --hosts 18 --gpus nvlink --domain 72)
