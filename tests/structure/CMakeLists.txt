find_program(STRUCTURE_PYTHON python3 HINTS ${PROJECT_SOURCE_DIR}/.venv/bin REQUIRED)
set(pytest ${STRUCTURE_PYTHON} -B -m pytest -q -p no:cacheprovider)
tutti_test(structure_faults LABELS unsanitized COMMAND ${pytest} ${CMAKE_CURRENT_SOURCE_DIR}/test_structure.py)
tutti_test(skips_noticed LABELS unsanitized COMMAND ${pytest} ${CMAKE_CURRENT_SOURCE_DIR}/test_skips.py)
