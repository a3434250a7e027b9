find_program(STRUCTURE_PYTHON python3 HINTS ${PROJECT_SOURCE_DIR}/.venv/bin REQUIRED)
tutti_test(structure_faults LABELS unsanitized
    COMMAND ${STRUCTURE_PYTHON} -B -m pytest -q -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR})
