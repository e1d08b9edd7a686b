// A plugin in every role: it places on the highest CPU, splits into blocks of two, and takes any
// model to be Relu on one float32 input of two axes. With ENGINE, that device is an engine.
#include <stdlib.h>
#include <string.h>

#include "coreloom.h"

typedef struct {
  float *y;
  size_t dims[2];
  bool has_stepped;
} Request;

static bool is(CoreloomText text, const char *expected) {
  return text.len == strlen(expected) && memcmp(text.data, expected, text.len) == 0;
}

static bool fail(CoreloomSink errors) {
  CoreloomError error = {.size = sizeof error, .message = CORELOOM_TEXT("Whole was misinformed")};
  errors.put(errors.context, &error);
  return false;
}

static bool open(CoreloomText options, CoreloomText folder, void **instance, CoreloomSink errors) {
  *instance = malloc(1);
  return is(options, "(answer: 42)") || fail(errors);
}

static bool place(const CoreloomPlaceRequest *request, CoreloomSink grants,
                  uint64_t *again_after_ns, CoreloomSink errors) {
  const CoreloomMachine *machine = request->machine;
  const CoreloomCpu *last = machine->cpus[machine->cpu_count - 1];
  uint32_t cpu = request->shareable.ids[request->shareable.len - 1];
  if (last->id < cpu || last->speed <= 0 || request->demand_count != 1) return fail(errors);
  const CoreloomDemand *demand = request->demands[0];
  if (!is(demand->name, "m") || demand->priority != CORELOOM_PRIORITY_HIGH) return fail(errors);
  CoreloomGrant grant = {
      .size = sizeof grant,
      .cpus = {&cpu, 1},
      .reason = CORELOOM_TEXT("it is the highest"),
  };
  grants.put(grants.context, &grant);
  return true;
}

static bool split(void *instance, const CoreloomLoop *work, const CoreloomTier *const *tiers,
                  size_t tier_count, CoreloomSink shares, CoreloomSink errors) {
  for (size_t i = 0; i < tier_count; i++) {
    CoreloomShare share = {
        .size = sizeof share, .workers = tiers[i]->workers, .block = 2, .min_block = 2};
    shares.put(shares.context, &share);
  }
  return true;
}

static void let_go(CoreloomBuffer buffer) {
  if (buffer.release) buffer.release(buffer.owner);
}

static bool read_model(const CoreloomModel *model, CoreloomSink errors) {
  for (size_t i = 0; i < model->weight_count; i++) let_go(model->weights[i].data);
  let_go(model->proto);
  return model->proto.len > 0 || fail(errors);
}

static bool query(void *instance, const CoreloomModel *model, CoreloomSink refusals,
                  CoreloomSink errors) {
  return read_model(model, errors);
}

static bool estimate(void *instance, const CoreloomModel *model, uint64_t *bytes,
                     CoreloomSink errors) {
  *bytes = 4242;
  return read_model(model, errors);
}

static bool compile(void *instance, const CoreloomModel *model, const CoreloomSetting *setting,
                    CoreloomSink compiled, CoreloomSink errors) {
  if (!read_model(model, errors)) return false;
  if (setting->cpus.len != 1 || setting->priority != CORELOOM_PRIORITY_HIGH) return fail(errors);
  CoreloomCompiled result = {.size = sizeof result, .handle = malloc(1), .concurrency = 1};
  compiled.put(compiled.context, &result);
  return true;
}

static bool describe(void *instance, const CoreloomModel *model, const CoreloomSetting *setting,
                     const CoreloomShape *shapes, size_t shape_count, CoreloomSink steps,
                     uint64_t *working_bytes, CoreloomSink errors) {
  CoreloomStep step = {.size = sizeof step, .units = shapes[0].dims[0] * shapes[0].dims[1]};
  steps.put(steps.context, &step);
  return read_model(model, errors);
}

