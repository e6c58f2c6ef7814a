// What the pretend driver offers to values.cpp and to Python, beside CUDA's own interface.
#pragma once

#include <atomic>
#include <functional>

namespace pretend {

// In the order of `COUNTERS` in driver.py.
enum Counter { kWaits, kEventWaits, kKernels, kTritonKernels, kCopies, kCopiedBytes, kReplays, kCaptures, kAssertions, kCounters };

// Does `work` now, or at each replay if `stream` is being captured.
void enqueue(void* stream, std::function<void()> work);

// Adds to a counter when `stream` gets to this point.
void count(void* stream, Counter counter, long amount = 1);

// Notes that the host waits for the device. False if a capture forbids that.
bool wait(const char* cause);

// The operator of ATen whose host code this thread is in. Its values come later, so its copies move nothing.
struct Operator {
  bool has_copied = false;
};
Operator*& current_operator();

}  // namespace pretend

extern "C" {
extern std::atomic<long> pretend_counts[pretend::kCounters];
extern bool pretend_skips_values;  // then device memory is never touched, and reads as zeros
}
