// A Transform rewrites each stage of a pipeline after TMA has filled it, and before wgmma reads it. It runs on warps of
// its own, a stage or more ahead of the consumers. A block has two such warps at most, which follow the producers.
//
// This one does nothing. The others derive from it, and replace what they need.

template <class Config>
struct NoTransform {
  static constexpr int WARPS = 0;
  static constexpr bool READS_GLOBAL_MEMORY = false;  // if so, it must come after the PDL wait
  const typename Config::Params& params;

  // Comes before the wait for the stage. The index counts the stages of this tile.
  template <class Tile>
  DEVICE void prepare(const Tile&, int) {}
  DEVICE void apply(char*) const {}
};

// Where a chunk of 16 bytes lies in a stage whose swizzled rows have ROW_BYTES.
template <u32 ROW_BYTES>
DEVICE u32 swizzled_chunk(u32 row, u32 chunk) {
  constexpr u32 CHUNKS = ROW_BYTES / 16;
  return row * ROW_BYTES + (chunk ^ row / (8 / CHUNKS) % CHUNKS) * 16;
}
