"""The runtime: devices, caches, plans, the autotuner and the execution of graphs. This package is private.

Each part imports only those before it:

    cache, array, base_device   the disk cache, `DeviceArray`, and the interface of a device
    opencl/                     drivers, buffers and programs
    planning/                   from a specialised stage to a plan spec
    launch/                     a plan spec bound to kernels and buffers
    autotune/                   the search for the fastest schedules
    execution/                  a whole graph, as stages and control flow
    link, devices               the entry points: compiling a graph, and opening a device
"""
