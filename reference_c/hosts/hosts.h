/* The conventions of docs/drop-ins.md as scalar C11. cffi reads this file after ../reference.h. */
#ifndef NQK_REFERENCE_HOSTS_H
#define NQK_REFERENCE_HOSTS_H

#include "../reference.h"

/* bitsandbytes.c. `levels` are by code, and `order` lists the codes by rising level. */

ref_status host_bitsandbytes_quantize(const float *x, int64_t count, int64_t length,
                                      const float *levels, const int32_t *order, float *peaks,
                                      uint8_t *data);
void host_bitsandbytes_dequantize(const uint8_t *data, int64_t count, int64_t length,
                                  const float *levels, const float *peaks, float *out);

/* coreml.c. `format` is the weight's or the scale's, and every double holds a value of it. */

ref_status host_coreml_quantize(const ref_float *format, const double *x, const ref_layout *layout,
                                const ref_codes *codes, double *scales, double *zero_points,
                                double *out);
/* Each element has its own scale and zero point. */
void host_coreml_dequantize(const ref_float *format, const float *codes, const double *scales,
                            const float *zero_points, int64_t count, double *out);

/* tinytorch.c */

ref_status host_tinytorch_quantize(const double *x, int64_t count, int8_t *codes, ref_grid *grid);
void host_tinytorch_dequantize(const double *codes, int64_t count, double scale, double zero_point,
                               float *out);

/* keras.c */

/* From an upper triangular R to U, where U R = I. `inverse` starts as zeros. */
void host_keras_invert(const float *factor, int64_t size, float *inverse);
/* Solves one row's columns `first` to `last`, and moves its later weights. `grids` has a scale, a
 * zero point and a highest code for each column. */
ref_status host_keras_block(float *row, const float *feedback, int64_t columns, int64_t first,
                            int64_t last, const float *grids, int32_t *codes);

#endif
