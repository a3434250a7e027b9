add_executable(races_test races.c)
target_link_libraries(races_test PRIVATE harness)
tutti_test(races COMMAND races_test)
