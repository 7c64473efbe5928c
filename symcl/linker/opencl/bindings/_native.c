/* Kernel objects and command lists that call OpenCL directly. _native.pyi documents the interface.
 *
 * The module links to no OpenCL library and needs no OpenCL header: `bind` is given the entry points of the ICD loader
 * that pyopencl uses. Queues, buffers and events are pyopencl's objects, whose `int_ptr` is the OpenCL handle.
 *
 * Every call holds the GIL, because NVIDIA's driver has crashed when one thread launched while another flushed.
 */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>

#ifdef _WIN32
#define CL_API_CALL __stdcall
#else
#define CL_API_CALL
#endif

typedef int32_t cl_int;
typedef uint32_t cl_uint;
typedef void *cl_handle; /* each OpenCL object is an opaque pointer */

typedef cl_handle(CL_API_CALL *CreateKernel)(cl_handle program, const char *name, cl_int *status);
typedef cl_int(CL_API_CALL *ReleaseKernel)(cl_handle kernel);
typedef cl_int(CL_API_CALL *SetKernelArg)(cl_handle kernel, cl_uint position, size_t size, const void *value);
typedef cl_int(CL_API_CALL *EnqueueNDRangeKernel)(cl_handle queue, cl_handle kernel, cl_uint dimensions,
                                                  const size_t *offset, const size_t *global_size,
                                                  const size_t *group_size, cl_uint wait_count,
                                                  const cl_handle *wait_list, cl_handle *event);

static CreateKernel clCreateKernel;
static ReleaseKernel clReleaseKernel;
static SetKernelArg clSetKernelArg;
static EnqueueNDRangeKernel clEnqueueNDRangeKernel;

static PyObject *error_type;  /* called with the name of a function and its status */
static PyObject *adopt_event; /* pyopencl.Event.from_int_ptr */
static PyObject *int_ptr_name;
static PyObject *kernel_type;

/* Functions that return an int give 0, or -1 with an exception set. */

static int check(const char *function, cl_int status) {
    if (status == 0) return 0;
    PyObject *error = PyObject_CallFunction(error_type, "si", function, (int)status);
    if (error) {
        PyErr_SetObject(error_type, error);
        Py_DECREF(error);
    }
    return -1;
}

static int get_handle(PyObject *object, cl_handle *handle) {
    PyObject *address = PyObject_GetAttr(object, int_ptr_name);
    if (!address) return -1;
    *handle = PyLong_AsVoidPtr(address);
    Py_DECREF(address);
    return !*handle && PyErr_Occurred() ? -1 : 0;
}

/* The handles of a list, which must have `count` objects. */
static int get_handles(PyObject *list, Py_ssize_t count, cl_handle *handles) {
    if (!PyList_Check(list) || PyList_Size(list) != count) {
        PyErr_Format(PyExc_ValueError, "Expected a list of %zd OpenCL objects.", count);
        return -1;
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *object = PyList_GetItem(list, i);
        if (!object || get_handle(object, &handles[i])) return -1;
    }
    return 0;
}

/* A pyopencl.Event that takes over our reference to the handle. */
static PyObject *new_event(cl_handle event) {
    return PyObject_CallFunction(adopt_event, "NO", PyLong_FromVoidPtr(event), Py_False);
}

static void free_instance(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF((PyObject *)type);
}

/* NativeKernel */

typedef struct {
    PyObject_HEAD
    cl_handle handle;
} Kernel;

static PyObject *kernel_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"program", "name", NULL};
    PyObject *program;
    const char *name;
    cl_handle program_handle;
    cl_int status = 0;
    if (!clCreateKernel) return PyErr_Format(PyExc_RuntimeError, "Call bind() first.");
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "Os", names, &program, &name)) return NULL;
    if (get_handle(program, &program_handle)) return NULL;
    Kernel *self = (Kernel *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->handle = clCreateKernel(program_handle, name, &status);
    if (check("clCreateKernel", status)) Py_CLEAR(self);
    return (PyObject *)self;
}

