// Kernels over lists of tensors. A block takes one chunk of one row. The rows travel in the kernel's
// arguments, so a launch needs no copy to the device and can be captured in a CUDA graph.
#include "../common/list_ops.h"
#include "packs.cuh"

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
template <class P>
__device__ __forceinline__ bool edit_weights(typename P::Pack& weights, typename P::Bits copy_bits, Dtype copy_dtype) {
  const auto copies = P::widen(copy_bits, copy_dtype), expected = P::rounded(weights, copy_dtype);
  bool differs = false;
#pragma unroll
  for (int e = 0; e < P::kSize; ++e) {
    differs |= expected.at[e] != copies.at[e];
    weights.at[e] = edited(weights.at[e], expected.at[e], copies.at[e]);
  }
  return differs;
}

// A block's share of one row, counted from the start of its chunk.
template <class Op>
struct Chunk {
  Op op;
  Array arrays[Op::kSlots];
  bool take_edits;
  int done, size;

  // Goes on for as long as packs of that kind fit, `kPacks` for each thread at a time.
  template <class P, int kPacks>
  __device__ __forceinline__ void advance(Tally<float>& tally) {
    constexpr int kTile = kPacks * kThreads * P::kSize;
#pragma unroll
    for (int s = 0; s < Op::kSlots; ++s)
      if (P::kWhole && !P::is_aligned(arrays[s])) return;
#pragma unroll 1
    for (; P::kWhole ? done + kTile <= size : done < size; done += kTile) run_tile<P, kPacks>(tally);
  }

  template <class P, int kPacks>
  __device__ __forceinline__ void run_tile(Tally<float>& tally) const {
    const auto index = [&](int k) -> int { return done + (k * kThreads + threadIdx.x) * P::kSize; };
    const auto count = [&](int k) { return P::kWhole ? P::kSize : P::count(index(k), size); };
    typename P::Bits bits[kPacks][Op::kReads];
    [[maybe_unused]] typename P::Bits copy_bits[kPacks];
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
#pragma unroll
      for (int s = 0; s < Op::kReads; ++s) bits[k][s] = P::fetch(arrays[s], index(k), count(k));
      if constexpr (Op::kCopy >= 0) copy_bits[k] = P::fetch(arrays[Op::kCopy], index(k), take_edits ? count(k) : 0);
    }

#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      typename P::Pack packs[Op::kSlots] = {};
#pragma unroll
      for (int s = 0; s < Op::kReads; ++s) packs[s] = P::widen(bits[k][s], arrays[s].dtype);
      if constexpr (Op::kCopy >= 0) {
        const bool changed = take_edits && edit_weights<P>(packs[Op::kWeight], copy_bits[k], arrays[Op::kCopy].dtype);
        if (Op::kStoresOnlyEdits && !changed) continue;
      }
#pragma unroll
      for (int e = 0; e < P::kSize; ++e) {
        float slot[Op::kSlots];
#pragma unroll
        for (int s = 0; s < Op::kSlots; ++s) slot[s] = packs[s].at[e];
        if (e < count(k)) op(slot, tally);
#pragma unroll
        for (int s = 0; s < Op::kSlots; ++s) packs[s].at[e] = slot[s];
      }
#pragma unroll
      for (int s = 0; s < Op::kSlots; ++s)
        if (Op::kWrites >> s & 1) P::store(arrays[s], index(k), count(k), packs[s]);
    }
  }
};

// At least four loads in flight for each thread.
template <class Op>
constexpr int kPacksOf = Op::kReads > 3                     ? 1
                         : Op::kSlots > 2 || Op::kCopy >= 0 ? 2
                                                            : 4;

template <class Op>
__global__ void __launch_bounds__(kThreads, 2)  // two resident blocks leave a thread 128 registers
    list_kernel(const APEX_GRID_CONSTANT Table<Op::kSlots> table, const APEX_GRID_CONSTANT ListArgs args,
                float* parts) {
  const int row = table.row_of_block();
  Tally<float> tally;
  if (args.skip.get(table.first_row + row) == 0) {
    const int64_t begin = table.chunk_begin(row);
    Chunk<Op> chunk{op_for_row<Op>(args, table.first_row + row)};
    chunk.size = static_cast<int>(smaller(kChunk, table.size[row] - begin));
#pragma unroll
    for (int s = 0; s < Op::kSlots; ++s) {
      const Array array = table.array(row, s);
      chunk.arrays[s] = {array.present() ? array.at(begin) : nullptr, array.dtype};
    }
    if constexpr (Op::kCopy >= 0) {
      chunk.take_edits = args.take_edits && chunk.arrays[Op::kCopy].present();
    } else if constexpr (Op::kReads <= 2) {
      if (chunk.arrays[0].dtype != Dtype::kFloat && chunk.arrays[Op::kReads - 1].dtype != Dtype::kFloat)
        chunk.template advance<Packs<8, true>, kPacksOf<Op>>(tally);
    }
    chunk.template advance<Packs<4, true>, kPacksOf<Op>>(tally);
    chunk.template advance<AnyPacks, 1>(tally);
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

template <class Op>
void run_rows(const Context& context, const std::vector<Row>& rows, const ListArgs& args) {
  float* parts = nullptr;
  if constexpr (Op::kNorms > 0) {  // ahead of every launch, so that running out of memory leaves nothing half done
    int64_t chunks = 0;
    for (const Row& row : rows) chunks += ceil_div(row.size, kChunk);
    parts = context.scratch(chunks * Op::kNorms);
  }
  for_each_table<Op::kSlots>(rows, [&](const Table<Op::kSlots>& table, unsigned blocks) {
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

}  // namespace apex
