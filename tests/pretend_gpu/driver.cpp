// A pretend H100: the entry points of CUDA's runtime, its driver and cuBLAS that torch and Triton call.
//
// Device memory is host memory, and kernels do nothing. Work runs at once, unless its stream is being captured.
// What CUDA forbids during a capture fails that capture here too.
#include "driver.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <chrono>
#include <cstdio>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

using namespace pretend;

std::atomic<long> pretend_counts[kCounters];
bool pretend_skips_values = false;

namespace {

constexpr size_t kMemoryBytes = 80ul << 30;
constexpr size_t kLargestQuickCopy = 64 << 10;  // from pageable memory. A larger one may wait for the device

struct Recording {
  std::vector<std::function<void()>> work;
  unsigned long long id;
  bool is_invalid = false;
};
using Graph = std::shared_ptr<Recording>;

struct Block {
  size_t size;
  cudaMemoryType type;
};

struct Event {
  std::chrono::steady_clock::time_point time;
  Recording* capture;
};

struct LaunchShape {
  dim3 grid, block;
  size_t shared_bytes;
  void* stream;
};

// Never destroyed, since torch frees memory while the process exits.
struct Device {
  std::mutex mutex;
  std::map<const char*, Block> blocks;
  std::map<void*, Graph> captures;  // by stream
  unsigned long long last_capture = 0;
}& device = *new Device;

thread_local Recording* own_capture = nullptr;  // the one that this thread began
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
thread_local cudaError_t last_error = cudaSuccess;
thread_local LaunchShape pushed_shape;
int opaque;  // what every handle of the driver points at

cudaError_t fail(cudaError_t error) { return last_error = error; }

cudaError_t invalidate(Recording* capture, const char* cause) {
  fprintf(stderr, "pretend GPU: %s is not permitted during capture\n", cause);
  capture->is_invalid = true;
  return fail(cudaErrorStreamCaptureUnsupported);
}

cudaError_t refuse_in_capture(const char* cause) {
  bool is_allowed = !own_capture || capture_mode == cudaStreamCaptureModeRelaxed;
  return is_allowed ? cudaSuccess : invalidate(own_capture, cause);
}

cudaError_t wait_for(Counter counter, const char* cause) {
  pretend_counts[counter]++;
  return refuse_in_capture(cause);
}

Recording* capture_of(void* stream) {
  std::lock_guard lock(device.mutex);
  auto found = device.captures.find(stream);
  return found == device.captures.end() ? nullptr : found->second.get();
}

cudaMemoryType memory_type(const void* pointer) {
  std::lock_guard lock(device.mutex);
  auto address = static_cast<const char*>(pointer);
  auto above = device.blocks.upper_bound(address);
  if (above == device.blocks.begin()) return cudaMemoryTypeUnregistered;
  auto& [start, block] = *std::prev(above);
  return address < start + block.size ? block.type : cudaMemoryTypeUnregistered;
}

// Pages are taken only when they are touched, so a model may be far larger than the host's memory.
void* map_pages(void* place, size_t size, int protection) {
  return mmap(place, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (place ? MAP_FIXED : 0), -1, 0);
}

cudaError_t allocate(void** pointer, size_t size, cudaMemoryType type) {
  if (auto error = refuse_in_capture("an allocation")) return error;
  size = size ? size : 1;
  if (size > kMemoryBytes) return fail(cudaErrorMemoryAllocation);
  *pointer = map_pages(nullptr, size, PROT_READ | PROT_WRITE);
  if (*pointer == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  std::lock_guard lock(device.mutex);
  device.blocks[static_cast<char*>(*pointer)] = {size, type};
  return cudaSuccess;
}

// The addresses stay taken, so that a later use faults.
cudaError_t release(void* pointer) {
  if (auto error = refuse_in_capture("freeing memory")) return error;
  std::lock_guard lock(device.mutex);
  if (auto block = device.blocks.extract(static_cast<char*>(pointer))) map_pages(pointer, block.mapped().size, PROT_NONE);
  return cudaSuccess;
}

void move_bytes(void* target, const void* source, size_t size) {
  if (!pretend_skips_values) {
    memmove(target, source, size);
  } else if (memory_type(target) != cudaMemoryTypeDevice) {
    memset(target, 0, size);
  }
}

cudaError_t launch(dim3 grid, void* stream) {
  count(stream, kKernels);
  bool fits = grid.x && grid.y && grid.z && grid.y < 65536 && grid.z < 65536;
  return fits ? cudaSuccess : fail(cudaErrorInvalidConfiguration);
}

int attribute(int name) {
  switch (name) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrWarpSize:
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 227 << 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 228 << 10;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrComputeCapabilityMajor: return 9;
    default: return 0;
  }
}

// For an entry point whose whole job is to give one value.
template <class Target, class Value>
cudaError_t answer(Target* target, Value value) {
  if (target) *target = (Target)value;
  return cudaSuccess;
}

template <class Target, class Value>
CUresult driver_answer(Target* target, Value value) {
  return CUresult(answer(target, value));
}

int succeed() { return 0; }

}  // namespace

