// Attention over a block table, in float32. A query's result does not depend on which others are computed with it.
#pragma once

#include <atomic>
#include <numeric>

#include "threads.h"

constexpr Index BLOCK = 32;

// As AttentionMetadata describes them.
struct Visibility {
    const Index *table, *lengths;
    const bool* tree_mask;
    const Index* starts;  // Null without a window.
    const bool* chosen;   // Null unless attention is sparse.
    Index rows, queries, nodes, table_stride, mask_row_stride, chosen_stride;

    Index most_blocks() const { return divide_up(*std::max_element(lengths, lengths + rows) + nodes, BLOCK); }
};

struct Heads {
    Index count, key_heads, key_dim, value_dim;
    double scale, softcap;  // A cap of 0 is none.
    const float* sinks;     // [count], or null.
};

// The most queries that share one reading of their keys.
constexpr Index QUERIES_AT_ONCE = 24;

inline Index attention_own_bytes(const Visibility& seen, const Heads& heads) {
    Index floats = QUERIES_AT_ONCE * (seen.most_blocks() * BLOCK + heads.key_dim + heads.value_dim);
    return round_up(seen.most_blocks() * sizeof(Index), CACHE_LINE) + floats * sizeof(float);
}

// Adds `a` [ROWS, depth] times `b` [depth, columns] to `c`. Scores and outputs are both such products.
template <int ROWS, class T>
void add_products(Index rows, const float* a, Index a_stride, const T* b, Index depth, Index columns, float* c,
                  Index c_stride, Prefetcher& prefetcher) {
    if constexpr (ROWS > 1) {
        if (rows < ROWS) return add_products<ROWS - 1>(rows, a, a_stride, b, depth, columns, c, c_stride, prefetcher);
    }
    Prefetcher ahead = prefetcher;
    Index column = 0;
    for (; column + 2 * WIDTH <= columns; column += 2 * WIDTH) {
        Floats sum[ROWS][2];
        UNROLLED for (int r = 0; r < 2 * ROWS; r++)
            sum[r / 2][r % 2] = load(c + r / 2 * c_stride + column + r % 2 * WIDTH);
        for (Index i = 0; i < depth; i++) {
            ahead.touch<divide_up(2 * WIDTH * sizeof(T), CACHE_LINE)>();
            Floats left = load(b + i * columns + column), right = load(b + i * columns + column + WIDTH);
            UNROLLED for (int r = 0; r < ROWS; r++) {
                sum[r][0] = in_register(sum[r][0] + a[r * a_stride + i] * left);
                sum[r][1] = in_register(sum[r][1] + a[r * a_stride + i] * right);
            }
        }
        UNROLLED for (int r = 0; r < 2 * ROWS; r++)
            store(sum[r / 2][r % 2], c + r / 2 * c_stride + column + r % 2 * WIDTH);
    }
    prefetcher = ahead;
    for (Index r = 0; column < columns && r < ROWS; r++)
        for (Index i = 0; i < depth; i++)
            for (Index j = column; j < columns; j++)
                c[r * c_stride + j] += a[r * a_stride + i] * widen(b[i * columns + j]);
}

// The same for any number of rows, while the `next` page is fetched.
template <class T>
void add_page(Index rows, const float* a, Index a_stride, const T* page, const T* next, Index depth, Index columns,
              float* c, Index c_stride) {
    constexpr int MOST = 6;
    Index passes = divide_up(rows, MOST), lines = divide_up(2 * WIDTH * sizeof(T), CACHE_LINE);
    Index touches = std::max<Index>(1, passes * (columns / (2 * WIDTH)) * depth * lines);
    Prefetcher prefetcher(next, depth * columns * sizeof(T), touches);
    for (Index pass = 0; pass < passes; pass++) {
        Index begin = rows * pass / passes, count = rows * (pass + 1) / passes - begin;
        add_products<MOST>(count, a + begin * a_stride, a_stride, page, depth, columns, c + begin * c_stride, c_stride,
                           prefetcher);
    }
}

// Adds up a query's weights for its context and its ancestors. A weight's lane follows from its position in the text,
// and not from its slot in the tree, so that a tree's node rounds exactly as a plain step would.
inline float total_weight(const float* weights, Index context, const bool* in_tree, Index nodes) {
    Floats sums{};
    Index position = 0;
    for (; position + WIDTH <= context; position += WIDTH) sums += load(weights + position);
    float lanes[WIDTH];
    store(sums, lanes);
    for (Index s = position; s < context + nodes; s++)
        if (s < context || in_tree[s - context]) lanes[position++ % WIDTH] += weights[s];
    return std::accumulate(lanes, lanes + WIDTH, 0.0f);
}

