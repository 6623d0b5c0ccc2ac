// A few tokens times quantized weights, at the speed of reading them, on mma.sync.
//
// The weights are the instruction's 16-row operand and the tokens its 8-column one. A *team* of
// warps, a CTA or half of one, takes a few tiles of 16 rows. Its warps split K, hold a K block of
// the activations in registers while they pass over the tiles, and add their sums through shared
// memory in a fixed order.
#include <algorithm>

#include "cuda/common/group_rows.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/epilogue/row_pair_store.cuh"
#include "cuda/weight_only/k_block_reader.cuh"
#include "cuda/weight_only/token_rotation.cuh"

namespace jaxmma::sm80 {
namespace {

constexpr int kTiles = 4;  // The most that a team takes.
constexpr int kWarpsPerSm = 16;

template <class FormatType, int kTokenGroups, bool kRotatesTokens = false>
struct Config {
  using Format = FormatType;
  static constexpr int kGroups = kTokenGroups;  // Of 8 tokens.
  static constexpr bool kRotates = kRotatesTokens;

  union WarpStorage {
    struct {
      StoredKBlock<Format> weights[kTiles];
      uint4 tokens[8 * kGroups][kBlockK / 8];
    };
    float4 sums[kTiles * kGroups][32];
  };
};

// How the tiles of one weight, or of a gate and its partner, are dealt to its CTAs.
struct Deal {
  uint32_t fewest_tiles;  // In a CTA.
  uint32_t larger_ctas;   // The first ones, which take a tile more.
};

struct Arguments {
  Digest digest;
  BlockNumbers row_blocks;  // One for each CTA that has the same tokens.
  PerPart<Deal> deals;
  int team_warps;
  bool is_usual;  // For the store.
  int rotation;
  uint32_t token_blocks;
  WeightProduct product;
  Groups groups;
  Layer layer;

  Arguments(const WeightProduct& product, const Layer& layer, const Groups& groups, int team_warps)
      : digest{TokensDigest(product), WeightsDigest(layer), ResultsDigest(layer)},
        row_blocks{},
        deals{},
        team_warps(team_warps),
        is_usual(UsualRowPairStore::serves(product, layer)),
        rotation(0),
        token_blocks(1),
        product(product),
        groups(groups),
        layer(layer) {}
};

// Moves a K block of the CTA's tokens through shared memory.
// Lane l gets run l % 4 of token l / 4.
template <int kGroups>
class TokenReader {
  using Stored = uint4[8 * kGroups][kBlockK / 8];

 public:
  __device__ __forceinline__ TokenReader(const TokensDigest& tokens, const WorkTile& work)
      : row_bytes_(tokens.row_bytes), k_(tokens.k), float16_(tokens.float16) {
    const uint32_t token = work.first_token + lane() / 16;
    tokens_ = work.end_token - int(token);
    source_ =
        tokens.data + (int64_t(work.batch) * tokens.rows + token) * row_bytes_ + lane() % 16 * 16;
  }

  // Each instruction copies two whole tokens. Those past the last are skipped: no sum of theirs is
  // stored.
  __device__ __forceinline__ void request(Stored& target, int k_block) const {
    const bool within_k = k_block * kBlockK + lane() % 16 * 8 < k_;
    const uint8_t* source = source_ + k_block * (2 * kBlockK);
#pragma unroll
    for (int token = 0; token < 8 * kGroups; token += 2, source += 2 * row_bytes_) {
      if (token < tokens_)
        ptx::cp_async<16, ptx::Cache::kL1>(&target[token][0] + place(lane() / 16, lane() % 16),
                                           source, within_k);
    }
  }

  // Each lane turns what it has copied itself, which must have landed.
  __device__ __forceinline__ void rotate(Stored& stored, const TokenRotation& rotation) const {
    const int count = __shfl_sync(kWholeWarp, tokens_, 0);
    uint4* own = &stored[0][0] + place(lane() / 16, lane() % 16);
#pragma unroll
    for (int token = 0; token < 8 * kGroups; token += 2) {
      if (token > 0 && token >= count) break;
      own[16 * token] = rotation(own[16 * token]);
    }
  }

  __device__ __forceinline__ void take(const Stored& source,
                                       uint2 (&operands)[kGroups][kBlockK / 16]) const {
    uint4 vectors[4 * kGroups];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i)
      vectors[i] = (&source[i / 4 * 8][0])[place(lane() / 4, lane() % 4 * 4 + i % 4)];
    if (__builtin_expect(float16_, false)) {
#pragma unroll
      for (uint4& vector : vectors) {
        float values[8];
        unpack_vector<float16>(vector, values);
        vector = pack_vector<bfloat16>(values);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) {
      const uint4 v = vectors[i];
      operands[i / 4][i % 4 * 2] = {__byte_perm(v.x, v.z, 0x5410), __byte_perm(v.x, v.z, 0x7632)};
      operands[i / 4][i % 4 * 2 + 1] = {__byte_perm(v.y, v.w, 0x5410),
                                        __byte_perm(v.y, v.w, 0x7632)};
    }
  }

