// Kernels over lists of tensors. A block takes one chunk of one row. The rows travel in the kernel's
// arguments, so a launch needs no copy to the device and can be captured in a CUDA graph.
#include "../common/fingerprint.h"
#include "../common/list_ops.h"
#include "device.cuh"

namespace apex {
namespace {

constexpr int kThreads = 256;
constexpr int kChunk = 8192;
constexpr int kArgumentBytes = 4096;
constexpr int64_t kMaxBlocks = INT32_MAX;

template <int Slots>
struct Table {
  static constexpr int kCapacity = (kArgumentBytes - sizeof(ListArgs) - 64) / (Slots * 9 + 12);

  void* data[kCapacity][Slots];
  int64_t size[kCapacity];
  int64_t first_row;
  int32_t first_block[kCapacity + 1];
  int32_t rows;
  Dtype dtype[kCapacity][Slots];

  __device__ __forceinline__ Array array(int row, int slot) const { return {data[row][slot], dtype[row][slot]}; }

  __device__ __forceinline__ int row_of_block() const {
    int low = 0, high = rows;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      if (first_block[middle] <= static_cast<int>(blockIdx.x)) low = middle;
      else high = middle;
    }
    return low;
  }

  __device__ __forceinline__ int64_t chunk_begin(int row) const {
    return (static_cast<int64_t>(blockIdx.x) - first_block[row]) * kChunk;
  }
};

// Calls `run(table, blocks)` for as many tables as the rows fill.
template <int Slots, class Run>
void for_each_table(const std::vector<Row>& rows, Run run) {
  static_assert(sizeof(Table<Slots>) + sizeof(ListArgs) + sizeof(void*) <= kArgumentBytes);
  for (size_t next = 0; next < rows.size();) {
    Table<Slots> table{};
    table.first_row = next;
    int64_t blocks = 0;
    for (; next < rows.size() && table.rows < table.kCapacity; ++next) {
      const int64_t chunks = ceil_div(rows[next].size, kChunk);
      if (chunks > kMaxBlocks) throw std::runtime_error("apex: a tensor has more than 2^44 elements");
      if (blocks + chunks > kMaxBlocks) break;
      for (int s = 0; s < Slots; ++s) {
        table.data[table.rows][s] = rows[next].slots[s].data;
        table.dtype[table.rows][s] = rows[next].slots[s].dtype;
      }
      table.size[table.rows++] = rows[next].size;
      table.first_block[table.rows] = static_cast<int32_t>(blocks += chunks);
    }
    run(table, static_cast<unsigned>(blocks));
  }
}

// Returns whether there was an edit.
__device__ __forceinline__ bool edit_weights(Pack& weights, uint4 copy_bits, Dtype copy_dtype) {
  const Pack copies = widen(copy_bits, copy_dtype), expected = rounded(weights, copy_dtype);
  bool differs = false;
#pragma unroll
  for (int e = 0; e < kPack; ++e) {
    differs |= expected.at[e] != copies.at[e];
    weights.at[e] = edited(weights.at[e], expected.at[e], copies.at[e]);
  }
  return differs;
}

// `kPacks` packs for each thread of the block, starting at `begin`.
template <bool kWhole, int kPacks, class Op>
__device__ __forceinline__ void run_tile(const Op& op, const Array (&arrays)[Op::kSlots], bool take_edits,
                                         int64_t begin, int64_t end, Tally<float>& tally) {
  const auto index = [&](int k) { return begin + (k * kThreads + threadIdx.x) * kPack; };
  const auto count = [&](int k) { return kWhole ? kPack : pack_count(index(k), end); };
  uint4 bits[kPacks][Op::kReads], copy_bits[kPacks];
  if constexpr (Op::kCopy >= 0) {
    take_edits &= arrays[Op::kCopy].present();
#pragma unroll
    for (int k = 0; k < kPacks; ++k)
      copy_bits[k] = fetch<kWhole>(arrays[Op::kCopy], index(k), take_edits ? count(k) : 0);
  }
#pragma unroll
  for (int s = 0; s < Op::kReads; ++s)
#pragma unroll
    for (int k = 0; k < kPacks; ++k) bits[k][s] = fetch<kWhole>(arrays[s], index(k), count(k));

#pragma unroll
  for (int k = 0; k < kPacks; ++k) {
    Pack packs[Op::kSlots] = {};
#pragma unroll
    for (int s = 0; s < Op::kReads; ++s) packs[s] = widen(bits[k][s], arrays[s].dtype);
    if constexpr (Op::kCopy >= 0) {
      const bool changed = take_edits && edit_weights(packs[Op::kWeight], copy_bits[k], arrays[Op::kCopy].dtype);
      if (Op::kStoresOnlyEdits && !changed) continue;
    }
#pragma unroll
    for (int e = 0; e < kPack; ++e) {
      float slot[Op::kSlots];
#pragma unroll
      for (int s = 0; s < Op::kSlots; ++s) slot[s] = packs[s].at[e];
      if (e < count(k)) op(slot, tally);
#pragma unroll
      for (int s = 0; s < Op::kSlots; ++s) packs[s].at[e] = slot[s];
    }
#pragma unroll
    for (int s = 0; s < Op::kSlots; ++s)
      if (Op::kWrites >> s & 1) store<kWhole>(arrays[s], index(k), count(k), packs[s]);
  }
}

template <class Op>
__global__ void __launch_bounds__(kThreads, 3)  // three resident blocks cap a thread at 80 registers
    list_kernel(const APEX_GRID_CONSTANT Table<Op::kSlots> table, const APEX_GRID_CONSTANT ListArgs args,
                float* parts) {
  constexpr int kPacks = Op::kReads > 3 ? 1 : Op::kReads > 2 ? 2 : 4;  // at least four loads in flight
  constexpr int kTile = kPacks * kThreads * kPack;
  const int row = table.row_of_block();
  Tally<float> tally;
  if (args.skip.get(table.first_row + row) == 0) {
    const Op op = op_for_row<Op>(args, table.first_row + row);
    Array arrays[Op::kSlots];
    bool aligned = true;
#pragma unroll
    for (int s = 0; s < Op::kSlots; ++s) {
      arrays[s] = table.array(row, s);
      aligned &= is_aligned(arrays[s]);
    }
    int64_t index = table.chunk_begin(row);
    const int64_t end = smaller(index + kChunk, table.size[row]);
#pragma unroll 1
    for (; aligned && index + kTile <= end; index += kTile)
      run_tile<true, kPacks>(op, arrays, args.take_edits, index, end, tally);
#pragma unroll 1
    for (; index < end; index += kThreads * kPack) run_tile<false, 1>(op, arrays, args.take_edits, index, end, tally);
  }
  if (tally.probe != 0 && args.flag) *args.flag = 1;  // racing threads all write the same value
  if constexpr (Op::kNorms > 0) {
    float norms[Op::kNorms];
    for (int k = 0; k < Op::kNorms; ++k) norms[k] = tally.norm[k];
    reduce_along_x<Op>(norms);
    for (int k = 0; k < Op::kNorms; ++k)
      if (threadIdx.x == 0) parts[static_cast<int64_t>(blockIdx.x) * Op::kNorms + k] = norms[k];
  }
}

// A block for each row combines its chunks in a fixed order. Atomics would differ from run to run.
template <class Op>
__global__ void __launch_bounds__(kThreads)
    finish_norms_kernel(const APEX_GRID_CONSTANT Table<Op::kSlots> table, const APEX_GRID_CONSTANT ListArgs args,
                        const float* parts) {
  const int row = blockIdx.x;
  double norms[Op::kNorms] = {};
  for (int64_t block = int64_t{table.first_block[row]} + threadIdx.x; block < table.first_block[row + 1];
       block += blockDim.x)
    for (int k = 0; k < Op::kNorms; ++k)
      norms[k] = Op::template combine<double>(norms[k], parts[block * Op::kNorms + k]);
  reduce_along_x<Op>(norms);
  for (int k = 0; k < Op::kNorms; ++k)
    if (threadIdx.x == 0) args.norms[k * args.row_count + table.first_row + row] = Op::finish(norms[k]);
}

template <bool kWhole, int kPacks>
__device__ __forceinline__ unsigned long long hash_tile(Array array, int64_t begin, int64_t end) {
  const auto index = [&](int k) { return begin + (k * kThreads + threadIdx.x) * kPack; };
  const auto count = [&](int k) { return kWhole ? kPack : pack_count(index(k), end); };
  uint4 bits[kPacks];
#pragma unroll
  for (int k = 0; k < kPacks; ++k) bits[k] = fetch<kWhole>(array, index(k), count(k));
  unsigned long long sum = 0;
#pragma unroll
  for (int k = 0; k < kPacks; ++k) {
    if (count(k) > 0) sum += hash_word(bits[k].x, index(k) >> 1);
    if (count(k) > 2) sum += hash_word(bits[k].y, (index(k) >> 1) + 1);
  }
  return sum;
}

__global__ void __launch_bounds__(kThreads)
    fingerprint_kernel(const APEX_GRID_CONSTANT Table<1> table, uint64_t* hashes) {
  const int row = table.row_of_block();
  const Array array{table.data[row][0], Dtype::kHalf};  // only the width matters
  int64_t index = table.chunk_begin(row);
  const int64_t end = smaller(index + kChunk, table.size[row]);
  unsigned long long sum[1] = {};
  if (is_aligned(array) && index + kChunk == end)
    sum[0] = hash_tile<true, kChunk / (kThreads * kPack)>(array, index, end);
  else
    for (; index < end; index += kThreads * kPack) sum[0] += hash_tile<false, 1>(array, index, end);
  reduce_along_x(sum);
  if (threadIdx.x == 0) atomicAdd(reinterpret_cast<unsigned long long*>(hashes + table.first_row + row), sum[0]);
}

template <class Op>
void run_rows(const Context& context, const std::vector<Row>& rows, const ListArgs& args) {
  for_each_table<Op::kSlots>(rows, [&](const Table<Op::kSlots>& table, unsigned blocks) {
    float* parts = Op::kNorms > 0 ? context.scratch(int64_t{blocks} * Op::kNorms) : nullptr;
    if (blocks > 0) launch(context, list_kernel<Op>, blocks, kThreads, table, args, parts);
    if constexpr (Op::kNorms > 0) launch(context, finish_norms_kernel<Op>, table.rows, kThreads, table, args, parts);
  });
}

}  // namespace

std::string describe() {
  return "native, CUDA " + std::to_string(CUDART_VERSION / 1000) + "." + std::to_string(CUDART_VERSION % 1000 / 10);
}

void apply_list_op(const Context& context, const std::string& name, const std::vector<Row>& rows,
                   const ListArgs& args) {
  visit_op(name, [&](auto op) { run_rows<decltype(op)>(context, rows, args); });
}

void fingerprint(const Context& context, const std::vector<Row>& rows, uint64_t* hashes) {
  check_cuda(cudaMemsetAsync(hashes, 0, rows.size() * sizeof(uint64_t), static_cast<cudaStream_t>(context.stream)));
  for_each_table<1>(rows, [&](const Table<1>& table, unsigned blocks) {
    if (blocks > 0) launch(context, fingerprint_kernel, blocks, kThreads, table, hashes);
  });
}

}  // namespace apex
