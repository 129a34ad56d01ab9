#include "common/refusal.h"

#include <stdexcept>

extern "C" __attribute__((weak, visibility("default"))) void* PyExc_ValueError;  // absent where there is no Python

// torch 2.16 turns every standard exception into RuntimeError, and the stable ABI has no way to throw c10::ValueError.
// Its handler does let torch/csrc/Exceptions.h's class of this name choose the type. That header needs Python, so this
// repeats all that the handler relies on: the name, and one virtual function after std::exception's.
namespace torch {

struct PyTorchError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
  virtual void* python_type() { return PyExc_ValueError; }
};

}  // namespace torch

void specops::throw_invalid_argument(const std::string& message) {
  if (&PyExc_ValueError) throw torch::PyTorchError(message);
  throw std::invalid_argument(message);
}