 private:
  __device__ static uint32_t lane() { return threadIdx.x % 32; }

  // The swizzle spreads two tokens' runs over all banks.
  __device__ static uint32_t place(uint32_t token, uint32_t vector) {
    return token * 16 + (vector ^ vector / 8 ^ token % 2 * 2);
  }

  const uint32_t row_bytes_, k_;
  const bool float16_;
  const uint8_t* source_;
  int tokens_;
};

// Each K block's sums are added in float32, which is also where float32 scales apply.
template <class Format, int kGroups>
__device__ __forceinline__ void multiply_k_block(const Run<Format> (&runs)[2],
                                                 const uint2 (&tokens)[kGroups][kBlockK / 16],
                                                 float (&total)[kGroups][4]) {
  const KBlockDecoder<Format, false> decoder(runs);
  float partial[kGroups][4] = {};
  auto multiply = [&](bool large_scales) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const ptx::RegisterTile weights = decoder.decode(half, large_scales);
#pragma unroll
      for (int i = 0; i < 4 * kGroups; ++i) {
        ptx::mma_bf16(partial[i % kGroups], weights.slice(i / kGroups),
                      tokens[i % kGroups][4 * half + i / kGroups]);
      }
    }
  };
  // With no branch inside, decoding fills the waits between dependent instructions.
  __builtin_expect(decoder.has_large_scales(), false) ? multiply(true) : multiply(false);
#pragma unroll
  for (int i = 0; i < 4 * kGroups; ++i) {
    const float scale = Format::kScale == ScaleType::kFloat32 ? from_bits(runs[i % 4 / 2].scale)
                                                              : Format::kSumFactor;
    total[i / 4][i % 4] += scale * partial[i / 4][i % 4];
  }
}

// A warp's team and its tiles.
struct Team {
  int warps;
  int first_warp;  // In the CTA.
  int rank;
  int tiles;
  int part;  // Of the layer.
  uint32_t first_row;

  __device__ Team(const Arguments& arguments, const WorkTile& work) : warps(arguments.team_warps) {
    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
    const BlockNumbers::Place cta = arguments.row_blocks.find(work.row_block);
    const Deal deal = arguments.deals[part = cta.part];
    const int cta_tiles = deal.fewest_tiles + (cta.block < deal.larger_ctas);
    const int first_team_tiles = 32 * warps == blockDim.x ? cta_tiles : (cta_tiles + 1) / 2;
    const bool second = warp >= warps;
    first_warp = second * warps;
    rank = warp - first_warp;
    tiles = second ? cta_tiles - first_team_tiles : first_team_tiles;
    first_row = kWarpRows * (cta.block * deal.fewest_tiles + min(cta.block, deal.larger_ctas) +
                             second * first_team_tiles);
  }
};

// A *piece* is one tile's sums for eight tokens. A warp takes one before the barrier behind the
// other warps' sums, so that what its epilogue loads is there by then.
template <class C, class MakeStore>
__device__ __forceinline__ void add_and_store(MakeStore make_store, const WorkTile& work,
                                              const Team& team,
                                              const typename C::WarpStorage* shared) {
  const int lane = threadIdx.x % 32, pieces = team.tiles * C::kGroups;
  if (team.rank >= pieces) return __barrier_sync(0);
#pragma unroll 1
  for (int piece = team.rank; piece < pieces; piece += team.warps) {
    const auto store = make_store(team.first_row + piece / C::kGroups * kWarpRows + lane / 4 * 2,
                                  work.first_token + piece % C::kGroups * 8 + lane % 4 * 2);
    if (piece == team.rank) __barrier_sync(0);
    float4 sum = {};
#pragma unroll 8
    for (int warp = 0; warp < team.warps; ++warp) {
      const float4 term = shared[warp].sums[piece][lane];
      sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
    }
    store.store(0, sum.x, sum.z);
    store.store(1, sum.y, sum.w);
  }
}