// The input is copied to where the output will be, and then rectified in place.
static Request *take(const CoreloomTensor *input) {
  Request *request = calloc(1, sizeof *request);
  memcpy(request->dims, input->shape.dims, sizeof request->dims);
  request->y = memcpy(malloc(input->data.len), input->data.data, input->data.len);
  let_go(input->data);
  return request;
}

static void rectify(Request *request, size_t start, size_t end) {
  for (size_t i = start; i < end; i++) request->y[i] = request->y[i] > 0 ? request->y[i] : 0;
}

static CoreloomTensor give(Request *request) {
  size_t len = request->dims[0] * request->dims[1] * sizeof(float);
  CoreloomBuffer data = {(const uint8_t *)request->y, len, request->y, free};
  request->y = NULL;
  return (CoreloomTensor){
      .size = sizeof(CoreloomTensor), .dtype = 1, .shape = {request->dims, 2}, .data = data};
}

static bool begin(void *program, const CoreloomTensor *const *inputs, size_t input_count,
                  CoreloomBudget budget, void **request, CoreloomSink errors) {
  if (!budget.reserve(budget.context, inputs[0]->data.len)) return fail(errors);
  *request = take(inputs[0]);
  return true;
}

static bool next(void *state, CoreloomSink steps, CoreloomSink outputs, CoreloomSink errors) {
  Request *request = state;
  if (request->has_stepped) {
    CoreloomTensor output = give(request);
    outputs.put(outputs.context, &output);
    return true;
  }
  CoreloomStep step = {
      .size = sizeof step, .units = request->dims[0] * request->dims[1], .scratch_bytes = 100};
  steps.put(steps.context, &step);
  return request->has_stepped = true;
}

static bool run(void *request, size_t start, size_t end, uint8_t *scratch, size_t scratch_bytes,
                CoreloomSink errors) {
  rectify(request, start, end);
  return (end - start == 2 && scratch_bytes >= 100) || fail(errors);
}

static void end(void *request) {
  free(((Request *)request)->y);
  free(request);
}

static void start(void *session, uint64_t run_id, const CoreloomTensor *const *inputs,
                  size_t input_count, CoreloomCompletion completion) {
  Request *request = take(inputs[0]);
  rectify(request, 0, request->dims[0] * request->dims[1]);
  CoreloomTensor output = give(request);
  const CoreloomTensor *outputs = &output;
  completion.finish(completion.context, &outputs, 1, NULL);
  end(request);
}

static const void *extension(CoreloomText name) {
  static const CoreloomPlacer placer = {.size = sizeof placer, .precedence = 500, .place = place};
  static const CoreloomSplitter splitter = {.size = sizeof splitter, .split = split};
  static const CoreloomDevice device = {
      .size = sizeof device, .query = query, .estimate = estimate};
  if (is(name, "placer")) return &placer;
  if (is(name, "splitter")) return &splitter;
  if (is(name, "device")) return &device;
#ifdef ENGINE
  static const CoreloomEngine engine = {
      .size = sizeof engine, .compile = compile, .release = free, .start = start};
  return is(name, "engine") ? &engine : NULL;
#else
  static const CoreloomSteps steps = {
      .size = sizeof steps, .compile = compile, .release = free, .describe = describe,
      .begin = begin, .next = next, .run = run, .end = end};
  return is(name, "steps") ? &steps : NULL;
#endif
}

const CoreloomPlugin *coreloom_plugin(const CoreloomHost *host) {
  static const CoreloomPlugin plugin = {
      .size = sizeof plugin,
      .major = CORELOOM_ABI_MAJOR,
      .minor = CORELOOM_ABI_MINOR,
      .name = CORELOOM_TEXT("Whole"),
      .summary = CORELOOM_TEXT("every role"),
      .open = open,
      .close = free,
      .extension = extension,
  };
  host->log(CORELOOM_LOG_DEBUG, plugin.summary);
  return &plugin;
}
