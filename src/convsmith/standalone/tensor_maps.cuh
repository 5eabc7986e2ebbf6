// A rank-4 map for Hopper's tensor memory accelerator, as program/tensor_map.py describes it.
struct MapRecipe {
  CUtensorMapDataType type;
  CUtensorMapSwizzle swizzle;
  cuuint64_t sizes[4], strides_bytes[3];
  cuuint32_t box[4], steps[4];
  bool im2col;
  int lower[2], upper[2];
  bool is_small;

  // The runtime finds the driver's encoder, so the program need not link to the driver.
  template <class Function>
  static Function* from_driver(const char* name) {
    void* found = nullptr;
    cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault);
    return reinterpret_cast<Function*>(found);
  }

  bool encode(void* field, const char* start) const {
    static const auto tiled = from_driver<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
    static const auto windows = from_driver<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
    if (!tiled || !windows) return false;
    constexpr auto plain = CU_TENSOR_MAP_INTERLEAVE_NONE;
    constexpr auto lines = CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
    constexpr auto zeros = CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
    void* address = const_cast<char*>(start);
    CUtensorMap map;
    if (im2col ? windows(&map, type, 4, address, sizes, strides_bytes, lower, upper, box[0], box[1], steps, plain,
                         swizzle, lines, zeros)
               : tiled(&map, type, 4, address, sizes, strides_bytes, box, steps, plain, swizzle, lines, zeros)) {
      return false;
    }
    // Some drivers set a bit that is unsafe for small tensors.
    int driver = 0;
    cudaDriverGetVersion(&driver);
    if (driver <= LAST_FAULTY_DRIVER && is_small) map.opaque[1] &= ~FAULTY_BIT;
    std::memcpy(field, &map, sizeof map);
    return true;
  }
};
