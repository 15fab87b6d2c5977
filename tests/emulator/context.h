// Context switches between fibers, with no system call.
//
// x86-64 has its own switch, whose calls and returns pair up so that the processor predicts them.
// Other targets use setjmp and longjmp. Define EMULATOR_PORTABLE_CONTEXT to use those everywhere.
#pragma once
#include <stddef.h>

#if defined(__x86_64__) && defined(__ELF__) && !defined(EMULATOR_PORTABLE_CONTEXT)

using Context = void**;  // the stack pointer, at the callee-saved registers and a return address

// Saves the running fiber in `from`, and resumes `to`.
extern "C" __attribute__((visibility("hidden"))) void switch_context(Context& from, Context& to);
asm(R"(
  .pushsection .text
  .globl switch_context
switch_context:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

// Makes `context` call `entry`, which must not return. The stack must end at a multiple of 16.
inline void create_context(Context& context, char* stack, size_t stack_bytes, void (*entry)()) {
  context = reinterpret_cast<void**>(stack + stack_bytes) - 8;
  context[6] = reinterpret_cast<void*>(entry);
  context[7] = nullptr;  // the return address of `entry`
}

#else

#include <setjmp.h>
#include <ucontext.h>

using Context = jmp_buf;

inline void switch_context(Context& from, Context& to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

inline void create_context(Context& context, char* stack, size_t stack_bytes, void (*entry)()) {
  static Context creator, *created;
  static void (*pending_entry)();
  static ucontext_t initial;
  created = &context, pending_entry = entry;
  void (*const start)() = [] {
    void (*const volatile own_entry)() = pending_entry;
    switch_context(*created, creator);
    own_entry();
  };
  getcontext(&initial);
  initial.uc_stack.ss_sp = stack;
  initial.uc_stack.ss_size = stack_bytes;
  makecontext(&initial, start, 0);
  if (!_setjmp(creator)) setcontext(&initial);
}

#endif
