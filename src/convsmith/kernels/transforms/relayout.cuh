// Copies the input, the weights or both into gapless channels-last arrays, with zeros up to whole vectors of channels.
//
// A thread moves one 16-byte vector of channels at each of PIXELS neighbouring pixels. From planes, it reads a vector
// of pixels from each and turns the square in its registers, so no shared memory is needed. Threads go LANES along the
// pixels and then BREADTH along the channels, so that a warp's reads and its writes both fill whole sectors; they take
// ROUNDS such steps along the pixels before the next channels, so that a block reads long runs.
#include "core/vector.cuh"
#include "core/pdl.cuh"

// One array's copy. The source's GROUPS groups of C channels each become PITCH. Its accesses cover PIXELS pixels or
// WIDTH channels; one of the two is 1.
template <int GROUPS_, int C_, int PITCH_, int PIXELS_, int WIDTH_, int LANES_, int BREADTH_, int ROUNDS_>
struct Copy {
  static constexpr u32 GROUPS = GROUPS_, C = C_, PITCH = PITCH_, PIXELS = PIXELS_, WIDTH = WIDTH_, LANES = LANES_,
                       BREADTH = BREADTH_, ROUNDS = ROUNDS_;
};

template <class Config, class Job>
DEVICE void copy_array(u32 block, const View& from, void* to, const Divisor& rows, const Divisor& columns,
                       typename Config::Count pixels) {
  using Element = typename Config::Element;
  using Count = typename Config::Count;
  using Index = Choose<sizeof(Count) == 4, u32, u64>;
  constexpr u32 VECTOR = common_divisor(Job::PITCH, 16 / sizeof(Element)), VECTORS = Job::GROUPS * Job::PITCH / VECTOR;
  Index index = Index(block) * Config::THREADS + threadIdx.x;
  const auto take = [&](u32 count) {
    const u32 digit = index % count;
    index /= count;
    return digit;
  };
  const u32 lane = take(Job::LANES), near = take(Job::BREADTH), round = take(Job::ROUNDS),
            far = take(VECTORS / Job::BREADTH);
  const Count first = ((index * Job::ROUNDS + round) * Job::LANES + lane) * Job::PIXELS;
  if (first >= pixels) return;
  const u32 element = (far * Job::BREADTH + near) * VECTOR, c = element % Job::PITCH;

  Count n = first;
  const Count w = columns.split(n), h = rows.split(n);
  const Element* const source = static_cast<const Element*>(from.data) + n * from.n + h * from.h + w * from.w +
                                (element / Job::PITCH * Job::C + c) * from.c;
  using Piece = Pack<Element, Job::PIXELS * Job::WIDTH>;
  Piece pieces[VECTOR / Job::WIDTH] = {};
#pragma unroll
  for (u32 i = 0; i < VECTOR; i += Job::WIDTH) {
    if (Job::C == Job::PITCH || c + i < Job::C) pieces[i / Job::WIDTH] = Piece::load(source + i * from.c);
  }

#pragma unroll
  for (u32 p = 0; p < Job::PIXELS; ++p) {
    using Vector = Pack<Element, VECTOR>;
    Vector vector;
    if constexpr (Job::PIXELS == 1) vector = Vector::joined(pieces);
    else vector = Vector::gathered([&](int i) { return pieces[i].place(p); });
    vector.store(static_cast<Element*>(to) + i64(first + p) * (VECTORS * VECTOR) + element);
  }
}

// The weights' blocks come first.
template <class Config>
DEVICE void kernel_main(const typename Config::Params& params) {
  await_earlier_grids<Config>(params);
  if (blockIdx.x < params.f_blocks) {
    copy_array<Config, typename Config::WeightCopy>(blockIdx.x, params.f, params.f_copy.data, params.f_rows,
                                                    params.f_columns, params.f_pixels);
  } else {
    copy_array<Config, typename Config::InputCopy>(blockIdx.x - params.f_blocks, params.x, params.x_copy.data,
                                                   params.x_rows, params.x_columns, params.x_pixels);
  }
}
