add_executable(rdma_test rdma_test.c ../net/lab.c ../net/ucx.c)
target_link_libraries(rdma_test PRIVATE harness census)
target_compile_definitions(rdma_test PRIVATE MATRIX_TEST="$<TARGET_FILE:matrix_test>")
set_target_properties(rdma_test PROPERTIES ENABLE_EXPORTS ON)
add_dependencies(rdma_test matrix_test)
tutti_test(soft_roce LABELS long unsanitized TIMEOUT 600
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run ${CMAKE_CURRENT_SOURCE_DIR}/soft-roce $<TARGET_FILE:rdma_test>)
set_property(TEST soft_roce PROPERTY PROCESSORS 2)