static void kernel_dealloc(PyObject *self) {
    if (((Kernel *)self)->handle) clReleaseKernel(((Kernel *)self)->handle);
    free_instance(self);
}

static int expect_position_and_value(Py_ssize_t count) {
    if (count == 2) return 0;
    PyErr_SetString(PyExc_TypeError, "Expected a position and a value.");
    return -1;
}

static PyObject *set_argument(PyObject *self, PyObject *position, size_t size, const void *value) {
    long number = PyLong_AsLong(position);
    if (number == -1 && PyErr_Occurred()) return NULL;
    if (check("clSetKernelArg", clSetKernelArg(((Kernel *)self)->handle, (cl_uint)number, size, value))) return NULL;
    Py_RETURN_NONE;
}

static PyObject *kernel_set_buffer(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    cl_handle buffer;
    if (expect_position_and_value(count) || get_handle(args[1], &buffer)) return NULL;
    return set_argument(self, args[0], sizeof buffer, &buffer);
}

static PyObject *kernel_set_bytes(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    char *bytes;
    Py_ssize_t size;
    if (expect_position_and_value(count) || PyBytes_AsStringAndSize(args[1], &bytes, &size)) return NULL;
    return set_argument(self, args[0], (size_t)size, bytes);
}

static PyObject *kernel_enqueue(PyObject *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"queue", "global_size", "group_size", "wait_for", NULL};
    PyObject *queue, *wait_for = Py_None;
    Py_ssize_t global, group;
    cl_handle queue_handle, event, *wait_list = NULL;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "Onn|O", names, &queue, &global, &group, &wait_for)) return NULL;
    Py_ssize_t wait_count = wait_for == Py_None ? 0 : PyObject_Size(wait_for);
    if (wait_count < 0 || get_handle(queue, &queue_handle)) return NULL;
    if (wait_count && !(wait_list = PyMem_Calloc((size_t)wait_count, sizeof *wait_list))) return PyErr_NoMemory();

    const size_t global_size = (size_t)global, group_size = (size_t)group;
    int failed = wait_count && get_handles(wait_for, wait_count, wait_list);
    if (!failed) {
        cl_int status = clEnqueueNDRangeKernel(queue_handle, ((Kernel *)self)->handle, 1, NULL, &global_size,
                                               &group_size, (cl_uint)wait_count, wait_list, &event);
        failed = check("clEnqueueNDRangeKernel", status);
    }
    PyMem_Free(wait_list);
    return failed ? NULL : new_event(event);
}

#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

