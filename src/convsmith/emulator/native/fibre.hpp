// Switching between stacks. On x86-64 this is a few instructions; elsewhere ucontext serves, some 60 times slower.
#pragma once

#include <cstddef>

#if defined(__x86_64__)

// Saves the registers that a callee must keep on this stack, and restores them from the other.
extern "C" void fibre_switch(void** save, void* resume);
asm(R"(
  .pushsection .text
  .type fibre_switch, @function
fibre_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

// A context that calls `entry`, which must not return.
inline void* fibre_create(char* stack, std::size_t bytes, void (*entry)()) {
  constexpr int SAVED_REGISTERS = 6;
  void** const return_address = reinterpret_cast<void**>(stack + bytes) - 2;  // leaves the stack as a call would
  *return_address = reinterpret_cast<void*>(entry);
  return return_address - SAVED_REGISTERS;
}

#else

#include <ucontext.h>

inline void fibre_switch(void** save, void* resume) {
  ucontext_t here;
  *save = &here;
  swapcontext(&here, static_cast<ucontext_t*>(resume));
}

inline void* fibre_create(char* stack, std::size_t bytes, void (*entry)()) {
  ucontext_t* const context = reinterpret_cast<ucontext_t*>(stack + bytes) - 1;
  getcontext(context);
  context->uc_stack = {stack, 0, bytes - sizeof(ucontext_t)};
  makecontext(context, entry, 0);
  return context;
}

#endif
