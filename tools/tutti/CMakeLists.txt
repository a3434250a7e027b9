file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(tutti_tool ${sources})
set_target_properties(tutti_tool PROPERTIES OUTPUT_NAME tutti)
target_link_libraries(tutti_tool PRIVATE tools_common)
