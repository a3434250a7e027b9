# What `tutti` and the perf programs share.
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(tools_common STATIC ${sources})
target_include_directories(tools_common PUBLIC ..)
target_link_libraries(tools_common PUBLIC tutti_core)
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
target_compile_definitions(tools_common PRIVATE BIN_TO_LIB="${bin_to_lib}")
string(REPLACE "," "+" sanitizers "${TUTTI_SANITIZE}")
target_compile_definitions(tools_common PUBLIC SANITIZED=$<BOOL:${sanitizers}>)