void pretend::enqueue(void* stream, std::function<void()> work) {
  if (Recording* capture = capture_of(stream)) {
    capture->work.push_back(std::move(work));
  } else {
    work();
  }
}

void pretend::count(void* stream, Counter counter, long amount) {
  enqueue(stream, [=] { pretend_counts[counter] += amount; });
}

bool pretend::wait(const char* cause) { return wait_for(kWaits, cause) == cudaSuccess; }

Operator*& pretend::current_operator() {
  thread_local Operator* current = nullptr;
  return current;
}

// An entry point that has nothing to do. It gets its name from the linker, as a header may declare it otherwise.
#define SUCCEEDS(name)                 \
  int pretend_##name() __asm__(#name); \
  int pretend_##name() { return 0; }

extern "C" {

// For Python

void pretend_call(void* stream, void (*function)(long), long argument) {
  enqueue(stream, [=] { function(argument); });
}

void pretend_count(void* stream, Counter counter) { count(stream, counter); }

bool pretend_refuse_in_capture(const char* cause) { return refuse_in_capture(cause) != cudaSuccess; }

// The device

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, 1); }
cudaError_t cudaGetDevice(int* index) { return answer(index, 0); }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) { return answer(value, attribute(name)); }
cudaError_t cudaDeviceSynchronize() { return wait_for(kWaits, "waiting for the device"); }
SUCCEEDS(cudaSetDevice)

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* chip, int) {
  *chip = {};
  strcpy(chip->name, "Pretend H100");
  chip->totalGlobalMem = kMemoryBytes;
  chip->unifiedAddressing = 1;
  chip->major = attribute(cudaDevAttrComputeCapabilityMajor);
  chip->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  chip->warpSize = attribute(cudaDevAttrWarpSize);
  chip->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  chip->regsPerBlock = chip->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  chip->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  chip->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  chip->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  chip->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  chip->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  chip->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  for (int axis = 0; axis < 3; axis++) {
    chip->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    chip->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  void* found = dlsym(RTLD_DEFAULT, name);
  *function = found ? found : reinterpret_cast<void*>(succeed);
  return answer(result, cudaDriverEntryPointSuccess);
}

// Memory

cudaError_t cudaMalloc(void** pointer, size_t size) { return allocate(pointer, size, cudaMemoryTypeDevice); }
cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) { return allocate(pointer, size, cudaMemoryTypeHost); }
cudaError_t cudaFree(void* pointer) { return release(pointer); }
cudaError_t cudaFreeHost(void* pointer) { return release(pointer); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = kMemoryBytes;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  attributes->type = memory_type(pointer);
  attributes->devicePointer = attributes->hostPointer = const_cast<void*>(pointer);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  bool is_to_pageable = memory_type(target) == cudaMemoryTypeUnregistered;
  bool is_from_pageable = memory_type(source) == cudaMemoryTypeUnregistered;
  if (Recording* capture = capture_of(stream); capture && (is_to_pageable || is_from_pageable)) {
    return invalidate(capture, "a copy of pageable memory");
  }
  if (is_from_pageable && size > kLargestQuickCopy) pretend_counts[kWaits]++;
  count(stream, kCopies);
  count(stream, kCopiedBytes, size);
  Operator* caller = current_operator();
  if (caller) caller->has_copied = true;
  if (!caller || memory_type(target) != cudaMemoryTypeDevice) enqueue(stream, [=] { move_bytes(target, source, size); });
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t size, cudaMemcpyKind kind) {
  if (auto error = cudaMemcpyAsync(target, source, size, kind, nullptr)) return error;
  return wait_for(kWaits, "cudaMemcpy");
}

