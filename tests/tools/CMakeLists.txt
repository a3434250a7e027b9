add_executable(perf_pattern perf_pattern.c ${PROJECT_SOURCE_DIR}/tools/perf/pattern.c)
target_link_libraries(perf_pattern PRIVATE tools_common PkgConfig::cmocka)
tutti_test(perf_pattern COMMAND perf_pattern)

add_library(faulty MODULE faulty_library.c)
target_link_libraries(faulty PRIVATE tutti)
target_include_directories(faulty PRIVATE ${PROJECT_SOURCE_DIR}/src)
add_library(old MODULE old_library.c)
target_include_directories(old PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(old PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(faulty old PROPERTIES C_VISIBILITY_PRESET default)

find_package(Python3 REQUIRED COMPONENTS Interpreter)
function(tools_test name)
    tutti_test(tools_${name} ${ARGN} COMMAND ${CMAKE_COMMAND} -E env BUILD=${PROJECT_BINARY_DIR}
        SANITIZE=${TUTTI_SANITIZE} ${Python3_EXECUTABLE} -B ${CMAKE_CURRENT_SOURCE_DIR}/test_${name}.py)
endfunction()

tools_test(run)
tools_test(perf)
tools_test(launchers)
