// Checks on the host what the sm_100 handler hands to CUTLASS. check_sm100_arguments.py runs it.
#include <device_launch_parameters.h>

#include <cstdio>
#include <cstring>
#include <set>
#include <string>
#include <vector>

// Device code names these. None of it runs here.
void __syncthreads();
void __syncwarp(unsigned = 0);
template <class T>
T __ldg(const T*);
float __shfl_sync(unsigned, float, int);
namespace cutlass::arch {
int SmId();
}

// Except `WarpSums::row` and `column`, for the thread that is set here.
uint3 current_thread;
#define threadIdx current_thread

#include "cuda/sm100/gemm/grouped_config.cuh"

namespace jaxmma::sm100 {
namespace {

int checks = 0, failures = 0;
std::string subject;

#define CHECK(condition) record(condition, #condition)

void record(bool passed, const char* condition) {
  ++checks;
  if (!passed && ++failures <= 20) std::printf("%s: not %s\n", subject.c_str(), condition);
}

struct Shape {
  int batch, m, n, k;
};

constexpr Shape kShapes[] = {{1, 256, 256, 512},   {3, 512, 1024, 4096},    {1, 1, 1, 1},
                             {2, 259, 131, 301},   {2, 130, 7, 48},         {5, 7, 129, 16},
                             {1, 40, 300, 16384},  {2, 33, 9, 16385},       {2, 4, 64, 65536},
                             {65535, 1, 2, 32},    {1, 3, 65535 * 256, 32}, {1, 1 << 25, 300, 64},
                             {3, 70000, 8, 40000}, {1, 1024, 1025, 112},    {1, 1024, 1023, 128}};

// Nothing here is dereferenced.
template <class T = uint8_t>
T* address(int number) {
  return reinterpret_cast<T*>(uintptr_t(number) << 40);
}

// An operand as a QuantizedArray stores it, or as it is decoded to bfloat16.
Operand stored(Kind kind, Element element, int rows, int k, int number, int block_rows = 1) {
  const bool plain = kind == Kind::kBfloat16;
  const int block = plain ? 8 : block_length(kind), blocks = ceil_div(k, block);
  const int64_t row_bytes = int64_t(blocks) * block * traits(element).bits / 8;
  return {address(number),
          plain ? nullptr : address(number + 1),
          nullptr,
          {element, scale_type(kind), block_rows, block},
          row_bytes,
          rows,
          int(ceil_div(rows, block_rows)),
          blocks,
          1};
}

Problem problem_for(Kind kind, Element lhs, Element rhs, Shape shape, Groups groups = {}) {
  const bool tiled = has_tiled_scales(kind);
  const Product product{stored(kind, lhs, shape.m, shape.k, 1),
                        stored(kind, rhs, shape.n, shape.k, 3, rhs_block_rows(kind)),
                        {address(5), Element::kBfloat16, shape.batch, shape.m, shape.n},
                        shape.k};
  auto workspace = [&](const Operand& operand, int number) {
    return Workspace{is_read_in_place(kind, operand) ? nullptr : address(number),
                     tiled ? address(number + 1) : nullptr};
  };
  Problem problem{product, groups, kind, workspace(product.lhs, 6), workspace(product.rhs, 8)};
  if (partial_matrices(problem)) problem.partial = address<float>(10);
  return problem;
}

// Every index below 300, and the last ones.
std::vector<int> some_of(int size, int step = 1) {
  std::vector<int> indices;
  for (int i = 0; i < size; i += step) {
    if (i >= 300 * step) i = std::max(i, size - 3);
    indices.push_back(i);
  }
  return indices;
}

template <class Layout>
void check_scales(Kind kind, Layout layout, const ScaleTiles& room, int batch, int rows, int k) {
  const ScaleTiles tiles(kind, rows, k);
  CHECK(cute::cosize(layout) == tiles.bytes(batch) && tiles.bytes(batch) <= room.bytes(batch));
  bool same = true;
  for (int matrix : {0, batch - 1}) {
    for (int row : some_of(rows)) {
      for (int i : some_of(k, 15)) {
        same &= layout(row, i, matrix) == tiles.offset(matrix, row, i / block_length(kind));
      }
    }
  }
  CHECK(same);
}

// CUTLASS must find a piece's last element where the operand, or its copy, holds it.
template <class Strides>
void check_elements(Kind kind, const void* data, Strides strides, const Operand& operand,
                    Workspace workspace, int batch, Piece piece, int padded_k) {
  const int bits = element_bits(kind);
  const auto layout = cute::make_layout(cute::make_shape(operand.rows, padded_k, batch), strides);
  const int64_t found = reinterpret_cast<intptr_t>(data) * 8 +
                        layout(operand.rows - 1, piece.k - 1, batch - 1) * bits;
  const int64_t last_row = int64_t(batch) * operand.rows - 1;
  const int64_t row_bytes = workspace.data ? padded_row_bytes(kind, piece.k) : operand.row_bytes;
  const int64_t start = workspace.data ? 0 : piece.start;
  const auto base = reinterpret_cast<intptr_t>(workspace.data ? workspace.data : operand.data);
  CHECK(found == (base + last_row * row_bytes) * 8 + (start + piece.k - 1) * bits);
  CHECK((start + padded_k) * bits <= row_bytes * 8);
  // The driver demands this of a tensor map, and can_implement does not look.
  CHECK(is_aligned(data, cute::get<0>(strides) * bits / 8));
}

// Of a map that had all its bits set. NVIDIA's notes name bit 21 of the second 64-bit word.
template <class Copy>
void check_map(const Copy& copy, bool small) {
  std::vector<uint64_t> words(16), expected(16, ~uint64_t{0});
  std::memcpy(words.data(), copy.get_tma_descriptor(), 128);
  expected[1] -= uint64_t{small} << 21;
  CHECK(words == expected);
}

template <Kind kKind>
void check_maps(const Gemm& gemm) {
  using namespace cute;
  const auto arguments = arguments_for<kKind>(gemm);
  const auto [m, n, k, batch] = arguments.problem_shape;
  const auto& loads = arguments.mainloop;
  auto is_small = [](auto layout, int bits) { return int64_t(cosize(layout)) * bits < 8 << 17; };
  auto wide = [](int64_t rows, int64_t k, int64_t batch) { return make_shape(rows, k, batch); };
  typename Config<kKind>::Mainloop::Params maps;
  std::memset(&maps, 0xFF, sizeof maps);
  CHECK(mend_maps(maps, gemm));
  check_map(maps.tma_load_a,
            is_small(make_layout(wide(m, k, batch), loads.dA), element_bits(kKind)));
  check_map(maps.tma_load_b,
            is_small(make_layout(wide(n, k, batch), loads.dB), element_bits(kKind)));
  check_map(maps.tma_load_sfa, is_small(loads.layout_SFA, 8));
  check_map(maps.tma_load_sfb, is_small(loads.layout_SFB, 8));
  std::memset(&maps.tma_load_sfb, 0, sizeof maps.tma_load_sfb);
  CHECK(!mend_maps(maps, gemm));
}

template <Kind kKind>
void check_piece(const Problem& problem, Piece piece) {
  using Kernel = typename Config<kKind>::Kernel;
  const Product& product = problem.product;
  const auto arguments = arguments_for<kKind>(gemm_for(problem, piece));
  const auto [m, n, k, batch] = arguments.problem_shape;
  CHECK(m == product.out.rows && n == product.out.columns && batch == product.out.batch);
  CHECK(piece.k <= k && k < piece.k + 32);
  CHECK(Kernel::can_implement(arguments));
  CHECK(Kernel::get_workspace_size(arguments) == 0);
  check_maps<kKind>(gemm_for(problem, piece));

  const auto& loads = arguments.mainloop;
  const int longest = piece_at(problem, 0).k;
  check_elements(kKind, loads.ptr_A, loads.dA, product.lhs, problem.lhs, batch, piece, k);
  check_elements(kKind, loads.ptr_B, loads.dB, product.rhs, problem.rhs, batch, piece, k);
  check_scales(kKind, loads.layout_SFA, ScaleTiles(kKind, m, longest), batch, m, piece.k);
  check_scales(kKind, loads.layout_SFB, ScaleTiles(kKind, n, longest), batch, n, piece.k);
  CHECK(static_cast<const void*>(loads.ptr_SFA) == problem.lhs.scales);
  CHECK(static_cast<const void*>(loads.ptr_SFB) == problem.rhs.scales);
  if constexpr (kKind == Kind::kMxfp8) {  // The PTX ISA's codes: 0 is e4m3, and 1 e5m2.
    CHECK(int(loads.runtime_data_type_a) == (product.lhs.encoding.element == Element::kE5M2));
    CHECK(int(loads.runtime_data_type_b) == (product.rhs.encoding.element == Element::kE5M2));
  }

  using Scheduler = typename Kernel::TileScheduler;
  const typename Kernel::TileShape tile;
  const typename Kernel::AtomThrShapeMNK pair;
  const typename Kernel::ClusterShape cluster;
  const auto schedule = Scheduler::to_underlying_arguments(
      arguments.problem_shape, tile, pair, cluster, arguments.hw_info, arguments.scheduler);
  const dim3 grid = Scheduler::get_grid_shape(schedule, arguments.problem_shape, tile, pair,
                                              cluster, arguments.hw_info);
  CHECK(grid.y <= 0xFFFF && grid.z <= 0xFFFF);

  // Without the padding, CUTLASS would refuse.
  auto unpadded = arguments;
  cute::get<2>(unpadded.problem_shape) = piece.k;
  CHECK(Kernel::can_implement(unpadded) == (k == piece.k));
}

// `TileTarget` takes a fragment to be neighbouring columns of one row, or a share of `WarpSums`.
template <class Kernel>
void check_fragments(bool squares = false) {
  using namespace cute;
  using Part = typename Kernel::EpilogueTile;
  using Mainloop = typename Kernel::CollectiveMainloop;
  subject = "the epilogue's fragments";
  const auto shape =
      partition_shape_C(typename Kernel::TiledMma{}, take<0, 2>(typename Kernel::TileShape{}));
  const auto sums = Mainloop::TiledMma::make_fragment_C(shape)(make_coord(_, _), _0{}, _0{});
  const auto copy = make_tmem_copy(typename Kernel::CollectiveEpilogue::CopyOpT2R{},
                                   flat_divide(sums, Part{})(_, _, _0{}, _0{}));
  const typename Kernel::CtaShape_MNK tile;
  const int threads = Kernel::NumEpilogueThreads, count = size(Part{}) / threads;
  std::vector<int> visits(size<0>(tile) * size<1>(tile));
  for (int thread = 0; thread < threads; ++thread) {
    const auto coordinates = thread_coordinates(tile, Part{}, copy, thread);
    for (int i = 0; i < size(coordinates); ++i) {
      const auto first = coordinates(i / count * count), here = coordinates(i);
      const int row = get<0>(here), column = get<1>(here);
      if (squares) {
        const auto corner = thread_coordinates(tile, Part{}, copy, thread / 32 * 32)(i - i % count);
        const int band = i % count / WarpSums::kPerBand, place = i % WarpSums::kPerBand;
        current_thread.x = thread;
        CHECK(count == WarpSums::kBands * WarpSums::kPerBand && get<1>(corner) % kGroup == 0);
        CHECK(row == get<0>(corner) + WarpSums::row(band, place));
        CHECK(column == get<1>(corner) + WarpSums::column(place));
      } else {
        CHECK(row == get<0>(first) && column == get<1>(first) + i % count);
        CHECK(get<1>(first) % kGroup == 0);
      }
      ++visits.at(row * size<1>(tile) + column);
    }
  }
  CHECK(std::count(visits.begin(), visits.end(), 1) == int(visits.size()));
}

template <Kind kKind>
void check_kind(std::initializer_list<std::pair<Element, Element>> pairs) {
  check_fragments<typename Config<kKind>::Kernel>();
  for (const auto& [lhs, rhs] : pairs) {
    for (const Shape& shape : kShapes) {
      subject = "kind, elements and shape";
      for (int i : {int(kKind), int(lhs), int(rhs), shape.batch, shape.m, shape.n, shape.k}) {
        subject += " " + std::to_string(i);
      }
      const Problem problem = problem_for(kKind, lhs, rhs, shape);
      CHECK(kind_of(problem.product, {}) == kKind);
      CHECK(fits_the_gemm(problem));
      for (int start = 0; start < shape.k; start += kLongestPiece) {
        check_piece<kKind>(problem, piece_at(problem, start));
      }
    }
  }
  subject = "a product that is too large";
  for (Shape shape :
       {Shape{65536, 1, 1, 32}, {1, 1, 65535 * 256 + 1, 32}, {1, 1 << 22, 1, 16384}}) {
    const Problem problem = problem_for(kKind, Element::kE2M1, Element::kE2M1, shape);
    CHECK(!fits_the_gemm(problem));
  }
}

// The grouped GEMMs

// Where one group's operands and output lie. All sizes are in elements.
struct Span {
  int lhs_matrix, rhs_matrix, out_matrix, row, rows, start, k;
};

// Where a tensor ends, by the sizes and strides that CUTLASS's kernel writes into its map. A map of
// scales counts its first axis in pairs of bytes, so CUTLASS makes that twice as long as a tile;
// but its loads stay in the first half.
template <class Copy, class Element, class Layout>
const uint8_t* end_of_map(const Copy& copy, const Element* data, Layout layout, int bits) {
  cute::array<uint32_t, 5> sizes{1, 1, 1, 1, 1};
  cute::array<uint64_t, 5> strides{};
  cute::detail::fill_tma_gmem_shape_stride(copy, cute::make_tensor(data, layout), sizes, strides);
  int64_t bytes = int64_t(sizes[0]) * bits / 8;
  CHECK(is_aligned(data, bytes));
  for (int i = 1; i < 5; ++i) {
    CHECK(sizes[i] > 0 && strides[i] * bits % 128 == 0);
    bytes += (sizes[i] - 1) * strides[i] * bits / 8;
  }
  return reinterpret_cast<const uint8_t*>(data) + bytes;
}

// `own` is the group's rows and its share of the piece.
template <Kind kKind, class Strides, class Map>
void check_group_elements(const void* data, Strides strides, const Map& map, const Operand& operand,
                          Workspace workspace, Piece piece, int matrix, Span own) {
  using namespace cute;
  constexpr int kBits = element_bits(kKind);
  const int64_t row_bytes = workspace.data ? padded_row_bytes(kKind, piece.k) : operand.row_bytes;
  const uint8_t* base = workspace.data ? workspace.data : operand.data;
  const int64_t start = own.start - (workspace.data ? piece.start : 0);
  const uint8_t* first =
      base + (int64_t(matrix) * operand.rows + own.row) * row_bytes + start * kBits / 8;
  CHECK(data == first);
  CHECK(get<0>(strides) * kBits == row_bytes * 8 && (start + own.k) * kBits <= row_bytes * 8);
  const auto elements = make_layout(make_shape(own.rows, own.k, _1{}), strides);
  CHECK(end_of_map(map, first, elements, kBits) ==
        first + (own.rows - 1) * row_bytes + own.k * kBits / 8);
}

// `tile` is the group's first row of scale tiles.
template <Kind kKind, class Scale, class Layout, class ScaleMap>
void check_group_scales(const Scale* scales, Layout layout, const ScaleMap& scale_map,
                        const Operand& operand, Workspace workspace, ScaleTiles room, int matrices,
                        Piece piece, int matrix, Span own, int64_t tile) {
  constexpr int kBlock = block_length(kKind);
  const ScaleTiles tiles(kKind, operand.rows, piece.k);
  auto scale_at = [&](int row, int i) -> const void* {
    if constexpr (has_float_scales(kKind)) {
      return static_cast<const float*>(operand.scales) +
             operand.first_scale(matrix, own.row + row) + (own.start + i) / kBlock;
    } else {
      const int column = (own.start - piece.start + i) / kBlock;
      return workspace.scales + tiles.offset(matrix, tile * ScaleTiles::kRows + row, column);
    }
  };
  bool same = true;
  for (int row : some_of(own.rows, 7)) {
    for (int i : some_of(own.k, 47)) same &= scales + layout(row, i, 0) == scale_at(row, i);
  }
  CHECK(same);
  if constexpr (has_float_scales(kKind)) {  // The layout's shape alone limits the loads.
    CHECK(scales + cute::cosize(layout) - 1 == scale_at(own.rows - 1, own.k - 1));
  } else {
    const uint8_t* end = end_of_map(scale_map, scales, layout, 8);
    const int64_t last =
        static_cast<const uint8_t*>(scale_at(own.rows - 1, own.k - 1)) - workspace.scales;
    CHECK(end - workspace.scales == (last / ScaleTiles::kBytes + 1) * ScaleTiles::kBytes);
    CHECK(end - workspace.scales <= room.bytes(matrices));
  }
}

template <Kind kKind>
void check_list(const Problem& problem, const std::vector<Span>& spans, Piece piece) {
  using Kernel = GroupedKernel<kKind>;
  const auto& [lhs, rhs, out, k] = problem.product;
  const Groups& groups = problem.groups;
  const int count = spans.size();
  std::vector<uint64_t> workspace(GemmList::bytes(count) / 8);
  const GemmList list{gemm_for(problem, piece), count,
                      reinterpret_cast<uint8_t*>(workspace.data())};
  const GroupArrays<kKind> arrays(list);
  CHECK(arrays.end <= list.workspace + GemmList::bytes(count));
  for (int i = 0; i < count; ++i) {
    arrays.fill(i, list.gemms()[i] = gemm_of_group(list.whole, groups, piece, i));
  }

  for (int sms : {132, 148, 160}) {
    auto arguments = arguments_for(list, arrays, sms);
    CHECK(Kernel::get_workspace_size(arguments) <= GemmList::kMapBytes);
    CHECK(Kernel::can_implement(arguments));
    using Scheduler = typename Kernel::TileScheduler;
    const typename Kernel::TileShape tile;
    const typename Kernel::AtomThrShapeMNK pair;
    const auto schedule = Scheduler::to_underlying_arguments(
        arguments.problem_shape, tile, pair, Pair{}, arguments.hw_info, arguments.scheduler);
    const dim3 grid = Scheduler::get_grid_shape(schedule, arguments.problem_shape, tile, pair,
                                                Pair{}, arguments.hw_info);
    // Each CTA has tensor maps of its own, and there is room for one on each SM.
    CHECK(grid.x % 2 == 0 && grid.x > 0 && grid.x * grid.y * grid.z <= sms);
    arguments.problem_shape.host_problem_shapes = arrays.shapes;  // Now it looks at each group.
    CHECK(Kernel::can_implement(arguments));
  }

  const auto& loads = arrays.loads;
  if constexpr (element_bits(kKind) == 8) {
    CHECK(int(loads.runtime_data_type_a) == (lhs.encoding.element == Element::kE5M2));
    CHECK(int(loads.runtime_data_type_b) == (rhs.encoding.element == Element::kE5M2));
  }
  const typename Kernel::MainloopParams maps{};
  int64_t free_tile = 0;
  std::set<const float*> partials;
  for (int i = 0; i < count; ++i) {
    const Span& span = spans[i];
    const auto [m, n, length] = arrays.shapes[i];
    const int start = std::max(span.start, piece.start);
    const int end = std::min(span.start + span.k, piece.start + piece.k);
    CHECK(m == (start < end ? span.rows : 0) && n == out.columns && length > 0);
    if (m == 0) continue;
    CHECK(end - start <= length && length < end - start + 32);

    const int64_t tile = divides_rows(groups) ? first_scale_tile(i, span.row) : 0;
    CHECK(tile >= free_tile);
    if (divides_rows(groups)) free_tile = tile + ceil_div(m, ScaleTiles::kRows);
    const Span rows{0, 0, 0, span.row, m, start, length}, columns{0, 0, 0, 0, n, start, length};
    check_group_elements<kKind>(loads.ptr_A[i], loads.dA[i], maps.tma_load_a, lhs, problem.lhs,
                                piece, span.lhs_matrix, rows);
    check_group_elements<kKind>(loads.ptr_B[i], loads.dB[i], maps.tma_load_b, rhs, problem.rhs,
                                piece, span.rhs_matrix, columns);
    if constexpr (kKind != Kind::kBfloat16) {
      const auto& scale_maps = [&] {
        if constexpr (has_float_scales(kKind)) {
          return std::pair(0, 0);
        } else {
          return std::pair(maps.tma_load_sfa, maps.tma_load_sfb);
        }
      }();
      check_group_scales<kKind>(loads.ptr_SFA[i], loads.layout_SFA[i], scale_maps.first, lhs,
                                problem.lhs, lhs_scale_tiles(problem), lhs_matrices(out, groups),
                                piece, span.lhs_matrix, rows, tile);
      check_group_scales<kKind>(loads.ptr_SFB[i], loads.layout_SFB[i], scale_maps.second, rhs,
                                problem.rhs, rhs_scale_tiles(problem), rhs_matrices(out, groups),
                                piece, span.rhs_matrix, columns, 0);
    }

    const TileTarget target(list.gemms(), typename Kernel::CtaShape_MNK{},
                            cute::make_coord(0, 0, 0, i));
    const auto& [own, partial, first, last] = *target.destination;
    CHECK(own.out.row<uint16_t>(target.origin.batch, 0) ==
          out.row<uint16_t>(span.out_matrix, span.row));
    CHECK(own.out.rows == m && own.out.columns == n);
    CHECK(first == (start == span.start) && last == (end == span.start + span.k));
    if (first && last) continue;
    const int64_t pitch = partial_columns(n);
    CHECK(partials.insert(partial).second && is_aligned(partial) && partial >= problem.partial);
    CHECK(partial + m * pitch <= problem.partial + partial_matrices(problem) * pitch * out.rows);
  }
}

enum class Division { kBatch, kRows, kK };

// `sizes` add up to `rows` at most, as they do in the table. A batch has that many matrices.
template <Kind kKind>
void check_groups(Element lhs, Element rhs, Division division, const std::vector<int>& sizes,
                  int rows, int n, int k) {
  const int count = sizes.size();
  const bool along_k = division == Division::kK;
  std::vector<MTile> table;
  std::vector<Span> spans;
  for (int i = 0, first = 0; i < count; ++i) {
    const int length = along_k ? aligned_length(sizes[i]) : sizes[i];
    table.push_back({i, along_k ? 0u : first, uint32_t(first), uint32_t(sizes[i])});
    spans.push_back(along_k                       ? Span{0, 0, i, 0, k, first, length}
                    : division == Division::kRows ? Span{0, i, 0, first, length, 0, k}
                                                  : Span{i, i, i, 0, rows, 0, k});
    first += length;
  }
  const int padded = kGroupAlignment * most_m_tiles(count, rows, kGroupAlignment);
  const Shape shape = along_k ? Shape{count, k, n, padded}
                              : Shape{division == Division::kRows ? 1 : count, rows, n, k};
  Groups groups{sizes.data(), count, rows, along_k, ScaleTiles::kRows, 0, nullptr, table.data()};
  if (division == Division::kBatch) groups = {};
  const Problem problem = problem_for(kKind, lhs, rhs, shape, groups);
  CHECK(kind_of(problem.product, groups) == kKind && is_listed(problem) && fits_the_gemm(problem));
  for (int64_t start = 0; start < shape.k; start += longest_piece(kKind)) {
    check_list<kKind>(problem, spans, piece_at(problem, start));
  }
}

template <Kind kKind>
void check_grouped_kind(std::initializer_list<std::pair<Element, Element>> pairs) {
  check_fragments<GroupedKernel<kKind>>(kKind == Kind::kRowBlockFp8);
  typename GroupedKernel<kKind>::MainloopParams maps;
  std::memset(&maps, 0xFF, sizeof maps);
  CHECK(mend_grouped_maps<kKind>(maps));
  check_map(maps.tma_load_a, true);
  check_map(maps.tma_load_b, true);
  if constexpr (has_tiled_scales(kKind)) {
    check_map(maps.tma_load_sfa, true);
    check_map(maps.tma_load_sfb, true);
  }

  const std::pair<std::vector<int>, int> kSizes[] = {{{1}, 1},
                                                     {{0, 0, 0}, 300},
                                                     {{1, 0, 129, 170}, 300},
                                                     {{0, 0, 0, 256}, 256},
                                                     {{127, 127, 2, 0}, 300},
                                                     {std::vector<int>(70, 1), 70},
                                                     {{16000, 0, 35000, 300, 14000, 7}, 66000}};
  for (const auto& [lhs, rhs] : pairs) {
    for (Division division : {Division::kBatch, Division::kRows, Division::kK}) {
      if (division == Division::kBatch && has_tiled_scales(kKind)) continue;
      for (const auto& [sizes, rows] : kSizes) {
        for (auto [n, k] : {std::pair{1, 1}, {131, 301}, {512, 4096}, {9, 16384 + 33}}) {
          subject = "kind, elements, division, groups, rows and shape";
          for (int i :
               {int(kKind), int(lhs), int(rhs), int(division), int(sizes.size()), rows, n, k}) {
            subject += " " + std::to_string(i);
          }
          check_groups<kKind>(lhs, rhs, division, sizes, rows, n, k);
        }
      }
    }
  }
}

}  // namespace
}  // namespace jaxmma::sm100

int main() {
  using namespace jaxmma::sm100;
  using E = jaxmma::Element;
  check_kind<Kind::kMxfp8>(
      {{E::kE4M3, E::kE5M2}, {E::kE5M2, E::kE2M1}, {E::kE2M3, E::kE3M2}, {E::kE2M1, E::kE4M3}});
  check_kind<Kind::kMxfp4>({{E::kE2M1, E::kE2M1}});
  check_kind<Kind::kNvfp4>({{E::kE2M1, E::kE2M1}});
  check_grouped_kind<Kind::kMxfp8>({{E::kE4M3, E::kE5M2}, {E::kE2M1, E::kE2M1}});
  check_grouped_kind<Kind::kNvfp4>({{E::kE2M1, E::kE2M1}});
  check_grouped_kind<Kind::kBlockFp8>({{E::kE5M2, E::kE4M3}});
  check_grouped_kind<Kind::kRowBlockFp8>({{E::kE4M3, E::kE5M2}});
  check_grouped_kind<Kind::kBfloat16>({{E::kBfloat16, E::kBfloat16}});
  std::printf("%d checks of the sm_100 GEMM's arguments, %d failures\n", checks, failures);
  return failures != 0;
}
