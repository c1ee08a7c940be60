// The threads of one call. They are OpenMP's, and so the very ones that torch uses.
#pragma once

#include <cstdlib>

#include "vectors.h"

// Declared here, since some compilers that take OpenMP's directives come without its header.
extern "C" int omp_get_thread_num();
extern "C" int omp_get_num_threads();

struct Range { Index begin, end; };

struct Thread {
    Index number, count;
    // Memory that all the threads share, and memory of this thread's own. Any operator may overwrite either.
    char *shared, *own;

    // This thread's part of `size` pieces of work.
    Range share(Index size) const { return {size * number / count, size * (number + 1) / count}; }

    void wait_for_all() const {
        if (count > 1) {
#pragma omp barrier
        }
    }
};

// The memory of one calling thread. It is kept, because fresh pages would cost more than a small call does.
class Workspace {
    char* memory = nullptr;
    Index size = 0;

public:
    ~Workspace() { std::free(memory); }

    char* reserve(Index bytes) {
        if (bytes > size) {
            std::free(memory);
            Index wanted = round_up(bytes + bytes / 4, 4096);
            memory = static_cast<char*>(std::aligned_alloc(4096, wanted));
            size = memory ? wanted : 0;
        }
        return memory;
    }
};
inline thread_local Workspace workspace;

// Runs `work(thread)` on every thread. Returns false if there is not enough memory.
template <class Work>
bool in_parallel(Index threads, Index shared_bytes, Index own_bytes, Work work) {
    shared_bytes = round_up(shared_bytes, CACHE_LINE), own_bytes = round_up(own_bytes, CACHE_LINE);
    char* memory = workspace.reserve(shared_bytes + threads * own_bytes);
    if (!memory) return false;
#pragma omp parallel num_threads(threads) if (threads > 1)
    {
        Index number = omp_get_thread_num();
        work(Thread{number, omp_get_num_threads(), memory, memory + shared_bytes + number * own_bytes});
    }
    return true;
}
