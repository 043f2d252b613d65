// What the stand-in libraries share. runtime.c defines it.
#pragma once

#include <cuda_runtime_api.h>

// `stream` is null for the default stream, and for an event that has none.
void dry_run_log(const void *stream, const char *format, ...);
void *dry_run_handle(void);
// The device on which these bytes lie within one live allocation, or else -1.
int dry_run_device_of(const void *pointer, size_t bytes);
void dry_run_register_kernel(const void *handle, const char *name);
cudaError_t dry_run_launch(const void *handle, dim3 grid, dim3 block, cudaStream_t stream);
