"""Source for C and C++ programs: a layer as one .cu file and its header, and the runtime for saved engines."""
