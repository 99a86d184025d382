executable('evaluate_dump', 'support/evaluate_dump.c', dependencies: frontend) # for test_reference.py
# Needs no cmocka, so that it can be built for a GPU machine that has none. It is skipped without a GPU.
test('gpu_libraries', executable('gpu_libraries', 'gpu/libraries.c', dependencies: compiler), suite: 'gpu',
  is_parallel: false, env: {'MPC_CACHE_DIR': meson.current_build_dir() / 'cache'}, timeout: 300)
test('gpu_tensorcore', executable('gpu_tensorcore', 'gpu/tensorcore.c', dependencies: compiler), suite: 'gpu',
  is_parallel: false, env: {'MPC_CACHE_DIR': meson.current_build_dir() / 'cache'}, timeout: 900)
test('gpu_service', executable('gpu_service', 'gpu/service.c', dependencies: [mpcrt, cuda, threads]), args: mpc,
  suite: 'gpu', is_parallel: false, workdir: meson.project_source_root(),
  env: {'MPC_CACHE_DIR': meson.current_build_dir() / 'cache'}, timeout: 300)

shared_module('fail_output', 'support/fail_output.c', override_options: 'b_sanitize=none') # for test_faults.py
subdir('support/absent_cublaslt')
subdir('fuzz')

cmocka = dependency('cmocka', required: get_option('tests'))
if not cmocka.found()
  subdir_done()
endif

# The runtime's tests write their plans, but need no more of the compiler than that.
sample_plan = declare_dependency(dependencies: [base, runtime],
  link_with: static_library('sample_plan', 'unit/runtime/sample.c', '../compiler/plan_writer.c', dependencies: base))
mock_gpu = declare_dependency(sources: 'unit/runtime/mock_gpu.c',
  link_args: '-Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc')
simulated_libraries = declare_dependency(link_args: [
  '-Wl,--wrap=cudaGetDevice,--wrap=cudaStreamSynchronize,--wrap=library_list,--wrap=dispatch_load,--wrap=dispatch_unload',
  '-Wl,--wrap=dispatch_workspace_bytes,--wrap=dispatch_launch,--wrap=seconds_now'])
emulation = declare_dependency(dependencies: compiler,
  sources: embed.process('support/emulated_cluster.h', 'support/emulated_device.cuh', '../runtime/generated/launch.h'))

executable('mpc_emulating', 'support/mpc_emulating.c', '../compiler/cli/main.c', dependencies: [cli, emulation, cmocka],
  link_args: '-Wl,--wrap=fused_kernels_for,--wrap=fused_choice,--wrap=host_run_fused') # for test_epilogues.py

# tests/unit/PATH.c is a cmocka program, linked with the folder that it tests. `meson test` knows it by its last name.
unit_tests = {
  'base/base': base,
  'base/file': base,
  'base/workers': base,

  'ir/build': ir,
  'ir/dump': ir,
  'ir/evaluate': ir,
  'ir/tensor': ir,

  'frontend/files': frontend,
  'frontend/language': frontend,
  'frontend/language_errors': frontend,
  'frontend/training': [frontend, passes],
  'frontend/weights': frontend,

  'passes/autodiff': passes,

  'runtime/api': [sample_plan, ir],
  'runtime/buffers': [sample_plan, mock_gpu],
  'runtime/contexts': [sample_plan, mock_gpu],
  'runtime/targets': [sample_plan, mock_gpu, compiler],
  'runtime/device': [sample_plan, mock_gpu],
  'runtime/fused_relu': [runtime, ir, declare_dependency(
    link_args: '-Wl,--wrap=libraries_open,--wrap=lt_load,--wrap=lt_launch,--wrap=dnn_load,--wrap=dnn_launch')],
  'runtime/plan_file': sample_plan,
  'runtime/plan_verify': sample_plan,

  'compiler/analysis/findings': analysis,
  'compiler/analysis/locate': analysis,
  'compiler/analysis/timing': [analysis, sample_plan, mock_gpu],
  'compiler/analysis/widening': analysis,
  'compiler/autotune/test_operands': compiler,
  'compiler/autotune/tuner': [compiler, simulated_libraries],
  'compiler/cache': compiler,
  'compiler/cli/step_check': cli,
  'compiler/codegen/attention': emulation,
  'compiler/codegen/attention_backward': emulation,
  'compiler/codegen/live_counts': emulation,
  'compiler/codegen/mma': emulation,
  'compiler/codegen/multistage': emulation,
  'compiler/codegen/nvrtc': compiler,
  'compiler/codegen/wgmma': compiler,
  'compiler/codegen/wgmma_results': emulation,
  'compiler/execute/contraction_steps': compiler,
  'compiler/execute/executor': compiler,
  'compiler/execute/host_kernels': compiler,
  'compiler/select/generated': compiler,
  'compiler/select/heuristics': compiler,
  'compiler/select/select': compiler,
}
foreach path, needs : unit_tests
  name = path.split('/')[-1]
  test(name, executable('test_' + name, 'unit' / path + '.c', dependencies: [needs, cmocka]),
    suite: name in ['attention', 'attention_backward', 'live_counts', 'mma', 'multistage', 'wgmma_results'] ? 'emulated' : [],
    workdir: meson.project_source_root(), env: {'MPC_CACHE_DIR': meson.current_build_dir() / 'cache'}, timeout: 300)
endforeach
