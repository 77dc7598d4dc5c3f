#pragma once

// The public path of this header.
#include "infer/scoring.h"
