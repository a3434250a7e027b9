find_path(JANSSON_INCLUDE_DIR jansson.h REQUIRED)
# Linked statically where possible, so that a copied build needs nothing installed.
find_library(JANSSON_LIBRARY NAMES libjansson.a jansson REQUIRED)

add_subdirectories()