static PyMethodDef kernel_methods[] = {
    {"set_buffer", METHOD(kernel_set_buffer), METH_FASTCALL, NULL},
    {"set_bytes", METHOD(kernel_set_bytes), METH_FASTCALL, NULL},
    {"enqueue", METHOD(kernel_enqueue), METH_VARARGS | METH_KEYWORDS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot kernel_slots[] = {
    {Py_tp_new, (void *)kernel_new},
    {Py_tp_dealloc, (void *)kernel_dealloc},
    {Py_tp_methods, kernel_methods},
    {0, NULL},
};

static PyType_Spec kernel_spec = {
    "symcl.linker.opencl.bindings._native.NativeKernel", sizeof(Kernel), 0, Py_TPFLAGS_DEFAULT, kernel_slots,
};

/* CommandList */

typedef struct {
    cl_handle kernel;
    size_t global_size, group_size;
} Launch;

/* A kernel argument that takes one of a call's buffers. */
typedef struct {
    cl_handle kernel;
    cl_uint position;
    Py_ssize_t buffer;
} Binding;

typedef struct {
    PyObject_HEAD
    PyObject *queue, *kernels; /* keep the handles below valid */
    PyObject *event;           /* of the launch `event_launch`, or NULL */
    cl_handle queue_handle;
    Py_ssize_t launch_count, binding_count, buffer_count, event_launch;
    Launch *launches;
    Binding *bindings;
    cl_handle *buffers;
} CommandList;

static int read_kernels(CommandList *self) {
    for (Py_ssize_t i = 0; i < self->launch_count; i++) {
        PyObject *kernel = PyTuple_GetItem(self->kernels, i);
        if (!PyObject_TypeCheck(kernel, (PyTypeObject *)kernel_type)) {
            PyErr_SetString(PyExc_TypeError, "A command list takes this module's kernels.");
            return -1;
        }
        self->launches[i].kernel = ((Kernel *)kernel)->handle;
    }
    return 0;
}

static int read_bindings(CommandList *self, PyObject *bindings) {
    for (Py_ssize_t i = 0; i < self->binding_count; i++) {
        Py_ssize_t launch, buffer;
        unsigned position;
        if (!PyArg_Parse(PyTuple_GetItem(bindings, i), "(nIn)", &launch, &position, &buffer)) return -1;
        if (launch < 0 || launch >= self->launch_count || buffer < 0 || buffer >= self->buffer_count) {
            PyErr_SetString(PyExc_IndexError, "A binding names a launch or a buffer that does not exist.");
            return -1;
        }
        self->bindings[i] = (Binding){self->launches[launch].kernel, position, buffer};
    }
    return 0;
}

static PyObject *list_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"queue", "kernels", "bindings", "buffer_count", "event_launch", NULL};
    PyObject *queue, *kernels, *bindings;
    Py_ssize_t buffer_count, event_launch;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "OO!O!nn", names, &queue, &PyTuple_Type, &kernels, &PyTuple_Type,
                                     &bindings, &buffer_count, &event_launch))
        return NULL;
    CommandList *self = (CommandList *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->queue = Py_NewRef(queue);
    self->kernels = Py_NewRef(kernels);
    self->launch_count = PyTuple_Size(kernels);
    self->binding_count = PyTuple_Size(bindings);
    self->buffer_count = buffer_count;
    self->event_launch = event_launch;
    self->launches = PyMem_Calloc((size_t)self->launch_count, sizeof(Launch));
    self->bindings = PyMem_Calloc((size_t)self->binding_count, sizeof(Binding));
    self->buffers = PyMem_Calloc((size_t)buffer_count, sizeof(cl_handle));
    if (!self->launches || !self->bindings || !self->buffers) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    if (get_handle(queue, &self->queue_handle) || read_kernels(self) || read_bindings(self, bindings)) Py_CLEAR(self);
    return (PyObject *)self;
}

static void list_dealloc(PyObject *object) {
    CommandList *self = (CommandList *)object;
    PyMem_Free(self->launches);
    PyMem_Free(self->bindings);
    PyMem_Free(self->buffers);
    Py_XDECREF(self->event);
    Py_XDECREF(self->kernels);
    Py_XDECREF(self->queue);
    free_instance(object);
}

static PyObject *list_resize(PyObject *object, PyObject *sizes) {
    CommandList *self = (CommandList *)object;
    if (!PyList_Check(sizes) || PyList_Size(sizes) != self->launch_count)
        return PyErr_Format(PyExc_ValueError, "Expected a list of %zd pairs of sizes.", self->launch_count);
    for (Py_ssize_t i = 0; i < self->launch_count; i++) {
        PyObject *pair = PyList_GetItem(sizes, i);
        Py_ssize_t global, group;
        if (!pair || !PyArg_Parse(pair, "(nn)", &global, &group)) return NULL;
        self->launches[i].global_size = (size_t)global;
        self->launches[i].group_size = (size_t)group;
    }
    Py_RETURN_NONE;
}

static PyObject *launch_range(CommandList *self, Py_ssize_t first, Py_ssize_t stop) {
    for (Py_ssize_t i = first; i < stop && i < self->launch_count; i++) {
        const Launch *launch = &self->launches[i];
        cl_handle handle = NULL;
        cl_int status = clEnqueueNDRangeKernel(self->queue_handle, launch->kernel, 1, NULL, &launch->global_size,
                                               &launch->group_size, 0, NULL, i == self->event_launch ? &handle : NULL);
        if (check("clEnqueueNDRangeKernel", status)) return NULL;
        if (handle) {
            PyObject *event = new_event(handle), *previous = self->event;
            if (!event) return NULL;
            self->event = event;
            Py_XDECREF(previous);
        }
    }
    Py_RETURN_NONE;
}

