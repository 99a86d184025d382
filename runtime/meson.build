runtime_api = files('api/context.c', 'api/plan.c', 'api/status.c')
runtime_sources = runtime_api + files(
  'cuda/call.c',
  'cuda/context.c',
  'cuda/feed.c',
  'cuda/launch.c',
  'cuda/run.c',
  'cuda/shared.c',
  'cuda/timing.c',
  'cuda/transfer.c',
  'cuda/transfer_kernels.c',
  'failure.c',
  'heavy_views.c',
  'library/common.c',
  'library/dnn.c',
  'library/dnn_attention.c',
  'library/dnn_conv.c',
  'library/dnn_graph.c',
  'library/generated.c',
  'library/handles.c',
  'library/kernel.c',
  'library/library.c',
  'library/lt.c',
  'library/product.c',
  'library/tensor_map.c',
  'plan_format.c',
  'plan_order.c',
  'plan_query.c',
  'plan_reader.c',
  'plan_shapes.c',
  'plan_state.c',
  'plan_verify.c',
)
runtime_needs = [cuda, threads, libdl, xxhash.partial_dependency(compile_args: true, includes: true)]
runtime_static = static_library('runtime', runtime_sources, include_directories: root, dependencies: runtime_needs,
  pic: true, gnu_symbol_visibility: 'hidden', c_args: '-ffunction-sections')
runtime = declare_dependency(include_directories: root, dependencies: runtime_needs, link_with: runtime_static)

# What applications link. It exports only what mpc.h declares.
runtime_soversion = '1'
mpcrt = declare_dependency(include_directories: include_directories('include'),
  link_with: shared_library('mpcrt', link_whole: runtime_static, dependencies: runtime_needs,
    link_args: '-Wl,--gc-sections', version: '1.0.0', soversion: runtime_soversion, install: true,
    install_rpath: cuda_rpath))
install_headers('include/mpc.h', subdir: 'mpcrt') # GNU MPC has an mpc.h too
