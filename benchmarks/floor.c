// The floor under a CPU step: its matrix products alone, for one row. The float16 weights lie end to end in panels of
// 16 outputs, are read once, and are multiplied in float32. Needs AVX2.
#include <immintrin.h>
#include <stdint.h>

static void product(const uint16_t *weights, const float *x, float *y, int64_t outputs, int64_t inputs) {
#pragma omp parallel for
    for (int64_t panel = 0; panel < outputs / 16; panel++) {
        const uint16_t *w = weights + panel * 16 * inputs;
        __m256 low = {0}, high = {0};
        for (int64_t i = 0; i < inputs; i++, w += 16) {
            _mm_prefetch((const char *)w + 2048, _MM_HINT_T0);
            __m256 value = _mm256_broadcast_ss(x + i);
            low = _mm256_fmadd_ps(_mm256_cvtph_ps(_mm_load_si128((const void *)w)), value, low);
            high = _mm256_fmadd_ps(_mm256_cvtph_ps(_mm_load_si128((const void *)(w + 8))), value, high);
        }
        _mm256_storeu_ps(y + panel * 16, low);
        _mm256_storeu_ps(y + panel * 16 + 8, high);
    }
}

// `shapes` is [count, 2]: each matrix's outputs and inputs.
void step(const uint16_t *weights, const int64_t *shapes, int64_t count, const float *x, float *y) {
    for (const int64_t *shape = shapes; shape < shapes + 2 * count; shape += 2) {
        product(weights, x, y, shape[0], shape[1]);
        weights += shape[0] * shape[1];
    }
}
