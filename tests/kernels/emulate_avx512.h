// Builds the AVX-512 variants on a CPU that has only AVX2, with SIMDe's portable forms of their instructions.
#include <immintrin.h>
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#undef _mm512_madd_epi16 // SIMDe 0.7 gives this alias the masked form's four arguments
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define __AVX512BW__ 1
#ifdef WITH_VNNI
#define __AVX512VNNI__ 1
#endif
