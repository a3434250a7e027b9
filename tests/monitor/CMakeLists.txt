set(tool ${PROJECT_SOURCE_DIR}/tools/tutti)
tutti_unit_test(status_test)
target_sources(status_test PRIVATE
    ${tool}/status_export.c ${tool}/status_model.c ${tool}/status_text.c ${tool}/status_verdict.c ${tool}/stragglers.c
    ${tool}/utf8.c)
target_link_libraries(status_test PRIVATE tools_common libjansson.a)

add_executable(monitor_test monitor_test.c)
target_link_libraries(monitor_test PRIVATE harness libjansson.a)
foreach(version 4 5)
    add_library(observer_v${version} MODULE observer.c)
    target_include_directories(observer_v${version} PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
    target_compile_definitions(observer_v${version} PRIVATE VERSION=${version})
    set_target_properties(observer_v${version} PROPERTIES C_VISIBILITY_PRESET default)
endforeach()
add_dependencies(monitor_test tutti_tool observer_v4 observer_v5)
tutti_test(monitor LABELS threaded COMMAND monitor_test -j 4)
include(../standin/standin.cmake)
tutti_standin_test(monitor_on_gpu cuda LABELS long COMMAND monitor_test -d cuda -j 2)

add_executable(steps steps.c)
target_link_libraries(steps PRIVATE tutti)
find_package(Python3 REQUIRED COMPONENTS Interpreter)
tutti_test(status_across_hosts LABELS long unsanitized COMMAND ${CMAKE_COMMAND} -E env BUILD=${PROJECT_BINARY_DIR}
    PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/tools ${Python3_EXECUTABLE} -B ${CMAKE_CURRENT_SOURCE_DIR}/across_hosts.py)
