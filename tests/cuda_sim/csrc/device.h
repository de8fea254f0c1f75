// The devices as torch's core sees them: memory, the current device and stream, and random generators.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/Storage.h>
#include <c10/core/impl/COW.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <mutex>
#include <set>
#include <unordered_map>

namespace cuda_sim {

using c10::Device;
using c10::DeviceIndex;
using c10::Storage;
using c10::Stream;

constexpr DeviceIndex kDevices = 2;

inline thread_local DeviceIndex current_device = 0;
inline std::atomic<int64_t> launch_count;
inline std::atomic<int> sync_debug_mode;  // as in torch.cuda.set_sync_debug_mode
inline std::atomic<bool> capturing, assert_triggered;

inline Device cuda(DeviceIndex index) {
  TORCH_CHECK(index < kDevices, "CUDA error: invalid device ordinal");
  return {c10::kCUDA, index < 0 ? current_device : index};
}

inline void check_context() { TORCH_CHECK(!assert_triggered, "CUDA error: device-side assert triggered"); }

inline void wait_for_device(const std::string& cause) {
  check_context();
  TORCH_CHECK(!capturing, "CUDA error: operation not permitted when stream is capturing (", cause, ")");
}

// The waits that torch reports in its sync debug mode: those for a stream, but not for an event or a whole device.
inline void host_sync(const std::string& cause) {
  wait_for_device(cause);
  TORCH_CHECK(sync_debug_mode != 2, "called a synchronizing CUDA operation (", cause, ")");
  if (sync_debug_mode == 1) TORCH_WARN("called a synchronizing CUDA operation (", cause, ")");
}

// ---- Memory ----

struct Usage {
  std::mutex mutex;
  int64_t live = 0, peak = 0, limit = INT64_MAX;

  void add(int64_t bytes) {
    std::lock_guard lock(mutex);
    TORCH_CHECK_WITH(OutOfMemoryError, bytes <= 0 || live + bytes <= limit, "CUDA out of memory. Tried to allocate ",
                     bytes, " bytes.");
    live += bytes;
    peak = std::max(peak, live);
  }
};
inline Usage usage[kDevices];

// Device memory is a CPU storage under another name. CPU kernels are handed that storage, so their own
// checks for overlap and their resizing of outputs work unchanged.
struct Block {
  Storage host;
  DeviceIndex device;
  int64_t counted_bytes;

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    usage[block->device].add(-block->counted_bytes);
  }
};

// torch marks memory as copy-on-write only if its pointer is its own context, as those of CUDA's allocator are.
struct BlocksByAddress {
  static inline std::mutex mutex;
  static inline auto& blocks = *new std::unordered_map<const void*, Block*>;

  static bool add(const void* data, Block* block) {
    std::lock_guard lock(mutex);
    return data && blocks.emplace(data, block).second;
  }
  static Block* find(const void* data) {
    std::lock_guard lock(mutex);
    return blocks.at(data);
  }
  static void release(void* data) {
    std::unique_lock lock(mutex);
    Block* block = blocks.extract(data).mapped();
    lock.unlock();
    Block::release(block);
  }
};

inline c10::DataPtr device_pointer(const Storage& host, Device device, bool counted = true) {
  constexpr int64_t kGranule = 512;  // as in torch's caching allocator
  const int64_t bytes = counted ? (host.nbytes() + kGranule - 1) / kGranule * kGranule : 0;
  usage[device.index()].add(bytes);
  void* data = host.mutable_data();
  auto* block = new Block{host, device.index(), bytes};
  if (BlocksByAddress::add(data, block)) return {data, data, BlocksByAddress::release, device};
  return {data, block, Block::release, device};
}

inline Storage host_storage(const Storage& storage) {
  if (auto* block = storage.data_ptr().cast_context<Block>(Block::release)) return block->host;
  if (storage.data_ptr().get_deleter() == BlocksByAddress::release || c10::impl::cow::is_cow_data_ptr(storage.data_ptr()))
    return BlocksByAddress::find(storage.data())->host;
  // Memory that came in through DLPack or from_blob has no block.
  return Storage({}, storage.nbytes(), c10::DataPtr(storage.mutable_data(), c10::kCPU));
}

struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    return device_pointer(Storage({}, bytes, c10::GetCPUAllocator(), /*resizable=*/true), cuda(-1));
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};
inline DeviceAllocator device_allocator;

inline Storage device_storage(const Storage& host, Device device, bool counted = true) {
  return Storage({}, host.nbytes(), device_pointer(host, device, counted), &device_allocator, /*resizable=*/true);
}

struct PinnedAllocator final : c10::Allocator {
  static inline std::mutex mutex;
  static inline std::set<const void*> pinned;

  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::GetCPUAllocator()->raw_allocate(bytes);
    std::lock_guard lock(mutex);
    if (data) pinned.insert(data);
    return {data, data, release, c10::kCPU};
  }
  static void release(void* data) {
    std::lock_guard lock(mutex);
    pinned.erase(data);
    c10::GetCPUAllocator()->raw_deallocate(data);
  }
  static bool owns(const void* data) {
    std::lock_guard lock(mutex);
    return pinned.contains(data);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};
inline PinnedAllocator pinned_allocator;

// ---- Random numbers ----

struct DeviceGenerator final : c10::GeneratorImpl {
  at::Generator host;

  explicit DeviceGenerator(Device device, at::Generator host = at::detail::createCPUGenerator())
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::CUDA)), host(std::move(host)) {}

  c10::GeneratorImpl& inner() const { return *host.unsafeGetGeneratorImpl(); }
  void set_current_seed(uint64_t seed) override { inner().set_current_seed(seed); }
  uint64_t current_seed() const override { return inner().current_seed(); }
  uint64_t seed() override { return inner().seed(); }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  void set_state(const c10::TensorImpl& state) override { inner().set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return inner().get_state(); }
  DeviceGenerator* clone_impl() const override { return new DeviceGenerator(device(), host.clone()); }
};

inline const at::Generator& default_generator(DeviceIndex index) {
  static const auto* generators = [] {
    auto* made = new std::vector<at::Generator>;  // never freed: Python holds them until it exits
    for (DeviceIndex i = 0; i < kDevices; ++i) made->push_back(at::make_generator<DeviceGenerator>(cuda(i)));
    return made;
  }();
  return (*generators)[cuda(index).index()];
}

// ---- Devices and streams ----

// Every op finishes before it returns, so a stream is only a name and an event has always happened.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  static inline thread_local c10::StreamId current_stream[kDevices] = {};
  static inline std::atomic<c10::StreamId> streams_made;

  static Stream stream(Device device, c10::StreamId id) { return Stream(Stream::UNSAFE, cuda(device.index()), id); }

  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return cuda(-1); }
  void setDevice(Device device) const override { current_device = cuda(device.index()).index(); }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = device.index(); }
  Device exchangeDevice(Device device) const override {
    return cuda(std::exchange(current_device, cuda(device.index()).index()));
  }

  Stream getStream(Device device) const override {
    return stream(device, current_stream[cuda(device.index()).index()]);
  }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getNewStream(Device device, int) const override { return stream(device, ++streams_made); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(current_stream[next.device_index()], next.id()));
  }
  bool queryStream(const Stream&) const override { return true; }
  // No `override`, since torch 2.10 lacks it.
  bool isStreamCapturing(const Stream&) const { return capturing; }

  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }

  void synchronizeStream(const Stream&) const override { host_sync("synchronize"); }
  void synchronizeEvent(void*) const override { wait_for_device("synchronize"); }
  void synchronizeDevice(DeviceIndex) const override { wait_for_device("synchronize"); }
};

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return kDevices; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex current_device() const override { return cuda_sim::current_device; }
  DeviceIndex getCurrentDevice() const override { return cuda_sim::current_device; }
  void deviceSynchronize(DeviceIndex) const override { wait_for_device("synchronize"); }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::owns(data); }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override { return default_generator(index); }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<DeviceGenerator>(cuda(index));
  }
};

inline void install_devices() {
  c10::SetAllocator(c10::kCUDA, &device_allocator);
  c10::impl::registerDeviceGuard(c10::kCUDA, new Guard);
  // torch picks its hooks once, maybe while it is being imported. They have no state, so ours fit in their place.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
}

}  // namespace cuda_sim
