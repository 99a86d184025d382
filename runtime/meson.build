runtime_api = files('api/context.c', 'api/entry.c', 'api/plan.c', 'api/state.c', 'api/status.c',
  'api/targets.c', 'api/weights.c')
runtime_sources = runtime_api + files(
  'api/libraries.c',
  'choice.c',
  'cuda/call.c',
  'cuda/context.c',
  'cuda/feed.c',
  'cuda/functions.c',
  'cuda/launch.c',
  'cuda/own_buffers.c',
  'cuda/run.c',
  'cuda/shared.c',
  'cuda/timing.c',
  'cuda/transfer.c',
  'cuda/transfer_kernels.c',
  'cuda/weights.c',
  'dispatch/dispatch.c',
  'failure.c',
  'loans.c',
  'generated/generated.c',
  'generated/kernel.c',
  'generated/tensor_map.c',
  'library/call.c',
  'library/common.c',
  'library/cublaslt/lt.c',
  'library/cublaslt/gemm.c',
  'library/cudnn/attention.c',
  'library/cudnn/conv.c',
  'library/cudnn/dnn.c',
  'library/cudnn/graph.c',
  'library/handles.c',
  'library/libraries.c',
  'library/loader.c',
  'library/relu.c',
  'message.c',
  'plan/contraction_views.c',
  'plan/entries.c',
  'plan/format.c',
  'plan/order.c',
  'plan/prepare.c',
  'plan/query.c',
  'plan/reader.c',
  'plan/shapes.c',
  'plan/sizes.c',
  'plan/state.c',
  'plan/step_kind.c',
  'plan/targets.c',
  'plan/verify.c',
)
runtime_needs = [cuda, threads, libdl, libm, libm, xxhash.partial_dependency(compile_args: true, includes: true)]
runtime_arguments = ['-ffunction-sections', '-fno-inline-functions'] # for its size
if get_option('fuzz')
  runtime_arguments += ['-O1', '-fsanitize-coverage-ignorelist=' + meson.project_source_root() / 'tests/fuzz/uncovered.txt']
endif
runtime_static = static_library('runtime', runtime_sources, include_directories: root, dependencies: runtime_needs,
  pic: true, gnu_symbol_visibility: 'hidden', c_args: runtime_arguments)
runtime = declare_dependency(include_directories: root, dependencies: runtime_needs, link_with: runtime_static)

# What applications link. It exports only what mpc.h declares.
runtime_soversion = '1'
mpcrt = declare_dependency(include_directories: include_directories('include'),
  link_with: shared_library('mpcrt', link_whole: runtime_static, dependencies: runtime_needs,
    link_args: '-Wl,--gc-sections', version: '1.0.0', soversion: runtime_soversion, install: true,
    install_rpath: cuda_rpath))
install_headers('include/mpc.h', subdir: 'mpcrt') # GNU MPC has an mpc.h too
