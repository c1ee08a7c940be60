// A stack of FusedLayers over the new tokens of a round. The residual stream is float32 throughout.
#pragma once

#include "attention.h"
#include "product.h"

// As FusedLayer describes them. Each norm is its gain, and null if the layer has none.
struct Layer {
    const Matrix *qkv, *out, *gate_up, *down;
    const float *attention_norm, *token_norm, *qk_norm, *attention_out_norm, *mlp_norm, *mlp_out_norm;
    Heads heads;
    double eps;
    Index gelu, norm_before_residual;
};

// What one layer reads and writes in this call, in the model's type.
struct LayerCall {
    const Layer* layer;
    void *keys, *values;
    const Visibility* seen;
    const void *cos, *sin;  // [tokens, head size], as `rotation` gives them.
    void* tap;              // Where to copy the layer's input, or null.
};

template <class X>
void normalise(const X* x, const float* gain, float eps, Index size, float* to) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (Index i = 0; i < size; i++) squares += widen(x[i]) * widen(x[i]);
    float factor = 1 / std::sqrt(squares / size + eps);
#pragma omp simd
    for (Index i = 0; i < size; i++) to[i] = widen(x[i]) * factor * gain[i];
}

// Rotates one token's queries and keys in place, and stores its keys and values.
template <class T>
void rotate_and_store(float* qkv, const LayerCall& call, Index token) {
    const Layer& layer = *call.layer;
    const Visibility& seen = *call.seen;
    Index dim = layer.heads.key_dim, half = dim / 2, heads = layer.heads.count, key_heads = layer.heads.key_heads;
    const T *cos = static_cast<const T*>(call.cos) + token * dim, *sin = static_cast<const T*>(call.sin) + token * dim;
    for (Index head = 0; head < heads + key_heads; head++) {
        float* x = qkv + head * dim;
        if (layer.qk_norm) normalise(x, layer.qk_norm + head * dim, layer.eps, dim, x);
#pragma omp simd
        for (Index d = 0; d < half; d++) {
            float low = x[d], high = x[d + half], c = widen(cos[d]), s = widen(sin[d + half]);
            x[d] = low * c - high * s, x[d + half] = high * c + low * s;
        }
    }
    Index row = token / seen.queries, slot = seen.lengths[row] + seen.nodes - seen.queries + token % seen.queries;
    Index block = seen.table[row * seen.table_stride + slot / BLOCK], offset = slot % BLOCK;
    for (Index head = 0; head < key_heads; head++) {
        Index page = (block * key_heads + head) * BLOCK * dim;
        const float *k = qkv + (heads + head) * dim, *v = k + key_heads * dim;
        for (Index d = 0; d < dim; d++) narrow(k[d], static_cast<T*>(call.keys)[page + d * BLOCK + offset]);
        convert(v, static_cast<T*>(call.values) + page + offset * dim, dim);
    }
}

inline void gate(const float* gate_up, Index size, bool gelu, float* to) {
    // Both SiLU and the tanh form of GELU are x times the sigmoid of a polynomial.
    float linear = gelu ? 1.59576912f : 1, cubic = gelu ? 1.59576912f * 0.044715f : 0;
#pragma omp simd
    for (Index i = 0; i < size; i++) {
        float x = gate_up[i];
        to[i] = x * sigmoid(x * (linear + cubic * x * x)) * gate_up[size + i];
    }
}

// Runs the layers on `x` [tokens, width] into `y`, with a `final_norm` if that is not null.
template <class T>
bool run_layers(const LayerCall* calls, Index count, const T* x, const T* embeddings, const float* final_norm, T* y,
                Index threads) {
    Index tokens = calls->seen->rows * calls->seen->queries, width = calls->layer->out->rows;
    Index inner = 0, outer = width, own_bytes = PRODUCT_OWN_BYTES;
    for (const LayerCall* call = calls; call < calls + count; call++) {
        const Layer& layer = *call->layer;
        inner = std::max({inner, layer.qkv->columns, layer.out->columns, layer.down->columns});
        outer = std::max({outer, layer.qkv->rows, layer.gate_up->rows});
        own_bytes = std::max(own_bytes, attention_own_bytes(*call->seen, layer.heads));
    }
    Index reserved = product_shared_bytes(inner), shared_bytes = reserved + tokens * (width + inner + outer) * 4;
    std::atomic<Index> taken;
    return in_parallel(threads, shared_bytes, own_bytes, [&](const Thread& thread) {
        [[maybe_unused]] ProductScope scope;
        // Every product reads `inputs` and writes `outputs`.
        float* stream = reinterpret_cast<float*>(thread.shared + reserved);
        float *inputs = stream + tokens * width, *outputs = inputs + tokens * inner;
        auto for_each_token = [&](auto work) {
            Range own = thread.share(tokens);
            for (Index token = own.begin; token < own.end; token++) work(token, stream + token * width);
            thread.wait_for_all();
        };
        auto add_output = [&](Index token, float* state, const float* norm, float eps) {
            float* update = outputs + token * width;
            if (norm) normalise(update, norm, eps, width, update);
            for (Index i = 0; i < width; i++) state[i] += update[i];
        };
        for_each_token([&](Index token, float* state) { convert(x + token * width, state, width); });
        for (const LayerCall* call = calls; call < calls + count; call++) {
            const Layer& layer = *call->layer;
            if (thread.number == 0) taken = 0;
            for_each_token([&](Index token, float* state) {
                if (call->tap) convert(state, static_cast<T*>(call->tap) + token * width, width);
                float* normed = inputs + (token + 1) * layer.qkv->columns - width;
                if (layer.token_norm)
                    normalise(embeddings + token * width, layer.token_norm, layer.eps, width, normed - width);
                normalise(state, layer.attention_norm, layer.eps, width, normed);
                if (layer.norm_before_residual) convert(normed, state, width);
            });
            product<T>(*layer.qkv, inputs, tokens, outputs, thread);
            for_each_token([&](Index token, float*) {
                rotate_and_store<T>(outputs + token * layer.qkv->rows, *call, token);
            });
            attend(outputs, layer.qkv->rows, static_cast<const T*>(call->keys), static_cast<const T*>(call->values),
                   *call->seen, layer.heads, inputs, taken, thread);
            thread.wait_for_all();
            product<T>(*layer.out, inputs, tokens, outputs, thread);
            for_each_token([&](Index token, float* state) {
                add_output(token, state, layer.attention_out_norm, layer.eps);
                normalise(state, layer.mlp_norm, layer.eps, width, inputs + token * width);
            });
            product<T>(*layer.gate_up, inputs, tokens, outputs, thread);
            Index size = layer.down->columns;
            for_each_token([&](Index token, float*) {
                gate(outputs + 2 * token * size, size, layer.gelu, inputs + token * size);
            });
            product<T>(*layer.down, inputs, tokens, outputs, thread);
            for_each_token([&](Index token, float* state) { add_output(token, state, layer.mlp_out_norm, layer.eps); });
        }
        for_each_token([&](Index token, float* state) {
            if (final_norm) normalise(state, final_norm, calls->layer->eps, width, state);
            convert(state, y + token * width, width);
        });
    });
}
