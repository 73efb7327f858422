// The linear algebra's entry points: they check the arguments and share out the batch.
// All arrays of a call are float32, or all float64. Inputs may have any strides; outputs are dense. The arrays of
// run_svd, run_project and run_angles may lack leading axes, which then count as 1.
#pragma once

#include <string>

#include "matrix.h"
#include "parallel.h"

namespace headscope::linalg {

// The top R of the SVD of left [B, m, k] times right [B, k, n], or of left alone: u [B, m, R], s [B, R], vh [B, R, n].
// It is the transpose of vh that is dense. u and vh may be left out together.
void run_svd(Array left, Array right, Array u, Array s, Array vh, const std::string& isa, Threads threads);

// a [B, m, n] = Q r, with r [B, min(m, n), n].
void run_r_factor(Array a, Array r, const std::string& isa, Threads threads);

// out = the part of rows [B, n, d] inside (keep) or outside the orthonormal columns of basis [B, d, r].
void run_project(Array rows, Array basis, Array out, bool keep, const std::string& isa, Threads threads);

// For first [M, r, d] and second [N, s, d] with orthonormal rows, out [M, N, min(r, s)] = the cosines of the principal
// angles of every pair. Both are dense.
void run_cosines(Array first, Array second, Array out, const std::string& isa, Threads threads);

// For first [M, d, r] and second [N, d, s] with independent columns, out = the angles themselves. It is dense, and
// M or N may be left out of its shape where that is 1.
void run_angles(Array first, Array second, Array out, const std::string& isa, Threads threads);

}  // namespace headscope::linalg
