include(../standin/standin.cmake)

add_library(census STATIC census.c)

tutti_unit_test(net_parse_test)
tutti_unit_test(channel_test LABELS threaded)
target_link_libraries(channel_test PRIVATE census)
tutti_unit_test(team_test LABELS threaded)
tutti_unit_test(link_test LABELS threaded)
target_sources(team_test PRIVATE teams.c)
target_sources(link_test PRIVATE teams.c)
target_link_libraries(team_test PRIVATE census)
tutti_test(link_test_ucx LABELS threaded COMMAND link_test ucx)
# TSan does not survive UCX's hooks on mmap.
set_property(TEST link_test_ucx PROPERTY ENVIRONMENT UCX_MEM_EVENTS=no UCX_MEM_MMAP_HOOK_MODE=none)
tutti_unit_test(resumable_test)
tutti_unit_test(adapters_test)
set_property(TEST adapters_test PROPERTY ENVIRONMENT HWLOC_XMLFILE=${PROJECT_SOURCE_DIR}/tests/standin/pci.xml)

add_executable(network_test main.c lab.c healing.c hosts.c limits.c plugins.c sharing.c shortage.c strangers.c ucx.c
    ../faults/starve.c)
target_link_libraries(network_test PRIVATE harness census)
add_dependencies(network_test matrix_test)
tutti_test(network_strangers COMMAND network_test strangers_*)
tutti_test(network_other_user COMMAND network_test other_user)
tutti_test(network_hosts COMMAND network_test hosts_*)
tutti_test(network_resets LABELS threaded COMMAND network_test resets_*)
tutti_test(network_sharing LABELS threaded COMMAND network_test sharing_*)
tutti_test(network_faults COMMAND network_test faults_*)
tutti_test(network_plugins LABELS threaded COMMAND network_test plugins_*)
tutti_test(network_ucx COMMAND network_test ucx_*)
set_property(TEST network_ucx link_test_ucx APPEND PROPERTY ENVIRONMENT UCX_TLS=tcp) # or else it only copies
tutti_test(network_limits COMMAND network_test limits_*)
tutti_test(shortage_of_descriptors LABELS threaded COMMAND network_test descriptors_at_init)
tutti_test(shortage_of_descriptors_in_children LABELS long COMMAND network_test descriptors_in_children)
tutti_test(shortage_of_memory LABELS unsanitized COMMAND network_test memory_at_init)
tutti_test(shortage_of_memory_in_children LABELS long unsanitized COMMAND network_test memory_in_children)
tutti_test(shortage_of_one_allocation_in_children LABELS long unsanitized COMMAND network_test allocation_in_children)
tutti_test(shortage_of_memory_among_many LABELS long unsanitized TIMEOUT 400 COMMAND network_test memory_among_many)
tutti_test(network_slow LABELS long COMMAND network_test slow_*)
tutti_test(network_scale LABELS long unsanitized COMMAND network_test scale_*)

set(plugins ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
foreach(version RANGE 8 12)
    add_library(nccl-net-test${version} MODULE plugin.c)
    target_link_libraries(nccl-net-test${version} PRIVATE tutti_core)
    target_compile_definitions(nccl-net-test${version} PRIVATE VERSION=${version} TUTTI_NO_GPU_HEADERS)
    add_dependencies(network_test nccl-net-test${version})
    add_dependencies(link_test nccl-net-test${version})
    tutti_test(matrix_plugin_${version} COMMAND matrix_test --ranks 3 --hosts 0,1,1 -s smoke -e 1M)
    set_tests_properties(matrix_plugin_${version} PROPERTIES
        ENVIRONMENT "NCCL_NET=Test net;NCCL_NET_PLUGIN=test${version};LD_LIBRARY_PATH=${plugins}"
        FAIL_REGULAR_EXPRESSION "going on without")
    tutti_standin_test(gpudirect_plugin_${version} cuda
        ENVIRONMENT NCCL_NET_PLUGIN=${plugins}/libnccl-net-test${version}.so TEST_PLUGIN_MEMORY=7 NCCL_NET_GDR_LEVEL=SYS
            TUTTI_GPU_PATH=spin
        COMMAND matrix_test -d cuda -s smoke -p spin -n 3 -H 2 -l threads -e 1M -L "by GPUDirect")
endforeach()
target_compile_definitions(network_test PRIVATE PLUGIN_DIRECTORY="${plugins}")
target_compile_definitions(link_test PRIVATE PLUGIN_DIRECTORY="${plugins}")

add_executable(gpudirect_test gpudirect_test.c)
target_link_libraries(gpudirect_test PRIVATE harness)
add_dependencies(gpudirect_test nccl-net-test12)
tutti_standin_test(gpudirect cuda COMMAND gpudirect_test -j 3 -d cuda)
tutti_standin_test(gpudirect_threads cuda LABELS threaded COMMAND gpudirect_test -j 2 -d cuda place/mixed abort_*)
tutti_standin_test(gpudirect_amd gfx942 COMMAND gpudirect_test -j 3 -d hip place/* posed/nearest)
tutti_standin_test(gpudirect_faults cuda LABELS long
    ENVIRONMENT NCCL_NET_PLUGIN=${plugins}/libnccl-net-test12.so TEST_PLUGIN_MEMORY=7 NCCL_NET_GDR_LEVEL=SYS
        TUTTI_GPU_PATH=spin
    COMMAND faults_test -d cuda -j 8 mismatch_count abort_large kill_large leave_too_soon leave_when_done)

# The script builds these for libFuzzer. Here they only meet the warnings and the linter.
add_library(fuzz_targets OBJECT fuzz_listener.c fuzz_id.c fuzz_settings.c fuzz_wire.c)
target_link_libraries(fuzz_targets PRIVATE tutti_core)
tutti_test(fuzzers LABELS long unsanitized COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/fuzz ${CMAKE_CURRENT_BINARY_DIR}/fuzz 2)
