/* Runs a .gq file that takes one float32 matrix and gives one, with neither Python nor libtorch.
 *
 *   examples/c/build.sh run_program
 *   ./run_program model.gq ROWS COLUMNS < values.txt
 */
#include <graph_quant.h>
#include <stdio.h>
#include <stdlib.h>

static void fail(const char* message) {
  fprintf(stderr, "run_program: %s\n", message);
  exit(1);
}

int main(int argc, char** argv) {
  if (argc != 4) fail("usage: MODEL ROWS COLUMNS");
  if (gq_interface_version() < GQ_INTERFACE_VERSION) fail("the library is older than its header");
  gq_model* model = gq_open(argv[1], 0, 0);
  if (!model) fail(gq_last_error());

  const int rows = atoi(argv[2]), columns = atoi(argv[3]);
  float* values = rows > 0 && columns > 0 ? calloc(rows, columns * sizeof(float)) : NULL;
  if (!values) fail("ROWS and COLUMNS must be positive, and fit in memory");
  for (int64_t i = 0; i < (int64_t)rows * columns; ++i) {
    if (scanf("%f", &values[i]) != 1) fail("the input has too few numbers");
  }

  const gq_array input = {values, GQ_FLOAT32, 2, {rows, columns}};
  gq_array output;
  if (gq_run(model, &input, 1, &output, 1)) fail(gq_last_error());
  if (output.dtype != GQ_FLOAT32 || output.rank != 2) fail("the output is no float32 matrix");
  for (int64_t i = 0; i < output.shape[0] * output.shape[1]; ++i) {
    printf("%.9g%c", ((const float*)output.data)[i], (i + 1) % output.shape[1] ? ' ' : '\n');
  }
  gq_free(output.data);
  free(values);
  gq_close(model);
  return 0;
}
