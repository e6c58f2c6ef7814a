// The threads of one step: one parallel region, in which kernels are separated by barriers only where needed.
#pragma once
#include "vector.h"

#ifdef _OPENMP
extern "C" int omp_get_thread_num() noexcept;
extern "C" int omp_get_num_threads() noexcept;
#endif
extern "C" int sched_yield() noexcept;

#define KERNEL __attribute__((noinline))
#define EXPORT __attribute__((visibility("default")))

// Runs every part of a kernel. A part stays with one thread, even if fewer threads came than were asked for.
#define PARTS(count) for (int part = worker.id; part < count; part += worker.team_size)

namespace nnf {

struct Worker {
  int id, team_size;
  u32* arrivals;  // of the whole team, over all barriers so far
  u32 expected = 0;

  // Spins briefly, then gives way: a core may be shared with a data loader.
  void barrier() {
    if (team_size == 1) return;
    expected += team_size;
    __atomic_add_fetch(arrivals, 1, __ATOMIC_ACQ_REL);
    for (u32 spins = 0; i32(__atomic_load_n(arrivals, __ATOMIC_ACQUIRE) - expected) < 0; spins++) {
      if (spins > 20000) sched_yield();
#ifdef __x86_64__
      else if (spins > 500) __builtin_ia32_pause();
#endif
    }
  }
};

// Runs `work` on each thread. All return the same status.
template <class F> INLINE int in_team(int threads, F work) {
  alignas(128) u32 arrivals[32] = {};
#ifdef _OPENMP
  if (threads > 1) {
    int status = 0;
#pragma omp parallel num_threads(threads)
    {
      const int own = work(Worker{omp_get_thread_num(), omp_get_num_threads(), arrivals});
      if (omp_get_thread_num() == 0) status = own;
    }
    return status;
  }
#endif
  return work(Worker{0, 1, arrivals});
}

// Runs a step of one segment up to `count` times, moving each pointer of the table on by its stride.
template <class F> INLINE int repeat(F run, void** table, const i64* strides, int slots, i64 count, i64* done) {
  for (*done = 0; *done < count; ++*done) {
    if (int failed = run(table, 0)) return failed;
    for (int slot = 0; slot < slots; slot++) table[slot] = (char*)table[slot] + strides[slot];
  }
  return 0;
}

}  // namespace nnf
