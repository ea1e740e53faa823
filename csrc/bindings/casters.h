// nanobind, and how arrays come through it.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

namespace nb = nanobind;
using namespace nb::literals;

using FloatArray = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;

// A graph takes its small arrays, such as biases, as copies. None gives an empty one.
template <>
struct nanobind::detail::type_caster<std::vector<float>> {
  NB_TYPE_CASTER(std::vector<float>, const_name("numpy.ndarray"))

  bool from_python(handle source, uint32_t, cleanup_list*) noexcept {
    FloatArray array;
    if (!source.is_none() && !nb::try_cast(source, array)) return false;
    value.assign(array.data(), array.data() + array.size());
    return true;
  }
};

template <class... Constraints>
using Table = nb::ndarray<Constraints..., nb::ndim<2>, nb::c_contig, nb::device::cpu>;
