// A panel of weights times some tokens, as dot products in vector registers.
//
// Weights stay in torch's own layout, a row for each output, so that one copy serves everything. A panel is PANEL
// consecutive rows. Each method of multiplying has the public members of DotPanels; amx_panels.h has another.
#pragma once

#include "threads.h"

constexpr Index PANEL = 32;

// Where the weights of one call of `multiply` lie, so that it can fetch those of a later call. All are in bytes.
struct Piece {
    const char* panel;
    Index stride, offset, bytes;  // From row to row; from the start of a row; of each row.

    const char* next_panel() const { return panel + PANEL * stride; }
    const char* next_piece() const { return offset + bytes < stride ? panel + offset + bytes : next_panel(); }
};

// Asks for the next piece while this one is multiplied, in a few streams far apart. The CPU's own prefetcher runs
// ahead of each stream, so several read faster than one.
class PiecePrefetcher {
    static constexpr int STREAMS = 4;
    const char *row, *at;
    Index stride, turns_per_row, step, turn = 0;

public:
    // Covers the piece in this many `turns`, a multiple of PANEL / STREAMS, of so many `touches` each.
    PiecePrefetcher(Piece piece, Index turns, Index touches)
        : row(piece.next_piece()), at(row), stride(piece.stride), turns_per_row(turns / (PANEL / STREAMS)),
          step(divide_up(piece.bytes, turns_per_row * touches)) {}

    INLINE void touch() {
        UNROLLED for (int i = 0; i < STREAMS; i++) __builtin_prefetch(at + i * (PANEL / STREAMS) * stride);
        at += step;
    }

    INLINE void end_turn() {
        if (++turn == turns_per_row) turn = 0, at = row += stride;
    }
};

// Each kind of lanes takes STEP columns at a time, as PARTS vectors. `arrange` writes a token's STEP numbers as such
// vectors, `stride` apart, and `fetch` reads the matching part of a row of weights. Weights that must be copied first
// become `Staged`.

// Float32 arithmetic, on weights of any type.
struct FloatLanes {
    using Input = float;
    using Staged = float;
    static constexpr Index STEP = WIDTH, PARTS = 1;
    template <class X>
    static INLINE void arrange(const X* from, Floats* to, Index) { *to = load(from); }
    template <class W>
    static INLINE Floats fetch(const W* from, int) { return load(from); }
    // Left alone, the compiler moves a full tile's sums to the stack, which makes it a third slower with AVX2.
    static INLINE Floats add_product(Floats sum, Floats a, Floats b) { return in_register(sum + a * b); }
};

// Float32 arithmetic on bfloat16 weights, whose even and odd columns each widen in one instruction and not two.
struct SplitLanes : FloatLanes {
    using Staged = BFloat16;
    static constexpr Index STEP = 2 * WIDTH, PARTS = 2;
    template <class X>
    static INLINE void arrange(const X* from, Floats* to, Index stride) {
        float even[WIDTH], odd[WIDTH];
#pragma omp simd
        for (int i = 0; i < WIDTH; i++) even[i] = widen(from[2 * i]), odd[i] = widen(from[2 * i + 1]);
        to[0] = load(even), to[stride] = load(odd);
    }
    static INLINE Floats fetch(const BFloat16* from, int part) {
        Words pairs = read<Words>(from);
        return Floats(part ? pairs & 0xffff0000 : pairs << 16);
    }
};

#if defined(__AVX512BF16__)
// Products of bfloat16 pairs, added up in float32.
struct PairLanes {
    using Input = BFloat16;
    using Staged = BFloat16;
    static constexpr Index STEP = 2 * WIDTH, PARTS = 1;
    template <class X>
    static INLINE void arrange(const X* from, Floats* to, Index) { convert(from, reinterpret_cast<Input*>(to), STEP); }
    static INLINE Floats fetch(const BFloat16* from, int) { return read<Floats>(from); }
    static INLINE Floats add_product(Floats sum, Floats a, Floats b) {
        return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
    }
};
#endif

template <class Lanes>
struct DotPanels {
    using Input = typename Lanes::Input;
    using Staged = typename Lanes::Staged;
    static constexpr Index STEP = Lanes::STEP, PARTS = Lanes::PARTS;
    static constexpr int MOST_TOKENS = 6;
    // The inputs of one pass over this many columns stay in the first-level cache.
    static constexpr Index MOST_COLUMNS = 1024;

