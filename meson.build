project('mpc', 'c', version: '0.1.0', license: 'MIT', meson_version: '>=0.61',
  default_options: ['c_std=c11', 'warning_level=2', 'buildtype=debugoptimized'])

cc = meson.get_compiler('c')
add_project_arguments('-D_GNU_SOURCE', '-DMPC_VERSION="@0@"'.format(meson.project_version()),
  cc.get_supported_arguments('-Wshadow', '-Wmissing-prototypes', '-Wstrict-prototypes', '-Wvla',
    '-Wno-missing-field-initializers', '-Wno-missing-braces'), language: 'c')
if get_option('fuzz')
  add_project_arguments('-fsanitize=fuzzer-no-link', '-fno-sanitize-recover=all', language: 'c')
endif
root = include_directories('.')

portable = get_option('portable')
libm = cc.find_library('m')
libdl = cc.find_library('dl', required: false)
threads = dependency('threads')
xxhash = dependency('libxxhash', static: portable)
jansson = dependency('jansson', static: portable)
protobuf = dependency('libprotobuf-c', static: portable)
openblas = dependency('openblas')
if portable
  openblas = [openblas.partial_dependency(compile_args: true, includes: true), cc.find_library('openblas', static: true)]
endif

cuda_home = get_option('toolkit')
if cuda_home == ''
  cuda_home = run_command('sh', '-c', 'echo "${CUDA_HOME:-/usr/local/cuda}"', check: true).stdout().strip()
endif
cuda_headers = declare_dependency(compile_args: ['-isystem', cuda_home / 'include'])
cuda_libraries = [cuda_home / 'lib64', cuda_home / 'lib']
cuda_rpath = ':'.join(cuda_libraries) # so that installed files find the libraries they were built with
cuda = [cuda_headers, cc.find_library('cudart', dirs: cuda_libraries)]

# Turns a text file into a header that holds it as a C string: embed.process('a.net') gives "a.net.h".
embed = generator(find_program('tools/embed'), output: '@PLAINNAME@.h', arguments: ['@INPUT@', '@OUTPUT@'])

subdir('base')
subdir('ir')
subdir('frontend')
subdir('passes')
subdir('runtime')
subdir('compiler')
subdir('compiler/analysis')
driver = declare_dependency(dependencies: analysis,
  link_with: static_library('driver', 'compiler/driver.c', include_directories: root, dependencies: analysis))
subdir('compiler/cli')
mpc = executable('mpc', 'compiler/cli/main.c', dependencies: cli, install: true, install_rpath: cuda_rpath)
subdir('examples')
subdir('packaging')
subdir('python')
subdir('benchmarks')
subdir('tests')
