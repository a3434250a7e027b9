add_executable(races_test races.c)
target_link_libraries(races_test PRIVATE harness)
tutti_test(races LABELS threaded COMMAND races_test -j 4)