template <class C>
__device__ __forceinline__ void multiply_work_tile(const Arguments& arguments,
                                                   const WorkTile& work) {
  using Format = typename C::Format;
  const Digest& digest = arguments.digest;
  const Team team(arguments, work);
  auto* shared = &shared_storage<typename C::WarpStorage>() + team.first_warp;

  // Each tile has its own buffer, which is refilled with the warp's next K block as soon as it is
  // read.
  auto& own = shared[team.rank];
  KBlockReader<Format> weights(digest.weights, team.part, work.group, team.first_row, team.tiles,
                               work.first_k_block + team.rank);
  const TokenReader<C::kGroups> tokens(digest.tokens, work);
  const TokenRotation rotation(arguments.rotation);
  auto request_weights = [&](int tile) {
    if (weights.k_block() < work.end_k_block) weights.request(own.weights[tile], tile);
  };
  auto request_tokens = [&] {
    if (weights.k_block() < work.end_k_block) tokens.request(own.tokens, weights.k_block());
  };
  auto request = [&](int tile) {
    if (weights.k_block() >= work.end_k_block) return;
    weights.request(own.weights[tile], tile);
    if (tile == 0) tokens.request(own.tokens, weights.k_block());
  };
  grid_dependency_wait();
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    if (tile < team.tiles) request(tile);
    ptx::cp_async_commit_group();
  }

  float total[kTiles][C::kGroups][4] = {};
#pragma unroll 1
  while (weights.k_block() < work.end_k_block) {
    const int k_block = weights.k_block();
    weights.advance(team.warps);
    uint2 operands[C::kGroups][kBlockK / 16];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if (tile > 0 && tile >= team.tiles) {
        ptx::cp_async_commit_group();
        continue;
      }
      Run<Format> runs[2];
      ptx::cp_async_wait_group<kTiles - 1>();
      weights.take(own.weights[tile], k_block, runs);
      if (C::kRotates && tile == 0) {
        request_weights(tile);
        tokens.rotate(own.tokens, rotation);
        tokens.take(own.tokens, operands);
        __syncwarp();
        request_tokens();
      } else {
        if (tile == 0) tokens.take(own.tokens, operands);
        request(tile);
      }
      ptx::cp_async_commit_group();
      multiply_k_block(runs, operands, total[tile]);
    }
  }

  __syncwarp();
#pragma unroll
  for (int i = 0; i < kTiles * C::kGroups; ++i) {
    const float* sums = total[i / C::kGroups][i % C::kGroups];
    own.sums[i][threadIdx.x % 32] = {sums[0], sums[1], sums[2], sums[3]};
  }
  auto usual = [&](uint32_t row, uint32_t token) {
    return UsualRowPairStore(digest, team.part, work, row, token);
  };
  auto general = [&](uint32_t row, uint32_t token) {
    return RowPairStore(arguments.product, arguments.layer, team.part, work, row, token);
  };
  if (__builtin_expect(arguments.is_usual, true))
    return add_and_store<C>(usual, work, team, shared);
  add_and_store<C>(general, work, team, shared);
}

template <class C>
__global__ void __launch_bounds__(32 * kWarpsPerSm, 1)
    weight_only_kernel(const __grid_constant__ Arguments arguments) {
  multiply_work_tile<C>(arguments, WorkTile::dense(arguments.product, arguments.digest.tokens,
                                                   arguments.row_blocks.count(),
                                                   arguments.token_blocks, 8 * C::kGroups));
}

// The table's launch would be a large part of a product of very few rows.
JAXMMA_INLINE bool needs_table(const Groups& groups) {
  return groups.rows > kFewTokens || groups.count > 256;
}

// Each CTA takes the loop that suits the tokens in its M tile.
template <class Format>
__global__ void __launch_bounds__(32 * kWarpsPerSm, 1)
    grouped_weight_only_kernel(const __grid_constant__ Arguments arguments) {
  grid_dependency_wait();
  auto m_tile = [&](uint32_t index) {
    const Groups& groups = arguments.groups;
    return needs_table(groups) ? groups.m_tiles[index]
                               : find_m_tile(groups, arguments.layer.parts[0].out, index);
  };
  const WorkTile work =
      WorkTile::grouped(arguments.product, arguments.row_blocks.count(), m_tile, blockIdx.x);
  const int tokens = work.end_token - int(work.first_token);
  if (tokens > 8) {
    multiply_work_tile<Config<Format, 2>>(arguments, work);
  } else if (tokens > 0) {
    multiply_work_tile<Config<Format, 1>>(arguments, work);
  }
}

int64_t tiles_of(const Layer& layer, int part) {
  return ceil_div(layer.parts[part].rhs.rows, kWarpRows >> layer.gated());
}

