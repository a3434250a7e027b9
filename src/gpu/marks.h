/* The engine's marks, which are events that take the time. */
#pragma once

#include "base/engine.h"

extern const struct mark_ops gpu_marks;
