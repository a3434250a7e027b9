find_program(REPORT_PYTHON python3 HINTS ${PROJECT_SOURCE_DIR}/.venv/bin REQUIRED)
tutti_test(report LABELS unsanitized COMMAND ${CMAKE_COMMAND} -E env BUILD=${PROJECT_BINARY_DIR}
    PYTHONPATH=${PROJECT_SOURCE_DIR}/python ${REPORT_PYTHON} -B -m pytest -q -p no:cacheprovider
    ${CMAKE_CURRENT_SOURCE_DIR})
