# Tests call the shared library, as a user does. Their own copy of the core only gives them GPU memory and streams.
add_library(harness STATIC job.c rank.c)
target_link_libraries(harness PUBLIC tutti tutti_core)
