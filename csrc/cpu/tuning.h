// The tile sizes that the CPU kernels share, and the amounts of work that are worth a thread.
#pragma once

#include "cpu/simd.h"

namespace ff {

// The register tile of a matrix product: 12 accumulators of 16 registers, or 24 of 32.
constexpr int kMicroRows = 6;
#if FF_LANES == 16 || defined(__aarch64__)
constexpr int kMicroVectors = 4;
#else
constexpr int kMicroVectors = 2;
#endif
// Without a dot product of int8, the steps between need registers too.
constexpr int kQuadRows = kMicroVectors == 2 ? 4 : kMicroRows;
// Rows that meet four others in a tile of dot products.
constexpr int kDotRows = kMicroVectors;

// A tile of scores is kQueryTile x kKeyBlock. A low tile wastes little beside a causal diagonal.
constexpr int kQueryTile = 48;
constexpr int kKeyBlock = 128;
// Query tiles that share one packing of each key block.
constexpr int kChunkTiles = 22;
// Keys per cell of a mask's summary.
constexpr int kCellKeys = 16;
// Up to this many query rows, dot products beat transposing the keys.
constexpr int kFewRows = 8;
// They then read this many keys at a time, and prefetch as many.
constexpr int kStreamedKeys = 32;
// Up to this many, the forward pass mostly waits for the keys and values to arrive.
constexpr int kMemoryBoundRows = 24;
// Bytes prefetched for each vector of the right factor that a register tile reads: about what
// memory delivers in that time.
constexpr int kPrefetchBytesPerStep = 12;

// A linear layer's output is cut into blocks of at most this size. A block's part of the weight is
// packed kLinearDepth deep, to stay in L2, and meets kLinearStrip rows at a time.
constexpr int kLinearRows = 1024, kLinearColumns = 512, kLinearDepth = 128, kLinearStrip = 96;

// Up to this many rows, it is cheaper to pack them than the weight. They then meet a strip of the
// weight at a time, to this depth.
constexpr int kTurnedRows = 128, kTurnedStrip = 48, kTurnedDepth = 256;

// Below these amounts of work, waking other threads costs more than it saves.
constexpr int64_t kParallelMultiplies = 1 << 16;
constexpr int64_t kLinearThreadMultiplies = 1 << 18;
constexpr int64_t kParallelElements = 1 << 13;
constexpr int64_t kPackedThreadMultiplies = 1 << 18;
// With a packed weight: the lanes in a block of x, and the rows a thread from which threads share
// out the rows and not the weight.
constexpr int kPackedBlockLanes = 1 << 16, kPackedThreadRows = 48;
// The longest block table of one-token pages whose keys are read where they lie.
constexpr int kMostTokenPages = 1024;
// A plain norm does little to each element, and as much for each row as for kNormRowCost of them.
constexpr int64_t kParallelNormElements = 40000, kNormRowCost = 80;
// Floats in a batch of softmax or norm rows, which stays in L1 between passes.
constexpr int kRowBatchFloats = 1024;

}  // namespace ff
