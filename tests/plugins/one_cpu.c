// A placer that gives every model one CPU. Setting a macro breaks it in one way.
#include <string.h>

#include "coreloom.h"

#ifndef ENTRY
#define ENTRY coreloom_plugin
#endif
#ifndef MAJOR
#define MAJOR CORELOOM_ABI_MAJOR
#endif
#ifndef MINOR
#define MINOR 0
#endif
#ifndef PLUGIN
#define PLUGIN &plugin
#endif
#ifndef PLACE
#define PLACE place
#endif
#ifndef GRANT_SIZE
#define GRANT_SIZE sizeof(CoreloomGrant)
#endif
#ifndef CPU
#define CPU 5
#endif
#ifndef HOLD
#define HOLD CORELOOM_HOLD_SHARED
#endif
#ifndef SUCCESS
#define SUCCESS true
#endif

// Defined nowhere.
uint32_t absent(void);

static bool place(const CoreloomPlaceRequest *request, CoreloomSink grants,
                  uint64_t *again_after_ns, CoreloomSink errors) {
  uint32_t cpu = CPU;
  CoreloomGrant grant = {.size = GRANT_SIZE, .cpus = {&cpu, 1}, .hold = HOLD};
  for (size_t i = 0; i < request->demand_count; i++) grants.put(grants.context, &grant);
  return SUCCESS;
}

static const void *extension(CoreloomText name) {
  static const CoreloomPlacer placer = {.size = sizeof placer, .place = PLACE};
  return name.len == 6 && memcmp(name.data, "placer", 6) == 0 ? &placer : NULL;
}

const CoreloomPlugin *ENTRY(const CoreloomHost *host) {
  static const CoreloomPlugin plugin = {
      .size = sizeof plugin,
      .major = MAJOR,
      .minor = MINOR,
      .name = CORELOOM_TEXT("OneCpu"),
      .summary = CORELOOM_TEXT("one CPU"),
      .extension = extension,
  };
  return PLUGIN;
}
