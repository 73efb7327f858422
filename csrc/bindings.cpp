// headscope_kernels._C: the only file that knows Python.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <deque>

#include "attention/copies.h"
#include "attention/launch.h"
#include "checks.h"
#include "dlpack.h"
#include "linalg/lapack.h"
#include "linalg/launch.h"
#include "linear/launch.h"

namespace py = pybind11;
using namespace headscope;
using namespace py::literals;

namespace pybind11::detail {

// A DLPack capsule, an object that can make one, or None becomes an Array.
template <>
struct type_caster<Array> {
  PYBIND11_TYPE_CASTER(Array, const_name("CapsuleType | None"));

  bool load(handle source, bool) {
    if (source.is_none()) return true;
    if (!isinstance<capsule>(source) && !hasattr(source, "__dlpack__")) return false;
    held = isinstance<capsule>(source) ? reinterpret_borrow<object>(source) : source.attr("__dlpack__")();
    const void* const described = PyCapsule_GetPointer(held.ptr(), "dltensor");
    if (!described) throw error_already_set();
    value = to_array(*static_cast<const DlpackTensor*>(described));
    return true;
  }

  object held;  // keeps the memory in place until the call returns
};

}  // namespace pybind11::detail

namespace {

const auto kWithoutGil = py::call_guard<py::gil_scoped_release>();

Threads interruptible(int count) {
  return {count, [] {
            py::gil_scoped_acquire gil;
            if (PyErr_CheckSignals()) throw py::error_already_set();
          }};
}

// A call's keyword arguments, read by name. An array that is left out, or None, is absent.
class Keywords {
 public:
  explicit Keywords(const py::kwargs& given) {
    for (const auto [name, value] : given)
      if (!value.is_none()) unread.emplace_back(name.cast<std::string_view>(), value);
  }

  Array array(std::string_view name) {
    const py::handle found = take(name);
    if (found.is_none()) return {};
    if (!held.emplace_back().load(found, false)) throw py::type_error(std::string(name) + " must be an array or None");
    return held.back();
  }
  template <class T>
  T value(std::string_view name) {
    return take(name).cast<T>();
  }
  attention::NamedArrays other_arrays() {
    attention::NamedArrays arrays;
    while (!unread.empty()) {
      const std::string_view name = unread.back().first;
      arrays.emplace_back(name, array(name));
    }
    return arrays;
  }
  void require_all_read() const {
    if (!unread.empty()) throw py::type_error("unknown argument " + std::string(unread[0].first));
  }

 private:
  py::handle take(std::string_view name) {
    const auto found = std::find_if(unread.begin(), unread.end(), [&](const auto& one) { return one.first == name; });
    if (found == unread.end()) return Py_None;
    const py::handle value = found->second;
    unread.erase(found);
    return value;
  }

