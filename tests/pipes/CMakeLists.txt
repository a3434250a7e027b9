tutti_unit_test(cache_test)
tutti_unit_test(contest_test)
tutti_unit_test(pipe_test)

add_executable(kernel_copy kernel_copy.c)
target_link_libraries(kernel_copy PRIVATE harness)
tutti_test(kernel_copy LABELS threaded COMMAND kernel_copy)