cudaError_t cudaMemsetAsync(void* target, int byte, size_t size, cudaStream_t stream) {
  count(stream, kKernels);
  if (!current_operator() && !pretend_skips_values) enqueue(stream, [=] { memset(target, byte, size); });
  return cudaSuccess;
}

// Streams and events

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return answer(stream, new char); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return answer(stream, new char); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return wait_for(kWaits, "waiting for a stream"); }
SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaStreamQuery)

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -5);
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return answer(event, new Event{}); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }
cudaError_t cudaEventQuery(cudaEvent_t) { return refuse_in_capture("querying an event"); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return wait_for(kEventWaits, "waiting for an event"); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete reinterpret_cast<Event*>(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *reinterpret_cast<Event*>(event) = {std::chrono::steady_clock::now(), capture_of(stream)};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t stop) {
  auto elapsed = reinterpret_cast<Event*>(stop)->time - reinterpret_cast<Event*>(start)->time;
  return answer(milliseconds, std::chrono::duration<float, std::milli>(elapsed).count());
}

// CUDA would let another stream join a capture. Nothing of ours means to, so that is refused as well.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  Recording *ours = capture_of(stream), *theirs = reinterpret_cast<Event*>(event)->capture;
  if (ours == theirs) return cudaSuccess;
  return ours ? invalidate(ours, "waiting for work outside it") : fail(cudaErrorCapturedEvent);
}

// Graphs

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  if (!stream || capture_of(stream)) return fail(cudaErrorStreamCaptureUnsupported);
  pretend_counts[kCaptures]++;
  std::lock_guard lock(device.mutex);
  own_capture = (device.captures[stream] = std::make_shared<Recording>()).get();
  own_capture->id = ++device.last_capture;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  std::lock_guard lock(device.mutex);
  auto capture = device.captures.extract(stream);
  own_capture = nullptr;
  *graph = nullptr;
  if (!capture) return fail(cudaErrorStreamCaptureUnmatched);
  if (capture.mapped()->is_invalid) return fail(cudaErrorStreamCaptureInvalidated);
  return answer(graph, new Graph(capture.mapped()));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return answer(status, capture_of(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  Recording* capture = capture_of(stream);
  answer(id, capture ? capture->id : 0);
  answer(graph, capture);
  answer(dependencies, 0);
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return answer(count, (*reinterpret_cast<Graph*>(graph))->work.size());
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  return answer(executable, new Graph(*reinterpret_cast<Graph*>(graph)));
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete reinterpret_cast<Graph*>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete reinterpret_cast<Graph*>(executable);
  return refuse_in_capture("destroying a graph");
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  if (Recording* capture = capture_of(stream)) return invalidate(capture, "replaying a graph");
  pretend_counts[kReplays]++;
  for (auto& work : (*reinterpret_cast<Graph*>(executable))->work) work();
  return cudaSuccess;
}

// Kernels

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  pushed_shape = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
  *grid = pushed_shape.grid;
  *block = pushed_shape.block;
  *shared_bytes = pushed_shape.shared_bytes;
  return answer(stream, pushed_shape.stream);
}

