// Binds secrets and key pairs. _native.pyi documents these classes.

#ifndef XLA_PLUGIN_PYTHON_TRANSFER_SECRETS_H_
#define XLA_PLUGIN_PYTHON_TRANSFER_SECRETS_H_

#include <pybind11/pybind11.h>

namespace pocketpod::python {

void AddSecretClasses(pybind11::module_& module);

}  // namespace pocketpod::python

#endif  // XLA_PLUGIN_PYTHON_TRANSFER_SECRETS_H_
