// The build for macOS reads the headers of a NumPy for Linux, which ask for this one.
#pragma once

#include <machine/endian.h>