static PyObject *list_run(PyObject *object, PyObject *args) {
    CommandList *self = (CommandList *)object;
    PyObject *buffers;
    Py_ssize_t stop = self->launch_count;
    if (!PyArg_ParseTuple(args, "O|n", &buffers, &stop)) return NULL;
    if (get_handles(buffers, self->buffer_count, self->buffers)) return NULL;
    for (Py_ssize_t i = 0; i < self->binding_count; i++) {
        const Binding *binding = &self->bindings[i];
        cl_int status =
            clSetKernelArg(binding->kernel, binding->position, sizeof(cl_handle), &self->buffers[binding->buffer]);
        if (check("clSetKernelArg", status)) return NULL;
    }
    return launch_range(self, 0, stop);
}

static PyObject *list_launch(PyObject *self, PyObject *argument) {
    Py_ssize_t first = PyLong_AsSsize_t(argument);
    if (first >= 0) return launch_range((CommandList *)self, first, PY_SSIZE_T_MAX);
    return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_IndexError, "There is no launch %zd.", first);
}

static PyObject *list_event(PyObject *self, void *closure) {
    (void)closure;
    PyObject *event = ((CommandList *)self)->event;
    return Py_NewRef(event ? event : Py_None);
}

static PyMethodDef list_methods[] = {
    {"resize", list_resize, METH_O, NULL},
    {"run", list_run, METH_VARARGS, NULL},
    {"launch", list_launch, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyGetSetDef list_properties[] = {
    {"event", list_event, NULL, NULL, NULL},
    {NULL, NULL, NULL, NULL, NULL},
};

static PyType_Slot list_slots[] = {
    {Py_tp_new, (void *)list_new},
    {Py_tp_dealloc, (void *)list_dealloc},
    {Py_tp_methods, list_methods},
    {Py_tp_getset, list_properties},
    {0, NULL},
};

static PyType_Spec list_spec = {
    "symcl.linker.opencl.bindings._native.CommandList", sizeof(CommandList), 0, Py_TPFLAGS_DEFAULT, list_slots,
};

/* The module */

static PyObject *bind_library(PyObject *module, PyObject *args, PyObject *keywords) {
    static char *names[] = {
        "error_type", "adopt_event", "clCreateKernel", "clReleaseKernel", "clSetKernelArg", "clEnqueueNDRangeKernel",
        NULL,
    };
    PyObject *error, *adopt;
    unsigned long long create, release, set, enqueue;
    (void)module;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "OOKKKK", names, &error, &adopt, &create, &release, &set,
                                     &enqueue))
        return NULL;
    error_type = Py_NewRef(error);
    adopt_event = Py_NewRef(adopt);
    clCreateKernel = (CreateKernel)(uintptr_t)create;
    clReleaseKernel = (ReleaseKernel)(uintptr_t)release;
    clSetKernelArg = (SetKernelArg)(uintptr_t)set;
    clEnqueueNDRangeKernel = (EnqueueNDRangeKernel)(uintptr_t)enqueue;
    Py_RETURN_NONE;
}

static PyMethodDef module_methods[] = {
    {"bind", METHOD(bind_library), METH_VARARGS | METH_KEYWORDS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef module_definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = module_methods,
};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&module_definition), *list_type = NULL;
    int is_ready = module && (int_ptr_name = PyUnicode_InternFromString("int_ptr")) &&
                   (kernel_type = PyType_FromSpec(&kernel_spec)) && (list_type = PyType_FromSpec(&list_spec)) &&
                   PyModule_AddObjectRef(module, "NativeKernel", kernel_type) == 0 &&
                   PyModule_AddObjectRef(module, "CommandList", list_type) == 0;
    Py_XDECREF(list_type);
    if (!is_ready) Py_CLEAR(module);
    return module;
}
