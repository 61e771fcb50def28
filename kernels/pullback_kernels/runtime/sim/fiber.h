// Fibers: stacks that take turns on one OS thread.
#pragma once

#include <stddef.h>

#if defined(__x86_64__) && defined(__ELF__) && !defined(PB_SIM_PORTABLE)

// Ten times as fast as swapcontext, which makes a system call to save the signal mask.
extern "C" void pb_sim_switch(void** save, void* resume);
asm(R"(
  .pushsection .text
  .globl pb_sim_switch
  .hidden pb_sim_switch
pb_sim_switch:
  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
  pop %rcx
  jmp *%rcx
  .popsection
)");

class Fiber {
 public:
  // `stack + size` must be a multiple of 16. `entry` must not return.
  void prepare(char* stack, size_t size, void (*entry)()) {
    constexpr int kSavedRegisters = 6;
    void** top = reinterpret_cast<void**>(stack + size);
    *--top = nullptr;  // where a call would have left the return address
    *--top = reinterpret_cast<void*>(entry);
    stack_pointer_ = top - kSavedRegisters;
  }

  void switch_to(Fiber& next) { pb_sim_switch(&stack_pointer_, next.stack_pointer_); }

 private:
  void* stack_pointer_;
};

#else

#include <ucontext.h>

class Fiber {
 public:
  void prepare(char* stack, size_t size, void (*entry)()) {
    getcontext(&context_);
    context_.uc_stack.ss_sp = stack;
    context_.uc_stack.ss_size = size;
    context_.uc_link = nullptr;
    makecontext(&context_, entry, 0);
  }

  void switch_to(Fiber& next) { swapcontext(&context_, &next.context_); }

 private:
  ucontext_t context_;
};

#endif
