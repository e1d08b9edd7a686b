// Preloaded, it lets a test say how many more threads may start before one cannot.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>

atomic_int starts_before_failure = -1;

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*main)(void *),
                   void *argument) {
  if (atomic_fetch_sub(&starts_before_failure, 1) == 0) return EAGAIN;
  __typeof__(pthread_create) *create = dlsym(RTLD_NEXT, "pthread_create");
  return create(thread, attributes, main, argument);
}
