// Copies the input, the weight or both into dense channels-last arrays, and pads the channels to whole vectors.
//
// A thread writes one 16-byte vector of channels at each of PIXELS adjacent pixels. From NCHW, it reads a vector of
// pixels from each channel and transposes the square in its registers, so no shared memory is needed.
//
// Config:
//   Element: the type of both arrays.
//   InputCopy, WeightCopy: the Copy of each.
// Params:
//   x, x_copy, x_sides, x_pixels: the input, its destination, its two or three sides, and all its pixels.
//   f, f_copy, f_sides, f_pixels: the same for the weight.
//   f_blocks: the blocks that copy the weight. They come first in the grid.
#include "core/pdl.cuh"
#include "core/vector.cuh"

// One array's copy. Each of the source's GROUPS groups of C channels is padded to PITCH. A load covers PIXELS pixels or
// WIDTH channels, and one of these two is 1.
//
// Consecutive threads go LANES along the pixels and then BREADTH along the channels, so that a warp's loads and its
// stores both fill whole sectors. They take ROUNDS such steps along the pixels before they move to the next channels,
// so that a block reads long contiguous runs.
template <int GROUPS_, int C_, int PITCH_, int PIXELS_, int WIDTH_, int LANES_, int BREADTH_, int ROUNDS_>
struct Copy {
  static constexpr u32 GROUPS = GROUPS_, C = C_, PITCH = PITCH_, PIXELS = PIXELS_, WIDTH = WIDTH_, LANES = LANES_,
                       BREADTH = BREADTH_, ROUNDS = ROUNDS_;
};

template <class Config, class Job, class AnyView, int RANK>
DEVICE void copy_array(u32 block, const AnyView& from, void* to, const Divisor (&sides)[RANK],
                       typename Config::Count pixels) {
  using Element = typename Config::Element;
  using Count = typename Config::Count;
  using Index = make_unsigned_t<Count>;
  constexpr u32 VECTOR = math::gcd(Job::PITCH, 16 / sizeof(Element)), VECTORS = Job::GROUPS * Job::PITCH / VECTOR;
  Index index = Index(block) * Config::THREADS + threadIdx.x;
  const auto next_digit = [&](u32 radix) {
    const u32 digit = index % radix;
    index /= radix;
    return digit;
  };
  const u32 lane = next_digit(Job::LANES), inner_vector = next_digit(Job::BREADTH), round = next_digit(Job::ROUNDS),
            outer_vector = next_digit(VECTORS / Job::BREADTH);
  const Count first = ((index * Job::ROUNDS + round) * Job::LANES + lane) * Job::PIXELS;
  if (first >= pixels) return;
  const u32 element = (outer_vector * Job::BREADTH + inner_vector) * VECTOR, c = element % Job::PITCH;

  Count n = first;
  const Count w = sides[RANK - 1].divmod(n), h = sides[RANK - 2].divmod(n);
  i64 plane = 0;
  if constexpr (RANK == 3) plane = sides[0].divmod(n) * from.d;
  const Element* const source = static_cast<const Element*>(from.data) + n * from.n + h * from.h + w * from.w +
                                (element / Job::PITCH * Job::C + c) * from.c + plane;
  using Piece = Vec<Element, Job::PIXELS * Job::WIDTH>;
  Piece pieces[VECTOR / Job::WIDTH] = {};
#pragma unroll
  for (u32 i = 0; i < VECTOR; i += Job::WIDTH) {
    if (Job::C == Job::PITCH || c + i < Job::C) pieces[i / Job::WIDTH] = Piece::load(source + i * from.c);
  }

#pragma unroll
  for (u32 p = 0; p < Job::PIXELS; ++p) {
    using Vector = Vec<Element, VECTOR>;
    Vector vector;
    if constexpr (Job::PIXELS == 1) vector = Vector::concat(pieces);
    else vector = Vector::gather([&](int i) { return pieces[i].ref(p); });
    vector.store(static_cast<Element*>(to) + i64(first + p) * (VECTORS * VECTOR) + element);
  }
}

template <class Config>
DEVICE void kernel_main(const typename Config::Params& params) {
  Pdl<Config>::prefetch_and_sync(params);
  if (blockIdx.x < params.f_blocks) {
    copy_array<Config, typename Config::WeightCopy>(blockIdx.x, params.f, params.f_copy.data, params.f_sides,
                                                    params.f_pixels);
  } else {
    copy_array<Config, typename Config::InputCopy>(blockIdx.x - params.f_blocks, params.x, params.x_copy.data,
                                                   params.x_sides, params.x_pixels);
  }
}
