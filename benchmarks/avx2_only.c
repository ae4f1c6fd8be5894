/* A library to preload, which hides AVX-512, AVX-VNNI and AMX from its process, so that every runtime in it chooses
 * its AVX2 kernels. It has Linux trap the `cpuid` instruction, which needs `cpuid_fault` in /proc/cpuinfo. */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* In leaf 7: the AVX-512 and AMX bits of subleaf 0. Subleaf 1 has only later extensions. */
static const unsigned HIDDEN_EBX = 0xdc230000, HIDDEN_ECX = 0x00005842, HIDDEN_EDX = 0x03c0010c;

static void emulate_cpuid(int signal_number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (info->si_code != SI_KERNEL || memcmp((const void *)registers[REG_RIP], "\x0f\xa2", 2)) {
        signal(signal_number, SIG_DFL); /* a real fault, which recurs */
        return;
    }
    const unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX];
    unsigned eax, ebx, ecx, edx;
    syscall(SYS_arch_prctl, ARCH_SET_CPUID, 1);
    __cpuid_count(leaf, subleaf, eax, ebx, ecx, edx);
    syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0);
    if (leaf == 7 && subleaf == 0) ebx &= ~HIDDEN_EBX, ecx &= ~HIDDEN_ECX, edx &= ~HIDDEN_EDX;
    if (leaf == 7 && subleaf == 1) eax = edx = 0;
    registers[REG_RAX] = eax, registers[REG_RBX] = ebx, registers[REG_RCX] = ecx, registers[REG_RDX] = edx;
    registers[REG_RIP] += 2;
}

__attribute__((constructor)) static void trap_cpuid(void) {
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = emulate_cpuid, .sa_flags = SA_SIGINFO}, NULL);
    if (syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0) == 0) return;
    perror("this processor cannot be held to AVX2: ARCH_SET_CPUID");
    exit(1);
}
