find_program(PACKAGE_PYTHON python3 HINTS ${PROJECT_SOURCE_DIR}/.venv/bin REQUIRED)
# Without cached bytecode, each process would spend seconds compiling PyTorch.
set(pytest ${CMAKE_COMMAND} -E env --unset=PYTHONDONTWRITEBYTECODE BUILD=${PROJECT_BINARY_DIR}
    LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/lib PYTHONPATH=${PROJECT_SOURCE_DIR}/python
    ${PACKAGE_PYTHON} -m pytest -q -p no:cacheprovider)
tutti_test(python LABELS unsanitized COMMAND ${pytest} ${CMAKE_CURRENT_SOURCE_DIR}/test_arrays.py)
tutti_test(python_torch LABELS long unsanitized TIMEOUT 600 COMMAND ${pytest}
    ${CMAKE_CURRENT_SOURCE_DIR}/test_backend.py ${CMAKE_CURRENT_SOURCE_DIR}/test_interleavings.py
    ${CMAKE_CURRENT_SOURCE_DIR}/test_training.py)
tutti_test(python_torch_suite LABELS long unsanitized TIMEOUT 600 COMMAND ${pytest}
    ${CMAKE_CURRENT_SOURCE_DIR}/test_pytorch_suite.py)
