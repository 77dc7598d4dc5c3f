#include "backend/cuda/generated.h"

#include <algorithm>

#include "core/error.h"

namespace stoker::cuda {

void KernelShelf::stock(std::span<const Wanted> wanted) {
  std::vector<codegen::KernelSource> missing;
  for (const auto& [name, code] : wanted) {
    if (!code.source.empty() && !binaries_.contains(code.source) &&
        std::ranges::count(missing, code.source, &codegen::KernelSource::text) == 0) {
      missing.push_back({name, code.source, architecture_});
    }
  }
  if (missing.empty()) return;
  std::vector<codegen::KernelBinary> binaries = codegen::compile_kernels(missing);
  for (size_t index = 0; index < missing.size(); ++index) {
    binaries_[missing[index].text] = std::move(binaries[index].code);
  }
}

const kernels::LoadedKernel& KernelShelf::operator[](const codegen::Code& code) {
  return loaded_.try_emplace(code.source, binaries_.at(code.source), code.shared_bytes)
      .first->second;
}

kernels::BodyArguments bind(const codegen::Binding& binding, const Body& body, const Bindings& at,
                            Tensor workspace) {
  if (!binding.fits()) fail_run("a generated kernel has too many arguments");
  kernels::BodyArguments arguments{.rows = static_cast<int32_t>(body.rows),
                                   .first_row = static_cast<int32_t>(body.first_row),
                                   .length = kernels::Divisor(body.length)};
  std::ranges::transform(binding.words, arguments.words, [&](const codegen::Binding::Word& word) {
    const void* start = word.is_in_workspace ? workspace.data : at(word.value).data;
    return reinterpret_cast<uint64_t>(start) + word.number;
  });
  std::ranges::copy(binding.settings, arguments.settings);
  return arguments;
}

}  // namespace stoker::cuda
