// What the ordered kernels share. They read and write one element at a time, of arrays with any strides.
//
// Config:
//   Compute: the type in which the kernel computes.
//   Result, First: the elements of the result and of the first operand.
// Params:
//   arrays: the result, and then the operands.
#include "core/pdl.cuh"
#include "core/vector.cuh"

template <class Element>
DEVICE Element* element_at(const View& view, i64 i, i64 j = 0, i64 k = 0) {
  return static_cast<Element*>(view.data) + (i * view.n + j * view.c + k * view.h);
}

template <class Value, class Element>
DEVICE Value read(const Element* element) {
  return Vec<Element, 1>::load(element).template get<Value>(0);
}

template <class Element, class Value>
DEVICE void write(Element* element, Value value) {
  Vec<Element, 1>::cast(&value).store(element);
}

// The first of `count` places for which `is_before` is false. It must be true for all before that, and for none after.
template <class Index, class IsBefore>
DEVICE Index partition_point(Index count, IsBefore is_before) {
  Index low = 0;
  while (count > 0) {
    const Index half = count / 2;
    const bool goes_on = is_before(low + half);
    low += goes_on ? half + 1 : 0;
    count = goes_on ? count - half - 1 : half;
  }
  return low;
}
