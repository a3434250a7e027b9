tutti_unit_test(cache_test)
tutti_unit_test(autotune_test)
tutti_unit_test(fifo_test)

add_executable(cma_test cma_test.c)
target_link_libraries(cma_test PRIVATE harness)
tutti_test(cma_test LABELS threaded COMMAND cma_test)
