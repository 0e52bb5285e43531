/* A libenv env: walk down a corridor to its far end.
 *
 *   cc -O2 -shared -fPIC -I "$(python -c 'import batchenv; print(batchenv.libenv.get_header_dir())')" \
 *      corridor.c -o libcorridor.so
 */
#include <string.h>

#include "libenv.h"

struct corridor {
    int num;
    int32_t length;
    struct libenv_buffers *buffers;
};

int libenv_version(void) { return LIBENV_VERSION; }

libenv_env *libenv_make(int num, const struct libenv_options options) {
    int32_t length = 5;
    for (int i = 0; i < options.count; i++) {
        const struct libenv_option *option = &options.items[i];
        if (strcmp(option->name, "length") || option->dtype != LIBENV_DTYPE_INT32 || option->count != 1)
            return NULL;
        length = *(int32_t *)option->data;
    }
    struct corridor *env = length > 0 ? malloc(sizeof *env) : NULL;
    if (env) *env = (struct corridor){num, length, NULL};
    return env;
}

static struct libenv_tensortype integer(const char *name, int32_t high) {
    struct libenv_tensortype type = {
        .scalar_type = LIBENV_SCALAR_TYPE_DISCRETE, .dtype = LIBENV_DTYPE_INT32, .high.int32 = high};
    strcpy(type.name, name);
    return type;
}

int libenv_get_tensortypes(libenv_env *handle, enum libenv_space_name name,
                           struct libenv_tensortype *types) {
    struct corridor *env = handle;
    if (types && name == LIBENV_SPACE_OBSERVATION) types[0] = integer("position", env->length - 1);
    if (types && name == LIBENV_SPACE_ACTION) types[0] = integer("forward", 1);
    if (types && name == LIBENV_SPACE_INFO) types[0] = integer("arrivals", INT32_MAX);
    return 1;
}

/* The buffers arrive zeroed, and hold all the state that this env has. */
void libenv_set_buffers(libenv_env *handle, struct libenv_buffers *buffers) {
    struct corridor *env = handle;
    env->buffers = buffers;
    memset(buffers->first, 1, env->num);
}

void libenv_act(libenv_env *handle) {
    struct corridor *env = handle;
    struct libenv_buffers *b = env->buffers;
    for (int row = 0; row < env->num; row++) {
        int32_t *position = b->ob[row], *arrivals = b->info[row], forward = *(int32_t *)b->ac[row];
        *position += forward ? 1 : -(*position > 0);
        bool arrived = *position == env->length;
        b->rew[row] = b->first[row] = arrived;
        *arrivals += arrived;
        if (arrived) *position = 0;
    }
}

void libenv_observe(libenv_env *handle) { (void)handle; /* act has done it all */ }

void libenv_close(libenv_env *handle) { free(handle); }

/* Not part of the ABI: reached through c_func_defs and call_c_func. */
LIBENV_API int corridor_length(libenv_env *handle) { return ((struct corridor *)handle)->length; }