// Turns one query's scores for the `blocks` in `columns` into unnormalised weights. Returns their total.
// Its nodes are in the last of these blocks, and those follow each other. `chosen` is the query's own, or null.
inline float weigh(float* scores, const Index* columns, Index blocks, const bool* chosen, const Visibility& seen,
                   const Heads& heads, Index row, Index query, Index head) {
    Index span = blocks * BLOCK, offset = (columns[blocks - 1] + 1 - blocks) * BLOCK;
    if (float cap = heads.softcap)
        for (Index s = 0; s < span; s++) scores[s] = cap * (2 * sigmoid(2 * scores[s] / cap) - 1);  // This is tanh.
    Index context = seen.lengths[row] - offset;
    const bool* in_tree = seen.tree_mask + row * seen.mask_row_stride + query * seen.nodes;
    if (seen.starts) std::fill_n(scores, seen.starts[row * seen.queries + query] - offset, -INFINITY);
    for (Index block = 0; chosen && block < blocks; block++)
        if (!chosen[columns[block]]) std::fill_n(scores + block * BLOCK, BLOCK, -INFINITY);
    for (Index s = context; s < span; s++)
        if (s - context >= seen.nodes || !in_tree[s - context]) scores[s] = -INFINITY;
    float top = -INFINITY;
#pragma omp simd reduction(max : top)
    for (Index s = 0; s < span; s++) top = scores[s] > top ? scores[s] : top;
#pragma omp simd
    for (Index s = 0; s < span; s++) scores[s] = exponential(scores[s] - top);
    float total = total_weight(scores, context, in_tree, seen.nodes);
    // A sink is one more score in the softmax, with no value.
    return heads.sinks ? total + exponential(heads.sinks[head] - top) : total;
}

// Attends from `q` [rows, queries, q_stride] to one layer of a KVCache, into `out` [rows, queries, heads, value_dim].
// Every thread calls it. They take pieces of work by counting `taken` up from 0, and do not wait for each other.
template <class T, class Q>
void attend(const Q* q, Index q_stride, const T* keys, const T* values, const Visibility& seen, const Heads& heads,
            Q* out, std::atomic<Index>& taken, const Thread& thread) {
    Index group = heads.count / heads.key_heads, stacked = group * seen.queries, pairs = seen.rows * heads.key_heads;
    Index wanted = thread.count > 1 ? divide_up(2 * thread.count, pairs) : 1;
    Index pieces = std::max(divide_up(stacked, QUERIES_AT_ONCE), std::min(stacked, wanted));
    Index key_dim = heads.key_dim, value_dim = heads.value_dim;
    for (Index work; (work = taken++) < pairs * pieces;) {
        Index piece = work % pieces, key_head = work / pieces % heads.key_heads, row = work / pieces / heads.key_heads;
        Index begin = stacked * piece / pieces, count = stacked * (piece + 1) / pieces - begin;
        auto query_of = [&](Index i) { return (begin + i) / group; };
        auto head_of = [&](Index i) { return key_head * group + (begin + i) % group; };

        const Index* starts = seen.starts ? seen.starts + row * seen.queries : nullptr;
        Index first = starts ? *std::min_element(starts, starts + seen.queries) / BLOCK : 0;
        auto chosen_by = [&](Index i) {
            Index at = (row * heads.key_heads + key_head) * seen.queries + query_of(i);
            return seen.chosen ? seen.chosen + at * seen.chosen_stride : nullptr;
        };
        // A block is read once for all these queries, and not at all if none of them has chosen it.
        Index end = seen.lengths[row] + seen.nodes, *columns = reinterpret_cast<Index*>(thread.own), blocks = 0;
        for (Index column = first; column < divide_up(end, BLOCK); column++) {
            bool wanted = !seen.chosen;
            for (Index i = 0; i < count && !wanted; i++) wanted = chosen_by(i)[column];
            if (wanted) columns[blocks++] = column;
        }
        Index span = blocks * BLOCK;
        auto page = [&](const T* store, Index block, Index dim) {
            Index number = seen.table[row * seen.table_stride + columns[std::min(block, blocks - 1)]];
            return store + (number * heads.key_heads + key_head) * BLOCK * dim;
        };
        float* scores = reinterpret_cast<float*>(thread.own + round_up(blocks * sizeof(Index), CACHE_LINE));
        float *mixed = scores + count * span, *queries = mixed + count * value_dim, sums[QUERIES_AT_ONCE];
        std::fill(scores, queries, 0.0f);
        for (Index i = 0; i < count; i++) {
            const Q* from = q + (row * seen.queries + query_of(i)) * q_stride + head_of(i) * key_dim;
            for (Index d = 0; d < key_dim; d++) queries[i * key_dim + d] = widen(from[d]) * float(heads.scale);
        }
        for (Index block = 0; block < blocks; block++) {
            const T* next = block + 1 < blocks ? page(keys, block + 1, key_dim) : page(values, 0, value_dim);
            add_page(count, queries, key_dim, page(keys, block, key_dim), next, key_dim, BLOCK,
                     scores + block * BLOCK, span);
        }
        for (Index i = 0; i < count; i++)
            sums[i] = weigh(scores + i * span, columns, blocks, chosen_by(i), seen, heads, row, query_of(i), head_of(i));
        for (Index block = 0; block < blocks; block++) {
            Index used = std::min(BLOCK, end - columns[block] * BLOCK);
            add_page(count, scores + block * BLOCK, span, page(values, block, value_dim),
                     page(values, block + 1, value_dim), used, value_dim, mixed, value_dim);
        }
        for (Index i = 0; i < count; i++) {
            for (Index d = 0; d < value_dim; d++) mixed[i * value_dim + d] /= sums[i];
            Q* to = out + ((row * seen.queries + query_of(i)) * heads.count + head_of(i)) * value_dim;
            convert(mixed + i * value_dim, to, value_dim);
        }
    }
}
