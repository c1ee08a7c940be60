// A panel of weights times some tokens, as dot products in vector registers.
//
// Weights stay in torch's own layout, a row for each output, so that one copy serves everything. A panel is PANEL
// consecutive rows. Each method of multiplying has `Input`, `STEP`, `prepare` and `multiply`; amx_panels.h has another.
#pragma once

#include "threads.h"

constexpr Index PANEL = 32;

// The bytes that a call of `multiply` is to fetch for the calls after it.
struct Ahead {
    const char* start;
    Index bytes;
};

// Float32 arithmetic, on weights of any type.
struct FloatLanes {
    using Input = float;
    static constexpr Index STEP = WIDTH;
    template <class T>
    static INLINE Floats fetch(const T* from) { return load(from); }
    static INLINE Floats add_product(Floats sum, Floats a, Floats b) { return sum + a * b; }
};

#if defined(__AVX512BF16__)
// Products of bfloat16 pairs, added up in float32.
struct PairLanes {
    using Input = BFloat16;
    static constexpr Index STEP = 2 * WIDTH;
    static INLINE Floats fetch(const BFloat16* from) { return read<Floats>(from); }
    static INLINE Floats add_product(Floats sum, Floats a, Floats b) {
        return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
    }
};
#endif

template <class Lanes>
struct DotPanels {
    using Input = typename Lanes::Input;
    static constexpr Index STEP = Lanes::STEP;
    static constexpr int MOST_TOKENS = 6;

    // Writes the tokens `x` [tokens, columns] as `multiply` reads them, in rows of `padded` columns.
    template <class X>
    static void prepare(const X* x, Index tokens, Index columns, Index padded, Input* to, const Thread& thread) {
        auto [begin, end] = thread.share(tokens);
        for (Index token = begin; token < end; token++)
            convert(x + token * columns, to + token * padded, columns, padded);
    }

    // Adds the products over `columns` columns, from the inputs' column `first` on, to `sums` [tokens, PANEL].
    template <class W>
    static void multiply(const W* weights, Index columns, const Input* x, Index first, Index padded, Index tokens,
                         float* sums, Ahead ahead) {
        // With few registers, four rows and three tokens read the least. Weights that need widening want more tokens.
        bool narrow = REGISTERS < 32 && sizeof(W) == 4 && tokens > MOST_TOKENS;
        Index passes = divide_up(tokens, narrow ? 3 : MOST_TOKENS);
        for (Index pass = 0; pass < passes; pass++) {
            Index begin = tokens * pass / passes, count = tokens * (pass + 1) / passes - begin;
            Ahead part{ahead.start + ahead.bytes * pass / passes, ahead.bytes / passes};
            const Input* inputs = x + begin * padded + first;
            for_count<MOST_TOKENS>(count, weights, columns, inputs, padded, sums + begin * PANEL, part);
        }
    }

private:
    template <int TOKENS, class... Arguments>
    static INLINE void for_count(Index count, Arguments... arguments) {
        if (count == TOKENS) pass<TOKENS>(arguments...);
        else if constexpr (TOKENS > 1) for_count<TOKENS - 1>(count, arguments...);
    }

    template <int TOKENS, class W>
    static __attribute__((noinline)) void pass(const W* weights, Index columns, const Input* x, Index padded,
                                               float* sums, Ahead ahead) {
        constexpr int ROWS = REGISTERS < 32 && TOKENS > 3 ? 2 : 4;
        constexpr int LINES = divide_up(ROWS * STEP * sizeof(W), CACHE_LINE);
        Prefetcher prefetcher(ahead.start, ahead.bytes, PANEL / ROWS * (columns / STEP) * LINES);
        // Rows that are read together lie far apart. Several streams in one page would mislead the CPU's prefetcher.
        constexpr int GAP = PANEL / ROWS;
        for (Index row = 0; row < GAP; row++, weights += columns) {
            Floats sum[round_up(TOKENS * ROWS, 4)];
            UNROLLED for (Floats& each : sum) each = Floats{};
            for (Index column = 0; column < columns; column += STEP) {
                prefetcher.touch<LINES>();
                Floats w[ROWS];
                UNROLLED for (int r = 0; r < ROWS; r++) w[r] = Lanes::fetch(weights + r * GAP * columns + column);
                UNROLLED for (int t = 0; t < TOKENS; t++) {
                    Floats input = Lanes::fetch(x + t * padded + column);
                    UNROLLED for (int r = 0; r < ROWS; r++)
                        sum[t * ROWS + r] = Lanes::add_product(sum[t * ROWS + r], w[r], input);
                }
            }
            UNROLLED for (int i = 0; i < TOKENS * ROWS; i += 4) {
                FourFloats four = totals(sum[i], sum[i + 1], sum[i + 2], sum[i + 3]);
                UNROLLED for (int j = 0; j < 4; j++)
                    if (i + j < TOKENS * ROWS) sums[(i + j) / ROWS * PANEL + row + j % ROWS * GAP] += four[j];
            }
        }
    }
};
