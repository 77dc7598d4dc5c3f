#include "backend/cpu/blas.h"

#include <cstdlib>

#include "compile/ops.h"
#include "core/shared_library.h"

namespace stoker::cpu {
namespace {

// CBLAS's constants and signatures, so that building needs no BLAS headers.
constexpr int kRowMajor = 101;
constexpr int kPlain = 111;
constexpr int kTransposed = 112;
using Gemm = void (*)(int order, int a_form, int b_form, int m, int n, int k, float alpha,
                      const float* a, int a_stride, const float* b, int b_stride, float beta,
                      float* c, int c_stride);
using Gemv = void (*)(int order, int a_form, int rows, int cols, float alpha, const float* a,
                      int a_stride, const float* x, int x_stride, float beta, float* y,
                      int y_stride);

struct Blas {
  Gemm gemm;
  Gemv gemv;
};

// OpenBLAS knows CPUs by their model numbers, and gives one newer than itself kernels from 2004.
// The instruction set is a surer guide.
const char* kernels_for_this_cpu() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512vl")) return "SkylakeX";
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return "Haswell";
#endif
  return nullptr;
}

Blas open_blas() {
  constexpr const char* kVariable = "OPENBLAS_CORETYPE";
  const char* kernels = std::getenv(kVariable) == nullptr ? kernels_for_this_cpu() : nullptr;
  if (kernels != nullptr) setenv(kVariable, kernels, 0);
#ifdef STOKER_PORTABLE
  const SharedLibrary library({"$ORIGIN/libstoker_blas.so"}, "Install stoker's wheel again");
#else
  const SharedLibrary library({"libopenblaso.so.0", "libopenblas.so.0", "libopenblas.so"},
                              "The CPU backend needs OpenBLAS: apt install libopenblas0-openmp");
#endif
  if (kernels != nullptr) unsetenv(kVariable);

  // The OpenMP build keeps to one thread inside our team. The pthreads build has to be told.
  constexpr int kPthreads = 1;
  if (reinterpret_cast<int (*)()>(library.symbol("openblas_get_parallel"))() == kPthreads) {
    reinterpret_cast<void (*)(int)>(library.symbol("openblas_set_num_threads"))(1);
  }
  return {reinterpret_cast<Gemm>(library.symbol("cblas_sgemm")),
          reinterpret_cast<Gemv>(library.symbol("cblas_sgemv"))};
}

const Blas& blas() {
  static const Blas opened = open_blas();
  return opened;
}

// Each dimension fits an int, though a whole matrix may not.
int narrow(int64_t size) { return static_cast<int>(size); }

}  // namespace

void load_blas() { blas(); }

void multiply(MatmulLayout layout, Matrix a, Matrix b, Matrix out, float keep, float scale) {
  if (layout == MatmulLayout::nt && out.rows == 1) {  // sampling: gemm would first copy all of b
    for (int64_t c = 0; keep == 0 && c < out.cols; ++c) out.data[c] = 0;
    blas().gemv(kRowMajor, kPlain, narrow(b.rows), narrow(b.cols), scale, b.data, narrow(b.stride),
                a.data, 1, keep, out.data, 1);
    return;
  }
  const op::Matmul shape{.layout = layout};
  blas().gemm(kRowMajor, shape.transposes_a() ? kTransposed : kPlain,
              shape.transposes_b() ? kTransposed : kPlain, narrow(out.rows), narrow(out.cols),
              narrow(shape.transposes_a() ? a.rows : a.cols), scale, a.data, narrow(a.stride),
              b.data, narrow(b.stride), keep, out.data, narrow(out.stride));
}

}  // namespace stoker::cpu