// Deals the tiles to about so many CTAs, none of which takes more than `most` or two weights.
void deal_tiles(Arguments& arguments, int64_t ctas, int most) {
  const Layer& layer = arguments.layer;
  auto numbers = [&](int each) {
    return BlockNumbers(layer, [&](int part) { return ceil_div(tiles_of(layer, part), each); });
  };
  int each = 1;
  while (each < most && numbers(each).count() > ctas) ++each;
  const int64_t spare = std::max<int64_t>(ctas - numbers(each).count(), 0);
  arguments.row_blocks = BlockNumbers(layer, [&](int part) {
    const int64_t tiles = tiles_of(layer, part);
    const int64_t own = std::min(ceil_div(tiles, each) + (part == 0 ? spare : 0), tiles);
    arguments.deals.values[part] = {uint32_t(tiles / own), uint32_t(tiles % own)};
    return own;
  });
}

// Where a few M tiles make only a wave or two of teams, smaller teams may fill them better.
int tiles_for_a_team(const Layer& layer, int64_t m_tiles, int slots) {
  auto time = [&](int each) {
    return ceil_div(m_tiles * ceil_div(tiles_of(layer, 0), each), slots) * (each + 1);
  };
  return m_tiles * tiles_of(layer, 0) <= 2 * kTiles * slots && time(kTiles - 1) < time(kTiles)
             ? kTiles - 1
             : kTiles;
}

template <class C>
cudaError_t launch_configured(const WeightProduct& product, const Layer& layer, int rotation,
                              cudaStream_t stream) {
  int sms, shared_limit;
  JAXMMA_TRY(count_sms(&sms));
  JAXMMA_TRY(device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, &shared_limit));
  const int64_t tiles = BlockNumbers::of_rows(layer, kWarpRows).count();
  const int64_t token_blocks = ceil_div(product.activations.rows, 8 * C::kGroups);
  const int64_t copies = product.out.batch * token_blocks;
  const int warp_bytes = sizeof(typename C::WarpStorage), room = shared_limit / warp_bytes;
  const int teams = room >= kWarpsPerSm ? 2 : 1;             // On an SM.
  const int64_t slots = std::max<int64_t>(sms / copies, 1);  // For one copy's CTAs.

  // Several waves of CTAs overlap best with a team in each. One wave is balanced best with one
  // CTA on each SM: of two teams or, where the tiles allow, of one twice the size.
  int warps = std::min(room, kWarpsPerSm / 2), team_warps = warps;
  int64_t row_blocks = ceil_div(tiles, kTiles * teams * slots) * teams * slots;
  if (teams == 2 && row_blocks == teams * slots && copies <= sms) {
    warps = kWarpsPerSm;
    row_blocks = slots;
    if (tiles <= kTiles * slots) team_warps = warps;
  }
  Arguments arguments(product, layer, {}, team_warps);
  arguments.rotation = rotation, arguments.token_blocks = token_blocks;
  deal_tiles(arguments, row_blocks, kTiles * warps / team_warps);
  const Grid grid{arguments.row_blocks.count() * copies, 32 * warps, warps * warp_bytes};
  return launch<weight_only_kernel<C>>(grid, stream, arguments);
}

}  // namespace

cudaError_t launch_weight_only(const WeightProduct& product, const Layer& layer, int rotation,
                               cudaStream_t stream) {
  return with_weight_format(product.weights.encoding, [&](auto format) {
    using Format = decltype(format);
    if (rotation != 0)
      return launch_configured<Config<Format, 1, true>>(product, layer, rotation, stream);
    return product.activations.rows <= 8
               ? launch_configured<Config<Format, 1>>(product, layer, 0, stream)
               : launch_configured<Config<Format, 2>>(product, layer, 0, stream);
  });
}

cudaError_t launch_grouped_weight_only(const WeightProduct& product, const Layer& layer,
                                       const Groups& groups, int warps, cudaStream_t stream) {
  int sms, shared_limit;
  JAXMMA_TRY(count_sms(&sms));
  JAXMMA_TRY(device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, &shared_limit));
  if (needs_table(groups)) JAXMMA_TRY(launch_tile_table(groups, layer.parts[0].out, stream));
  return with_weight_format(product.weights.encoding, [&](auto format) {
    using Format = decltype(format);
    const int warp_bytes = sizeof(typename Config<Format, kFewTokens / 8>::WarpStorage);
    const int team = std::min({warps, kWarpsPerSm, shared_limit / warp_bytes});
    Arguments arguments(product, layer, groups, team);
    const int slots = sms * std::min(kWarpsPerSm, shared_limit / warp_bytes) / team;
    deal_tiles(arguments, 0, tiles_for_a_team(layer, groups.capacity, slots));
    const Grid grid{int64_t(groups.capacity) * arguments.row_blocks.count(), 32 * team,
                    team * warp_bytes};
    return launch<grouped_weight_only_kernel<Format>>(grid, stream, arguments);
  });
}

}  // namespace jaxmma::sm80