cudaError_t __cudaGetKernel(cudaKernel_t* kernel, const void* function) { return answer(kernel, function); }

cudaError_t __cudaLaunchKernel(cudaKernel_t, dim3 grid, dim3, void**, size_t, cudaStream_t stream) {
  return launch(grid, stream);
}

cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3, void**, size_t, cudaStream_t stream) {
  return launch(grid, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* shape, const void*, void**) {
  return launch(shape->gridDim, shape->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 90;
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return answer(blocks, 4);
}

SUCCEEDS(cudaFuncSetAttribute)

// The driver, which Triton uses

CUresult cuDriverGetVersion(int* version) { return driver_answer(version, CUDART_VERSION); }
CUresult cuDeviceGet(CUdevice* index, int) { return driver_answer(index, 0); }
CUresult cuDeviceGetCount(int* count) { return driver_answer(count, 1); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice) { return driver_answer(value, attribute(name)); }
CUresult cuCtxGetCurrent(CUcontext* context) { return driver_answer(context, &opaque); }
CUresult cuCtxGetDevice(CUdevice* index) { return driver_answer(index, 0); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return driver_answer(context, &opaque); }
CUresult cuGetErrorString(CUresult, const char** text) { return driver_answer(text, "refused by the pretend GPU"); }
CUresult cuModuleLoad(CUmodule* module, const char*) { return driver_answer(module, &opaque); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) { return driver_answer(function, &opaque); }

// NVRTC asks for the driver's private functions, in order to use its cache, and does without them.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  return driver_answer(is_active, 1);
}

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  return refuse_in_capture("loading a kernel") ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : driver_answer(module, &opaque);
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute name, CUfunction) {
  if (name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) return driver_answer(value, 1024);
  return driver_answer(value, name == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0);
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr pointer) {
  if (memory_type(reinterpret_cast<void*>(pointer)) == cudaMemoryTypeUnregistered) return CUDA_ERROR_INVALID_VALUE;
  return driver_answer(static_cast<CUdeviceptr*>(value), pointer);
}

CUresult cuLaunchKernel(CUfunction, unsigned x, unsigned y, unsigned z, unsigned, unsigned, unsigned, unsigned,
                        CUstream stream, void**, void**) {
  return CUresult(launch({x, y, z}, stream));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* shape, CUfunction, void**, void**) {
  count(shape->hStream, kTritonKernels);
  return CUDA_SUCCESS;
}

SUCCEEDS(cuInit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuOccupancyMaxActiveBlocksPerMultiprocessor)
SUCCEEDS(cuPointerGetAttributes)

// cuBLAS

int cublasCreate_v2(void** handle) {
  *handle = new char;
  return refuse_in_capture("creating a cuBLAS handle") != cudaSuccess;
}

int cublasGetMathMode(void*, int* mode) { return answer(mode, 0); }
int cublasGetPointerMode_v2(void*, int* mode) { return answer(mode, 0); }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  return answer(found, 1);
}

SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSetSmCountTarget)
SUCCEEDS(cublasLtMatmul)
SUCCEEDS(cublasGemmEx)
SUCCEEDS(cublasGemmStridedBatchedEx)
SUCCEEDS(cublasDotEx)
SUCCEEDS(cublasSgemmEx)
SUCCEEDS(cublasSgemm_v2)
SUCCEEDS(cublasDgemm_v2)
SUCCEEDS(cublasSgemmStridedBatched)
SUCCEEDS(cublasDgemmStridedBatched)
SUCCEEDS(cublasSgemv_v2)
SUCCEEDS(cublasDgemv_v2)
SUCCEEDS(cublasSdot_v2)
SUCCEEDS(cublasDdot_v2)

}  // extern "C"
