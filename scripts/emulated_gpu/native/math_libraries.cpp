// cuBLAS and cuDNN, as far as their callers read answers. Their other functions just succeed.
#include <cublasLt.h>
#include <cublas_v2.h>
#include <cudnn.h>

#include "emulator.h"

using namespace emulator;

namespace {

// Callers set a handle's stream just before they use it.
thread_local Stream handle_stream;

template <class Handle>
void make(Handle* handle) {
  static char placeholder;
  *handle = Handle(&placeholder);
}

}  // namespace

// What the generated stand-ins of the libraries' matmuls call.
extern "C" int emulated_gpu_launch(const char* function) { return launch(function, handle_stream); }

cublasStatus_t cublasCreate(cublasHandle_t* handle) { return make(handle), CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return make(handle), CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasSetStream(cublasHandle_t, Stream stream) {
  return handle_stream = stream, CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t* results, int* count) {
  return results[0] = {}, *count = 1, CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t, const void*, const void*,
                              cublasLtMatrixLayout_t, const void*, cublasLtMatrixLayout_t,
                              const void*, const void*, cublasLtMatrixLayout_t, void*,
                              cublasLtMatrixLayout_t, const cublasLtMatmulAlgo_t*, void*, size_t,
                              Stream stream) {
  return launch("cublasLtMatmul", stream) ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}

size_t cudnnGetCudartVersion() { return CUDART_VERSION; }
cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) { return make(handle), CUDNN_STATUS_SUCCESS; }
cudnnStatus_t cudnnSetStream(cudnnHandle_t, Stream stream) {
  return handle_stream = stream, CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnGetStream(cudnnHandle_t, Stream* stream) {
  return *stream = handle_stream, CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t,
                                           cudnnBackendDescriptor_t* descriptor) {
  return make(descriptor), CUDNN_STATUS_SUCCESS;
}

// Every graph has one engine, with no notes, no knobs and no workspace.
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t, int64_t* count,
                                       void* values) {
  bool none = type == CUDNN_TYPE_NUMERICAL_NOTE || type == CUDNN_TYPE_BEHAVIOR_NOTE ||
              type == CUDNN_TYPE_CHAR || name == CUDNN_ATTR_ENGINE_KNOB_INFO ||
              name == CUDNN_ATTR_ENGINECFG_KNOB_CHOICES;
  if (count) *count = !none;
  if (values && type == CUDNN_TYPE_INT64) *(int64_t*)values = 0;
  if (values && type == CUDNN_TYPE_INT32) *(int32_t*)values = 0;
  return CUDNN_STATUS_SUCCESS;
}
