// The intrinsics of x86. GCC takes a second to read all of <immintrin.h>, for each library of a first start.
// Nearly all of that is AVX-512, so a processor without it gets only the parts that the kernels use.
#pragma once

#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(__clang__) && __GNUC__ >= 11
#include <smmintrin.h>
#pragma push_macro("_IMMINTRIN_H_INCLUDED")
#define _IMMINTRIN_H_INCLUDED  // The parts ask for this.
#include <avxintrin.h>

#include <avx2intrin.h>
#include <avxvnniintrin.h>
#include <f16cintrin.h>
#include <fmaintrin.h>
#pragma pop_macro("_IMMINTRIN_H_INCLUDED")
#else
#include <immintrin.h>
#endif
