#pragma once

// The public path of this header.
#include "infer/sampler.h"