  std::vector<std::pair<std::string_view, py::handle>> unread;  // the call's dictionary keeps both alive
  std::deque<py::detail::type_caster<Array>> held;
};

attention::Logits read_logits(Keywords& given) {
  return {given.array("q"),
          given.array("k"),
          given.array("key_ranges"),
          given.array("bias"),
          given.array("sinks"),
          given.value<double>("scale"),
          given.value<double>("softcap"),
          given.array("blocked_rows"),
          given.array("blocked_keys")};
}

attention::Rows read_rows(Keywords& given) {
  return {given.array("v"),
          given.array("out"),
          given.array("ablated"),
          given.array("targets"),
          given.array("targets_mass"),
          given.array("spans"),
          given.array("spans_mass"),
          given.array("key_sets"),
          given.array("key_sets_mass"),
          given.array("tokens"),
          given.array("tokens_mass"),
          given.array("places"),
          given.array("places_mass"),
          given.array("argmax"),
          given.array("normaliser"),
          given.value<int>("first_query"),
          given.value<bool>("exclude_first")};
}

attention::Pattern read_pattern(Keywords& given) {
  return {given.array("heads"),
          given.array("queries"),
          given.array("lines"),
          given.array("columns"),
          given.array("key_weights"),
          given.array("query_weights"),
          given.array("gradient"),
          given.array("values"),
          given.array("weights"),
          given.array("keys"),
          {},
          {}};
}

void bind_attention(py::module_& module) {
  using namespace attention;
  module.def("instruction_sets", &instruction_sets);
  module.def(
      "copies",
      [](Array tokens, Array latest, Array labels, int32_t none, int threads) {
        run_copies(tokens, latest, labels, none, interruptible(threads));
      },
      kWithoutGil);
  module.def(
      "attention_rows",
      [](const std::string& isa, int threads, const py::kwargs& arguments) {
        Keywords given(arguments);
        const Logits logits = read_logits(given);
        const Rows rows = read_rows(given);
        const Pattern pattern = read_pattern(given);
        const NamedArrays statistics = given.other_arrays();
        const py::gil_scoped_release without_gil;
        run_rows(logits, rows, statistics, pattern, isa, interruptible(threads));
      },
      "isa"_a, "threads"_a);
}

void bind_backward(py::module_& module) {
  using namespace attention;
  module.def(
      "attention_backward",
      [](const std::string& isa, int threads, const py::kwargs& arguments) {
        Keywords given(arguments);
        const Logits logits = read_logits(given);
        const Backward backward{given.array("v"),          given.array("out"),     given.array("d_out"),
                                given.array("normaliser"), given.array("ablated"), given.array("dq"),
                                given.array("dk"),         given.array("dv"),      given.array("d_bias"),
                                given.array("delta")};
        given.require_all_read();
        const py::gil_scoped_release without_gil;
        run_backward(logits, backward, isa, interruptible(threads));
      },
      "isa"_a, "threads"_a);
}

// A dense [..., N] as [M, N].
Array as_rows(const Array& array) {
  if (array.dims <= 2) return array;
  Array rows{array.data, array.dtype, array.aligned, 2};
  const int last = array.dims - 1;
  rows.shape[0] = 1, rows.shape[1] = array.shape[last];
  rows.stride[1] = array.stride[last], rows.stride[0] = rows.stride[1] * rows.shape[1];
  for (int i = last - 1; i >= 0; rows.shape[0] *= array.shape[i--])
    require(array.shape[i] < 2 || array.stride[i] == rows.shape[0] * rows.stride[0], "rows must be dense");
  return rows;
}

void bind_linalg(py::module_& module) {
  using namespace linalg;
  using Isa = const std::string&;
  module.def("use_lapack", [](const py::dict& capsules) {
    use_lapack([&](const char* name) { return capsules[name].cast<py::capsule>().get_pointer(); });
  });
  module.def(
      "svd",
      [](Array left, Array right, Array u, Array s, Array vh, Isa isa, int threads) {
        run_svd(left, right, u, s, vh, isa, interruptible(threads));
      },
      kWithoutGil);
  module.def(
      "linear",
      [](Array x, Array weight, Array bias, Array coefficients, Array factor, Array out, Isa isa, int threads) {
        linear::run_linear({as_rows(x), weight, bias, coefficients, as_rows(factor), as_rows(out)}, isa,
                           interruptible(threads));
      },
      kWithoutGil);
  module.def(
      "r_factor", [](Array a, Array r, Isa isa, int threads) { run_r_factor(a, r, isa, interruptible(threads)); },
      kWithoutGil);
  module.def(
      "project",
      [](Array rows, Array basis, Array out, bool keep, Isa isa, int threads) {
        run_project(rows, basis, out, keep, isa, interruptible(threads));
      },
      kWithoutGil);
  module.def(
      "cosines",
      [](Array first, Array second, Array out, Isa isa, int threads) {
        run_cosines(first, second, out, isa, interruptible(threads));
      },
      kWithoutGil);
  module.def(
      "angles",
      [](Array first, Array second, Array out, Isa isa, int threads) {
        run_angles(first, second, out, isa, interruptible(threads));
      },
      kWithoutGil);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def("use_openmp", &use_openmp);
  bind_attention(module);
  bind_backward(module);
  bind_linalg(module);
}
