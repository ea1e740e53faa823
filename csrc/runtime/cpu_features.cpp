// Each architecture has its own way to list its vector sets, to set its floating-point mode, and to pause.
#include "runtime/cpu_features.h"

#if defined(SAMEWISE_X86)
#include <immintrin.h>
#if defined(_MSC_VER)
#include <intrin.h>
#else
#include <cpuid.h>
#endif
#endif

#include <array>
#include <cfenv>

namespace samewise {

namespace {

#if defined(SAMEWISE_X86)

std::array<uint32_t, 4> cpuid(int leaf, int subleaf = 0) {
  std::array<uint32_t, 4> registers{};
#if defined(_MSC_VER)
  __cpuidex(reinterpret_cast<int*>(registers.data()), leaf, subleaf);
#else
  __cpuid_count(leaf, subleaf, registers[0], registers[1], registers[2], registers[3]);
#endif
  return registers;
}

uint32_t registers_saved_by_system() {
#if defined(_MSC_VER)
  return static_cast<uint32_t>(_xgetbv(0));
#else
  uint32_t low, high;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
#endif
}

std::vector<const KernelSet*> vector_sets() {
  const auto has = [](uint32_t flags, uint32_t wanted) { return (flags & wanted) == wanted; };
  constexpr uint32_t kFma = 1 << 12, kXsave = 1 << 27, kAvx = 1 << 28, kF16c = 1 << 29, kAvx2 = 1 << 5,
                     kAvx512 = 1 << 16 | 1 << 30, kAvx512Vnni = 1 << 11;
  // The registers that the system must save on a context switch, as bits of XCR0.
  constexpr uint32_t kYmmState = 0x06, kZmmState = 0xe6;
  if (cpuid(0)[0] < 7 || !has(cpuid(1)[2], kFma | kXsave | kAvx | kF16c)) return {};
  const uint32_t extended = cpuid(7)[1], saved = registers_saved_by_system();
  if (!has(extended, kAvx2) || !has(saved, kYmmState)) return {};
  std::vector<const KernelSet*> sets;
  if (has(extended, kAvx512) && has(saved, kZmmState)) {
    if (has(cpuid(7)[2], kAvx512Vnni)) sets.push_back(&avx512vnni_kernels);
    sets.push_back(&avx512_kernels);
  }
#if defined(SAMEWISE_AVX2VNNI)
  constexpr uint32_t kAvx2Vnni = 1 << 4;
  if (cpuid(7)[0] >= 1 && has(cpuid(7, 1)[0], kAvx2Vnni)) sets.push_back(&avx2vnni_kernels);
#endif
  sets.push_back(&avx2_kernels);
  return sets;
}

constexpr uint64_t kStandardControl = 0x1f80;  // MXCSR: exceptions masked, round to nearest, no flush to zero.
uint64_t read_control() { return _mm_getcsr(); }
void write_control(uint64_t control) { _mm_setcsr(static_cast<unsigned>(control)); }
void spin_hint() { _mm_pause(); }

#elif defined(SAMEWISE_ARM)

std::vector<const KernelSet*> vector_sets() { return {&neon_kernels}; }

constexpr uint64_t kStandardControl = 0;
uint64_t read_control() {
  uint64_t control;
  __asm__ volatile("mrs %0, fpcr" : "=r"(control));
  return control;
}
void write_control(uint64_t control) { __asm__ volatile("msr fpcr, %0" : : "r"(control)); }
void spin_hint() { __asm__ volatile("yield"); }

#else

std::vector<const KernelSet*> vector_sets() { return {}; }

constexpr uint64_t kStandardControl = FE_TONEAREST;
uint64_t read_control() { return std::fegetround(); }
void write_control(uint64_t control) { std::fesetround(static_cast<int>(control)); }
void spin_hint() {}

#endif

}  // namespace

std::vector<const KernelSet*> supported_kernel_sets() {
  auto sets = vector_sets();
  sets.push_back(&portable_kernels);
  return sets;
}

const KernelSet& find_kernel_set(const std::string& name) {
  for (const KernelSet* set : supported_kernel_sets()) {
    if (name == set->name) return *set;
  }
  throw std::invalid_argument("this processor does not run the instruction set " + name);
}

void cpu_relax() { spin_hint(); }

StandardFloatMode::StandardFloatMode() : saved_(read_control()) { write_control(kStandardControl); }
StandardFloatMode::~StandardFloatMode() { write_control(saved_); }

}  // namespace samewise
