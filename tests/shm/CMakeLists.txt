tutti_unit_test(autotune_test)
tutti_unit_test(fifo_test)

add_executable(cma_test cma_test.c)
target_link_libraries(cma_test PRIVATE harness)
tutti_test(cma_test LABELS threaded COMMAND cma_test)

add_executable(waiting_test waiting_test.c)
target_link_libraries(waiting_test PRIVATE harness)
set_target_properties(waiting_test PROPERTIES ENABLE_EXPORTS ON)
tutti_test(waiting_test LABELS unsanitized COMMAND waiting_test)

add_executable(machine_test machine_test.c ${PROJECT_SOURCE_DIR}/tools/tutti/bind.c)
target_link_libraries(machine_test PRIVATE tools_common PkgConfig::cmocka)
tutti_test(machine_test COMMAND machine_test)

add_executable(large_host_test large_host_test.c)
target_link_libraries(large_host_test PRIVATE harness)
set_target_properties(large_host_test PROPERTIES ENABLE_EXPORTS ON)
tutti_test(large_host_test LABELS unsanitized COMMAND large_host_test)
tutti_test(large_host_on_nodes LABELS long unsanitized TIMEOUT 600 COMMAND
    ${PROJECT_SOURCE_DIR}/tests/guest/run --cpus 4 --nodes 4 env ON_NODES=1 $<TARGET_FILE:large_host_test>)
