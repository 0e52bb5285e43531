/* Version 1 of the libenv ABI: a batch of environments in a shared library.
 *
 * The caller owns every buffer, and the library writes into them in place. The calls come in this
 * order: version, make, get_tensortypes, set_buffers, then any run of observe and act, and close.
 * One handle is used by one thread at a time, but different handles may be used at once.
 */
#ifndef LIBENV_H
#define LIBENV_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef _WIN32
#define LIBENV_API __declspec(dllexport)
#else
#define LIBENV_API __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* DECLARATIONS: cffi reads from here to the next such word. */

#define LIBENV_VERSION 1
#define LIBENV_MAX_NAME_LEN 128
#define LIBENV_MAX_NDIM 16

typedef void libenv_env;

enum libenv_dtype {
    LIBENV_DTYPE_UNUSED = 0,
    LIBENV_DTYPE_UINT8 = 1,
    LIBENV_DTYPE_INT32 = 2,
    LIBENV_DTYPE_FLOAT32 = 3,
};

enum libenv_scalar_type {
    LIBENV_SCALAR_TYPE_UNUSED = 0,
    LIBENV_SCALAR_TYPE_REAL = 1,     /* with FLOAT32 */
    LIBENV_SCALAR_TYPE_DISCRETE = 2, /* with UINT8 or INT32 */
};

enum libenv_space_name {
    LIBENV_SPACE_UNUSED = 0,
    LIBENV_SPACE_OBSERVATION = 1,
    LIBENV_SPACE_ACTION = 2,
    LIBENV_SPACE_INFO = 3,
};

union libenv_value {
    uint8_t uint8;
    int32_t int32;
    float float32;
};

/* One named array of one row. A space is a list of these. Both bounds are inclusive. */
struct libenv_tensortype {
    char name[LIBENV_MAX_NAME_LEN];
    enum libenv_scalar_type scalar_type;
    enum libenv_dtype dtype;
    int shape[LIBENV_MAX_NDIM];
    int ndim;
    union libenv_value low;
    union libenv_value high;
};

/* `count` values of `dtype`, valid until libenv_close. Text is UINT8, and so is a bool. */
struct libenv_option {
    char name[LIBENV_MAX_NAME_LEN];
    enum libenv_dtype dtype;
    int count;
    void *data;
};

struct libenv_options {
    struct libenv_option *items;
    int count;
};

/* In ob, info and ac, tensor t of row r is at index t * num + r. In rew and first, row r is at r. */
struct libenv_buffers {
    void **ob;
    float *rew;
    uint8_t *first;
    void **info;
    void **ac;
};

/* DECLARATIONS of functions follow. Define NO_PROTOTYPE to leave them out. */
#ifndef NO_PROTOTYPE

/* Return LIBENV_VERSION. */
LIBENV_API int libenv_version(void);

/* Create `num` rows, each at the start of an episode. NULL means that the options were refused. */
LIBENV_API libenv_env *libenv_make(int num, const struct libenv_options options);

/* Return the number of tensors in a space, and describe them in `types` unless that is NULL. */
LIBENV_API int libenv_get_tensortypes(libenv_env *handle, enum libenv_space_name name,
                                      struct libenv_tensortype *types);

/* Remember where to read and write. `bufs` and all it points to stay valid until libenv_close. */
LIBENV_API void libenv_set_buffers(libenv_env *handle, struct libenv_buffers *bufs);

/* Finish any step in progress. On return, ob, rew, first and info must be up to date. */
LIBENV_API void libenv_observe(libenv_env *handle);

/* Read ac, which may change after the return, and start a step. A row whose episode ends begins the
 * next one at once, and sets first. */
LIBENV_API void libenv_act(libenv_env *handle);

LIBENV_API void libenv_close(libenv_env *handle);

#endif
/* DECLARATIONS end here. */

#ifdef __cplusplus
}
#endif
#endif