    // Writes the tokens `x` [tokens, columns] in the order that `multiply` reads them: [passes, vectors, tokens].
    template <class X>
    static void prepare(const X* x, Index tokens, Index columns, Index padded, Input* to, const Thread& thread) {
        Index passes = divide_up(tokens, MOST_TOKENS);
        auto [first, last] = thread.share(padded / STEP);
        for (Index pass = 0; pass < passes; pass++) {
            Index begin = tokens * pass / passes, count = tokens * (pass + 1) / passes - begin;
            Floats* vectors = reinterpret_cast<Floats*>(to + begin * padded);
            for (Index step = first; step < last; step++) {
                for (Index t = 0; t < count; t++) {
                    const X* from = x + (begin + t) * columns + step * STEP;
                    X edge[STEP];
                    if (Index left = columns - step * STEP; left < STEP)
                        copy_padded(from, edge, left, STEP), from = edge;
                    Lanes::arrange(from, vectors + step * PARTS * count + t, count);
                }
            }
        }
    }

    // Adds the products over `columns` columns, from the inputs' column `first` on, to `sums` [tokens, PANEL].
    // The rows of `weights` are `stride` apart.
    template <class W>
    static void multiply(const W* weights, Index stride, Index columns, const Input* x, Index first, Index padded,
                         Index tokens, float* sums, Piece piece) {
        Index passes = divide_up(tokens, MOST_TOKENS), turns = 0;
        for (Index pass = 0; pass < passes; pass++)
            turns += PANEL / rows_for(tokens * (pass + 1) / passes - tokens * pass / passes);
        PiecePrefetcher prefetcher(piece, turns, divide_up(columns * sizeof(W), CACHE_LINE));
        for (Index pass = 0; pass < passes; pass++) {
            Index begin = tokens * pass / passes, count = tokens * (pass + 1) / passes - begin;
            auto* inputs = reinterpret_cast<const Floats*>(x + begin * padded + first * count);
            for_count<MOST_TOKENS>(count, weights, stride, columns, inputs, sums + begin * PANEL, &prefetcher);
        }
    }

private:
    // How many rows of weights fit in the registers, with their sums for this many tokens.
    static constexpr int rows_for(Index tokens) { return 4 * tokens + 6 <= REGISTERS ? 4 : 2; }

    template <int TOKENS, class... Arguments>
    static INLINE void for_count(Index count, Arguments... arguments) {
        if (count == TOKENS) pass<TOKENS>(arguments...);
        else if constexpr (TOKENS > 1) for_count<TOKENS - 1>(count, arguments...);
    }

    template <int TOKENS, class W>
    static __attribute__((noinline)) void pass(const W* weights, Index stride, Index columns, const Floats* x,
                                               float* sums, PiecePrefetcher* shared) {
        constexpr int ROWS = rows_for(TOKENS), LINE = CACHE_LINE / sizeof(W);
        PiecePrefetcher prefetcher = *shared;
        for (Index row = 0; row < PANEL; row += ROWS, weights += ROWS * stride) {
            Floats sum[round_up(TOKENS * ROWS, 4)];
            UNROLLED for (Floats& each : sum) each = Floats{};
            const Floats* input = x;
            for (Index column = 0; column < columns; column += STEP) {
                if (STEP >= LINE || column % LINE == 0) prefetcher.touch();
                UNROLLED for (int part = 0; part < PARTS; part++) {
                    // Each part reads the weights again, since no register is free to keep them.
                    asm volatile("" ::: "memory");
                    Floats w[ROWS];
                    UNROLLED for (int r = 0; r < ROWS; r++) w[r] = Lanes::fetch(weights + r * stride + column, part);
                    UNROLLED for (int t = 0; t < TOKENS; t++) {
                        Floats token = in_register(*input++);
                        UNROLLED for (int r = 0; r < ROWS; r++)
                            sum[t * ROWS + r] = Lanes::add_product(sum[t * ROWS + r], w[r], token);
                    }
                }
            }
            prefetcher.end_turn();
            UNROLLED for (int i = 0; i < TOKENS * ROWS; i += 4) {
                FourFloats four = totals(sum[i], sum[i + 1], sum[i + 2], sum[i + 3]);
                float* to = sums + i / ROWS * PANEL + row;
                if constexpr (ROWS == 4) {
                    four += read<FourFloats>(to);
                    std::memcpy(to, &four, sizeof four);
                } else {
                    UNROLLED for (int j = 0; j < 4; j++)
                        if (i + j < TOKENS * ROWS) to[j / ROWS * PANEL + j % ROWS] += four[j];
                }
            }
        }
        *shared = prefetcher;
    }
};
