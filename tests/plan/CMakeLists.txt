add_library(plan_checker STATIC checker.c)
target_link_libraries(plan_checker PUBLIC tutti_core)

add_executable(plan_proof plan_proof.c)
target_link_libraries(plan_proof PRIVATE plan_checker)
tutti_test(plan_proof_to_48 COMMAND plan_proof 2-48)
tutti_test(plan_proof_to_130 LABELS unsanitized COMMAND plan_proof 49-130)
tutti_test(plan_proof_samples LABELS long unsanitized COMMAND plan_proof 131 192 256 257 360 4099 131072)

foreach(test plan_broken plan_executor plan_selector)
    tutti_unit_test(${test})
    target_link_libraries(${test} PRIVATE plan_checker)
endforeach()
