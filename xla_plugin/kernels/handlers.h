#ifndef XLA_PLUGIN_KERNELS_HANDLERS_H_
#define XLA_PLUGIN_KERNELS_HANDLERS_H_

#include "xla/ffi/api/c_api.h"

// The FFI handlers through which XLA:CPU's code for a Pallas kernel reaches its Run.
//
// Every call takes the run's handle and returns it anew, which keeps the calls in order. Its
// `words` are an attribute, in which the int32 scalars among its operands fill the places that
// `holes` lists. A fault is never an error of the call, since XLA would then leave other devices in
// a collective.
namespace pocketpod::kernels {

// Starts a run, and returns its handle.
XLA_FFI_Error* BeginHandler(XLA_FFI_CallFrame* frame);

// Applies an operation, or returns zeros if no run has the handle. "end" also frees the run.
XLA_FFI_Error* OperationHandler(XLA_FFI_CallFrame* frame);

}  // namespace pocketpod::kernels

#endif  // XLA_PLUGIN_KERNELS_HANDLERS_H_
