/* Compiled device code, embedded by tutti_embed_kernels in CMakeLists.txt. */
#pragma once

/* A table ends with a NULL module. Each image is followed by a zero byte. */
struct kernel_image {
    const char *module;
    const char *architecture; /* "sm_80" for PTX that needs that much, "gfx942", "gfx11-generic" */
    const void *image;
};

/* The files of this directory. */
extern const struct kernel_image kernel_images[];
