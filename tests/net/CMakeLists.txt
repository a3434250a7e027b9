add_library(census STATIC census.c)

tutti_unit_test(net_parse_test)
tutti_unit_test(team_test LABELS threaded)
tutti_unit_test(link_test LABELS threaded)
target_sources(team_test PRIVATE teams.c)
target_sources(link_test PRIVATE teams.c)
target_link_libraries(team_test PRIVATE census)
tutti_test(link_test_ucx COMMAND link_test ucx)

add_executable(network_test lab.c hosts.c limits.c strangers.c)
target_link_libraries(network_test PRIVATE harness census)
add_dependencies(network_test matrix_test)
tutti_test(network_strangers COMMAND network_test strangers_*)
tutti_test(network_other_user COMMAND network_test other_user)
tutti_test(network_hosts COMMAND network_test hosts_*)
tutti_test(network_limits COMMAND network_test limits_*)
tutti_test(network_slow LABELS long COMMAND network_test slow_*)
tutti_test(network_scale LABELS long unsanitized COMMAND network_test scale_*)

# The script builds these for libFuzzer. Here they only meet the warnings and the linter.
add_library(fuzz_targets OBJECT fuzz_door.c fuzz_id.c fuzz_settings.c fuzz_wire.c)
target_link_libraries(fuzz_targets PRIVATE tutti_core)
tutti_test(fuzzers LABELS long unsanitized COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/fuzz ${CMAKE_CURRENT_BINARY_DIR}/fuzz 2)
